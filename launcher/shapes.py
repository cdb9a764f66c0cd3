"""The problem that a shape stands for: contiguous, bf16 and with no bias."""

import operator
from dataclasses import replace
from typing import get_args

from f4gemm._errors import ArgumentError
from f4gemm.launcher import settings
from f4gemm.plan.config import STACK_OPS, Op
from f4gemm.plan.experts import MAX_EXPERTS, MAX_TOP_K, ExpertsProblem, GroupedProblem
from f4gemm.plan.family import Problem
from f4gemm.plan.problems import MAX_K, MAX_M, MAX_N, GemmProblem
from f4gemm.quant.constants import BLOCK, check_precision
from f4gemm.tables.shapes import Shape


def problem_of(shape: Shape) -> Problem:
    """Of one Plan, so for a long input to an expert layer that of its first chunk."""
    op, m, n, k, precision, experts, top_k, _ = shape
    if op == "experts":
        return ExpertsProblem.dense(m, n, k, experts, top_k, precision).first_chunk()
    if op == "grouped":
        return GroupedProblem.dense(m, n, k, experts, precision)
    return GemmProblem.dense(op, m, n, k, precision)


def checked_problem(shape: Shape) -> Problem:
    """For a shape that a user gave, under the settings in force."""
    problem = replace(problem_of(_checked(shape)), batch_invariant=settings.batch_invariant())
    if isinstance(problem, GemmProblem):
        return replace(problem, aiter_only=settings.aiter_only())
    return problem


def _checked(shape: Shape) -> Shape:
    op, m, n, k, precision, experts, top_k, _ = shape
    if op not in get_args(Op):
        raise ArgumentError(f"op is {op!r}; pass one of {', '.join(map(repr, get_args(Op)))}")
    check_precision(precision)
    if op == "gemm" and precision != "w4a4":
        raise ArgumentError(f"op 'gemm' takes A as MXFP4, so it cannot run at {precision}")
    most_n = MAX_N // 2 if op == "experts" else MAX_N  # gate and up are one weight
    m, n, k = _size("m", m, MAX_M), _size("n", n, most_n), _size("k", k, MAX_K)
    if k % BLOCK:
        raise ArgumentError(f"k is {k}; pass a multiple of {BLOCK}")
    if op not in STACK_OPS:
        if experts or top_k:
            raise ArgumentError(f"op {op!r} is dense, so it takes neither experts nor top_k")
        return Shape(op, m, n, k, precision)
    if not experts or (op == "experts" and not top_k):
        raise ArgumentError(f"op {op!r} needs experts{' and top_k' * (op == 'experts')}")
    if op == "experts" and n % BLOCK:
        raise ArgumentError(f"n, the intermediate size, is {n}; pass a multiple of {BLOCK}")
    if op == "grouped" and top_k not in (0, 1):
        raise ArgumentError(f"top_k is {top_k!r}, but each row of a grouped GEMM has one expert")
    experts = _size("experts", experts, MAX_EXPERTS)
    return Shape(op, m, n, k, precision, experts, _size("top_k", top_k or 1, MAX_TOP_K))


def _size(name: str, value: int, limit: int) -> int:
    if not hasattr(value, "__index__") or not 1 <= operator.index(value) <= limit:
        raise ArgumentError(f"{name} is {value!r}; pass an integer from 1 to {limit:,}")
    return operator.index(value)
