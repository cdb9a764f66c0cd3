"""Tensors become a problem, or an error that names the argument. Runs only on a cache miss."""

from typing import NamedTuple

import torch
from torch import Tensor

from f4gemm.launcher import rows, settings
from f4gemm.launcher.validate import (
    FLOATS,
    bad_shape,
    check_beside,
    check_kernel_name,
    check_memory,
    check_out,
    refuse_jit_trace,
    rows_and_k,
    stride_of,
)
from f4gemm.plan.experts import MAX_EXPERTS, MAX_TOP_K, ExpertsProblem, GroupedProblem, Stack
from f4gemm.plan.problems import MAX_N, Format, Operand
from f4gemm.quant.activations import Gating
from f4gemm.quant.checks import (
    FLOAT_DTYPES,
    PACKED_DTYPES,
    SCALE_DTYPES,
    check_rounding,
    check_tensor,
)
from f4gemm.quant.constants import (
    BLOCK,
    WEIGHT_TILE_ROWS,
    Precision,
    Rounding,
    check_precision,
    round_up,
)

_IDS: dict[torch.dtype, Format] = {torch.int32: "i32", torch.int64: "i64"}


class StackOptions(NamedTuple):
    """Everything about a call that is not a tensor. Part of the cache key."""

    n: int  # the width of the result
    precision: Precision = "w4a4"
    rounding: Rounding = "even"
    batch_invariant: bool = False
    zero_padded: bool = True  # the caller guarantees that the scales' padding is 0x00
    kernel: str | None = None
    uneven: bool = False  # the first stack's scales are known to be so: see quant/evenness.py
    # The whole layer's alone:
    gate_first: bool = False  # otherwise 16 rows of the gate alternate with 16 of the up projection
    gating: Gating = Gating()


class GroupedTensors(NamedTuple):
    a: Tensor
    offsets: Tensor
    b: Tensor
    b_scale: Tensor
    b_bias: Tensor | None = None
    out: Tensor | None = None


class ExpertsTensors(NamedTuple):
    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    expert_map: Tensor | None
    gate_up: Tensor
    gate_up_scale: Tensor
    gate_up_bias: Tensor | None
    down: Tensor
    down_scale: Tensor
    down_bias: Tensor | None
    out: Tensor | None = None


PER_TOKEN = frozenset({"a", "x", "topk_ids", "topk_weights", "out"})
_AS_CALLED = {"b": "w", "b_scale": "w_scale", "b_bias": "bias"}  # by `grouped_linear`


def required_rows(name: str) -> rows.Spacing:
    """What kernels require of the tensor of this name."""
    if name in ("a", "x"):
        return rows.ALIGNED
    return rows.ANY if name in PER_TOKEN or name.endswith("bias") else rows.DENSE


def check_own_memory(tensors: GroupedTensors | ExpertsTensors) -> None:
    check_memory({_AS_CALLED.get(name, name): each for name, each in tensors._asdict().items()})


def grouped_problem(tensors: GroupedTensors, options: StackOptions) -> GroupedProblem:
    a, offsets, b, b_scale, bias, out = tensors
    inputs = _inputs("a", a, options)
    stack = _stack("w", "bias", (b, b_scale, bias), options.n, inputs.columns, a, options)
    check_beside("offsets", offsets, (torch.int32,), a.device)
    if offsets.shape != (stack.experts,):
        bad_shape("offsets", offsets, f"it must be [{stack.experts}], each group's end row")
    return GroupedProblem(
        a=inputs,
        b=stack,
        out=_result(a, out, options.n, FLOAT_DTYPES),
        batch=range(len(a), len(a) + 1),
        precision=options.precision,
        rounding=options.rounding,
        batch_invariant=options.batch_invariant or settings.batch_invariant(),
    )


def experts_problem(tensors: ExpertsTensors, options: StackOptions) -> ExpertsProblem:
    x, ids, weights, expert_map = tensors[:4]
    inputs = _inputs("x", x, options)
    check_beside("topk_ids", ids, tuple(_IDS), x.device)
    if ids.dim() != 2 or len(ids) != len(x) or not 1 <= ids.shape[1] <= MAX_TOP_K:
        bad_shape("topk_ids", ids, f"it must be [{len(x)}, top_k], top_k from 1 to {MAX_TOP_K}")
    check_beside("topk_weights", weights, FLOAT_DTYPES, x.device)
    if weights.shape != ids.shape:
        bad_shape("topk_weights", weights, f"it must be {list(ids.shape)}, as topk_ids is")
    if expert_map is not None:
        check_beside("expert_map", expert_map, (torch.int32,), x.device)
        if expert_map.dim() != 1 or len(expert_map) == 0:
            bad_shape("expert_map", expert_map, "it must have one entry for each global expert")

    check_beside("down", tensors.down, PACKED_DTYPES, x.device)
    size = 2 * tensors.down.shape[-1]
    if size == 0 or size % BLOCK:
        bad_shape("down", tensors.down, f"its K must be a positive multiple of {BLOCK}")
    gate_up = _stack("gate_up", "gate_up_bias", tensors[4:7], 2 * size, inputs.columns, x, options)
    down = _stack("down", "down_bias", tensors[7:10], options.n, size, x, options)
    if down.experts != gate_up.experts:
        bad_shape("down", tensors.down, f"gate_up has {gate_up.experts} experts")
    return ExpertsProblem(
        x=inputs,
        topk_ids=_matrix(_IDS[ids.dtype], ids),
        topk_weights=_matrix(FLOATS[weights.dtype], weights),
        expert_map=None if expert_map is None else Operand.dense("i32", 1, len(expert_map)),
        gate_up=gate_up,
        down=down,
        out=_result(x, tensors.out, options.n, (x.dtype,)),
        batch=range(len(x), len(x) + 1),
        gating=options.gating,
        gate_run=size if options.gate_first else WEIGHT_TILE_ROWS,
        precision=options.precision,
        rounding=options.rounding,
        batch_invariant=options.batch_invariant or settings.batch_invariant(),
    )


def _inputs(name: str, tensor: Tensor, options: StackOptions) -> Operand:
    refuse_jit_trace()
    check_precision(options.precision)
    check_rounding(options.rounding)
    check_kernel_name(options.kernel)
    if check_tensor(name, tensor, FLOAT_DTYPES).dim() != 2:
        bad_shape(name, tensor, "it must be a matrix")
    m, k = rows_and_k(name, tensor, values_per_element=1)
    return Operand(FLOATS[tensor.dtype], m, k, stride_of(tensor, rows.ALIGNED))


def _stack(
    name: str,
    bias_name: str,
    tensors: tuple[Tensor, Tensor, Tensor | None],
    n: int,
    k: int,
    inputs: Tensor,
    options: StackOptions,
) -> Stack:
    values, scales, bias = tensors
    check_beside(name, values, PACKED_DTYPES, inputs.device)
    check_beside(f"{name}_scale", scales, SCALE_DTYPES, inputs.device)
    experts = len(values)
    if not (1 <= experts <= MAX_EXPERTS and 1 <= n <= MAX_N):
        bad_shape(name, values, f"it takes 1 to {MAX_EXPERTS:,} experts of 1 to {MAX_N:,} rows")
    stack = Stack.dense(experts, n, k)
    if list(values.shape) != (expected := [experts, round_up(n, WEIGHT_TILE_ROWS), k // 2]):
        bad_shape(name, values, f"for N = {n} and K = {k} it must be {expected}")
    columns = stack.scales.stride
    height = stack.scales_step // columns
    if scales.dim() != 3 or scales.shape[::2] != (experts, columns) or scales.shape[1] < height:
        bad_shape(f"{name}_scale", scales, f"it must be [{experts}, {height} or more, {columns}]")
    if bias is not None:
        check_beside(bias_name, bias, FLOAT_DTYPES, inputs.device)
        if bias.shape != (experts, n):
            bad_shape(bias_name, bias, f"it must be [{experts}, {n}]")
    return stack._replace(
        scales=stack.scales._replace(zero_padded=options.zero_padded, uneven=options.uneven),
        scales_step=scales.shape[1] * columns,
        bias=None if bias is None else _matrix(FLOATS[bias.dtype], bias),
    )


def _result(inputs: Tensor, out: Tensor | None, n: int, dtypes: tuple[torch.dtype, ...]) -> Operand:
    if out is None:
        return Operand.dense(FLOATS[inputs.dtype], len(inputs), n)
    check_beside("out", out, dtypes, inputs.device)
    check_out(out, (len(inputs), n), out.dtype)
    return _matrix(FLOATS[out.dtype], out)


def _matrix(format: Format, tensor: Tensor) -> Operand:
    return Operand(format, tensor.shape[0], tensor.shape[1], stride_of(tensor, rows.ANY))
