"""The hot path: find this thread's bound call by the tensors' shapes, and run it.

On a miss: validate -> select -> build -> bind. Nothing is keyed on an address, so whatever depends
on one (alignment, overlap) is checked on every call.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from f4gemm.launcher import reference, rows, validate
from f4gemm.launcher.backends import current_scope, driver_for
from f4gemm.launcher.bind import bind
from f4gemm.launcher.drivers.protocol import Driver
from f4gemm.launcher.options import Options
from f4gemm.launcher.select import planner_for, select
from f4gemm.launcher.validate import Operands
from f4gemm.plan.problems import ALIGNMENT, Problem, QuantizeProblem, Rounding
from f4gemm.tables.misses import record_miss

Gemm = Callable[[Tensor, Tensor | None, Tensor, Tensor, Tensor | None, Tensor | None], Tensor]
Quantize = Callable[[Tensor], tuple[Tensor, Tensor]]

# What describing a bad argument can raise. Validation then says what is wrong with it.
_NOT_A_KEY = (AttributeError, TypeError, ValueError, RuntimeError)


def gemm(
    a: Tensor,
    a_scale: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    options: Options,
) -> Tensor:
    """`alpha * A @ B.T + beta * bias`. Float `a` has no `a_scale`, and is quantized first."""
    scope = current_scope()
    try:
        # Written out, since a helper would cost 0.1 µs a tensor, as would a tuple of strides.
        # fmt: off
        key = (
            a.shape, a.is_contiguous() or a.stride(), a.dtype, a.get_device(), a.is_neg(),
            b.shape, b.is_contiguous() or b.stride(), b.dtype, b.get_device(),
            b_scale.shape, b_scale.is_contiguous() or b_scale.stride(),
            b_scale.dtype, b_scale.get_device(),
            a_scale is None or (
                a_scale.shape, a_scale.is_contiguous() or a_scale.stride(),
                a_scale.dtype, a_scale.get_device(),
            ),
            bias is None or (
                bias.shape, bias.is_contiguous() or bias.stride(),
                bias.dtype, bias.get_device(), bias.is_neg(),
            ),
            out is None or (
                out.shape, out.is_contiguous() or out.stride(),
                out.dtype, out.get_device(), out.is_neg(),
            ),
            options,
        )
        # fmt: on
        call: Gemm | None = scope.calls.get(key)
    except _NOT_A_KEY:
        validate.gemm_problem(Operands(a, a_scale, b, b_scale, bias, out), options)
        raise
    if call is None:
        call = _new_gemm(Operands(a, a_scale, b, b_scale, bias, out), options)
        scope.remember(key, call)
    return call(a, a_scale, b, b_scale, bias, out)


def quantize(x: Tensor, shuffle: bool, rounding: Rounding) -> tuple[Tensor, Tensor]:
    scope = current_scope()
    try:
        key = (x.shape, x.stride(), x.dtype, x.get_device(), x.is_neg(), shuffle, rounding)
        call: Quantize | None = scope.calls.get(key)
    except _NOT_A_KEY:
        validate.quantize_problem(x, shuffle, rounding)
        raise
    if call is None:
        call = _new_quantize(x, shuffle, rounding)
        scope.remember(key, call)
    return call(x)


def _new_gemm(operands: Operands, options: Options) -> Gemm:
    problem = validate.gemm_problem(operands, options)
    driver = driver_for(operands.a.device)
    if problem.m == 0 or problem.n == 0:
        return lambda *tensors: _empty_gemm(Operands._make(tensors), problem)
    validate.check_memory(operands, options)
    if driver is None:
        return reference.bound_gemm(problem, options)
    for tensor, required in zip(operands, validate.required_rows(options), strict=True):
        if tensor is not None and rows.usable_stride(tensor, required) is None:
            return lambda *tensors: _gemm_on_copies(Operands._make(tensors), options)
    return _bound_gemm(problem, options, driver, (*operands.a.shape[:-1], problem.n))


def _bound_gemm(problem: Problem, options: Options, driver: Driver, shape: tuple[int, ...]) -> Gemm:
    config, origin, _ = select(problem, driver.device, options.kernel, options.splits)
    if origin in ("nearby", "model") and not problem.batch_invariant:
        record_miss(problem.op, problem.m, problem.n, problem.k)
    plan = planner_for(driver.device.arch).build(problem, config, driver.device)
    extents = problem.extents()
    run = bind(plan, driver, extents)

    _, ordinal, current_device, _, empty, activate = driver.torch_device
    strides, dtype = _dense_strides(shape), validate.TORCH_DTYPES[problem.out_dtype]
    a_bytes, b_bytes, b_scale_bytes = extents["a"], extents["b"], extents["b_scale"]
    a_scale_bytes, bias_bytes = extents.get("a_scale", 0), extents.get("bias", 0)
    out_bytes = extents["out"]

    def call(
        a: Tensor,
        a_scale: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        bias: Tensor | None,
        out: Tensor | None,
    ) -> Tensor:
        if current_device() != ordinal:
            with activate(ordinal):
                return gemm(a, a_scale, b, b_scale, bias, out, options)
        # A tensor with no memory has address 0; `or 1` makes that fail the test of alignment.
        a_at, b_at, b_scale_at = a.data_ptr() or 1, b.data_ptr() or 1, b_scale.data_ptr() or 1
        a_scale_at = 0 if a_scale is None else a_scale.data_ptr() or 1
        bias_at = 0 if bias is None else bias.data_ptr() or 1
        if (a_at | b_at | b_scale_at | a_scale_at | bias_at) % ALIGNMENT:
            return _gemm_on_copies(Operands(a, a_scale, b, b_scale, bias, out), options)
        if out is None:
            out = empty(shape, strides, dtype)
            out_at = out.data_ptr()
        else:
            out_at = out.data_ptr() or 1
            out_end = out_at + out_bytes
            if (
                out_at % ALIGNMENT
                or (a_at < out_end and out_at < a_at + a_bytes)
                or (b_at < out_end and out_at < b_at + b_bytes)
                or (b_scale_at < out_end and out_at < b_scale_at + b_scale_bytes)
                or (a_scale_at and a_scale_at < out_end and out_at < a_scale_at + a_scale_bytes)
                or (bias_at and bias_at < out_end and out_at < bias_at + bias_bytes)
            ):
                return _gemm_on_copies(Operands(a, a_scale, b, b_scale, bias, out), options)
        run(a_at, a_scale_at, b_at, b_scale_at, bias_at, out_at, 0)
        return out

    return call


def _gemm_on_copies(operands: Operands, options: Options) -> Tensor:
    """The slow path: refuse memory that cannot be used, and copy what kernels cannot read."""
    validate.check_memory(operands, options)
    *inputs, out = operands
    usable = [
        None if tensor is None else rows.made_usable(tensor, required)
        for tensor, required in zip(inputs, validate.required_rows(options), strict=False)
    ]
    if out is None or rows.is_usable(out, rows.ANY):
        return gemm(*Operands._make([*usable, out]), options)
    staged = gemm(*Operands._make([*usable, rows.usable_like(out, rows.ANY)]), options)
    out.detach().copy_(staged)
    return out


def _empty_gemm(operands: Operands, problem: Problem) -> Tensor:
    a, dtype = operands.a, validate.TORCH_DTYPES[problem.out_dtype]
    if operands.out is not None:
        return operands.out
    return a.new_empty((*a.shape[:-1], problem.n), dtype=dtype)


def _new_quantize(x: Tensor, shuffle: bool, rounding: Rounding) -> Quantize:
    problem = validate.quantize_problem(x, shuffle, rounding)
    driver = driver_for(x.device)
    if driver is None or problem.m == 0:
        return partial(reference.quantize, problem)
    validate.check_has_memory("x", x)
    if rows.usable_stride(x, rows.ALIGNED) is None:
        return partial(_quantize_a_copy, problem)
    return _bound_quantize(problem, driver, x.shape[:-1])


def _bound_quantize(problem: QuantizeProblem, driver: Driver, leading: torch.Size) -> Quantize:
    plan = planner_for(driver.device.arch).build_quantize(problem, driver.device)
    run = bind(plan, driver, problem.extents())

    _, ordinal, current_device, _, empty, activate = driver.torch_device
    shape = (*leading, problem.k // 2)
    scale_shape = problem.scale_shape if problem.shuffle else (*leading, problem.scale_shape[1])
    strides, scale_strides, uint8 = _dense_strides(shape), _dense_strides(scale_shape), torch.uint8

    def call(x: Tensor) -> tuple[Tensor, Tensor]:
        if current_device() != ordinal:
            with activate(ordinal):
                return quantize(x, problem.shuffle, problem.rounding)
        x_at = x.data_ptr() or 1
        if x_at % ALIGNMENT:
            return _quantize_a_copy(problem, x)
        packed, scales = empty(shape, strides, uint8), empty(scale_shape, scale_strides, uint8)
        run(x_at, 0, 0, 0, 0, packed.data_ptr(), scales.data_ptr())
        return packed, scales

    return call


def _quantize_a_copy(problem: QuantizeProblem, x: Tensor) -> tuple[Tensor, Tensor]:
    validate.check_has_memory("x", x)
    return quantize(rows.made_usable(x, rows.ALIGNED), problem.shuffle, problem.rounding)


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.append(strides[-1] * size)
    return tuple(reversed(strides))
