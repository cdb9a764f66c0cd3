"""The hot path for producers. As in `launcher/calls.py`, a bound call serves a range of M."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Size, Tensor

from f4gemm._errors import ArgumentError
from f4gemm._traced import constant_when_traced
from f4gemm.gpus import GPUS
from f4gemm.launcher import rows, validate
from f4gemm.launcher.backends import current_scope, driver_for
from f4gemm.launcher.bind import bind, overlap_test
from f4gemm.launcher.calls import NOT_A_KEY, allocator, spacing
from f4gemm.launcher.drivers.protocol import Driver
from f4gemm.launcher.tracing import warn_of_gradient
from f4gemm.launcher.validate import FLOATS, TORCH_DTYPES
from f4gemm.plan.batches import batch_range, sharing_range
from f4gemm.plan.problems import ALIGNMENT, MAX_K, MAX_M, InputLayout, Operand
from f4gemm.plan.producers import ProducerOp, ProducerProblem, Producers
from f4gemm.quant import reference
from f4gemm.quant.activations import Gating, finite_number, gating
from f4gemm.quant.checks import FLOAT_DTYPES, check_tensor
from f4gemm.quant.constants import BLOCK, Precision, check_precision


class ProducerOptions(NamedTuple):
    """Part of the cache key."""

    op: ProducerOp
    precision: Precision
    eps: float = 0.0
    weight_offset: float = 0.0
    limit: float | None = None
    traced_arch: str | None = None  # in a compiled graph, whose shapes depend on it


# Two byte tensors in a GPU's InputLayout, and that GPU. Or else floats, None and "".
Produced = tuple[Tensor, Tensor | None, str]
Call = Callable[[int, Size, Tensor, Tensor | None, Tensor | None], Produced]


def produce(
    x: Tensor, weight: Tensor | None, residual: Tensor | None, options: ProducerOptions
) -> Produced:
    cache = current_scope().calls
    try:
        shape = x.shape
        m = x.numel() // shape[-1]
        # fmt: off
        key = (
            shape[-1], len(shape), x.is_contiguous() or spacing(x),
            x.dtype, x.get_device(), x.is_neg(),
            weight is None or (
                weight.shape, weight.stride(), weight.dtype, weight.get_device(), weight.is_neg(),
            ),
            residual is None or (
                residual.shape == shape, residual.is_contiguous() or spacing(residual),
                residual.dtype, residual.get_device(), residual.is_neg(),
            ),
            options,
        )
        # fmt: on
        call: Call | None = cache.find(key, m)
        if x.requires_grad or (weight is not None and weight.requires_grad):
            warn_of_gradient()
    except NOT_A_KEY:
        check(x, weight, residual, options)
        raise
    if call is None:
        batch, call = _new_call(x, weight, residual, options)
        cache.add(key, batch, call)
    return call(m, shape, x, weight, residual)


def check(
    x: Tensor, weight: Tensor | None, residual: Tensor | None, options: ProducerOptions
) -> None:
    """Raises an error that names the argument, if one is wrong."""
    validate.refuse_jit_trace()
    check_precision(options.precision)
    if options.op == "silu_mul":
        gating("silu", options.limit)
        width = check_tensor("gate_up", x, FLOAT_DTYPES).shape[-1]
        if width % 2 or not 0 < width <= 2 * MAX_K:
            validate.bad_shape("gate_up", x, f"pass [..., 2 * K], with K from 1 to {MAX_K:,}")
        return
    if finite_number("eps", options.eps, positive=False) < 0:
        raise ArgumentError(f"eps is {options.eps}; pass a number of at least 0")
    finite_number("weight_offset", options.weight_offset, positive=False)
    if not 0 < check_tensor("x", x, FLOAT_DTYPES).shape[-1] <= MAX_K:
        validate.bad_shape("x", x, f"pass [..., K], with K from 1 to {MAX_K:,}")
    weight = check_tensor("weight", weight, FLOAT_DTYPES)
    validate.check_beside("weight", weight, FLOAT_DTYPES, x.device)
    if weight.shape != x.shape[-1:]:
        validate.bad_shape("weight", weight, f"it must be [{x.shape[-1]}]")
    if residual is not None:
        validate.check_beside("residual", residual, FLOAT_DTYPES, x.device)
        validate.check_out(residual, tuple(x.shape), x.dtype, "residual")


def width_of(x: Tensor, op: ProducerOp) -> int:
    return x.shape[-1] // 2 if op == "silu_mul" else x.shape[-1]


@constant_when_traced
def arch_of(device: torch.device) -> str:
    """The GPU whose kernels a call would run. Empty for the reference backend."""
    driver = driver_for(device)
    return driver.device.arch if driver else ""


def kernels_for(
    arch: str, x: Tensor, weight: Tensor | None, options: ProducerOptions
) -> tuple[Producers | None, InputLayout | None]:
    """The kernels that take this call, if any, and what they write."""
    producers, k = GPUS[arch].producers if arch else None, int(width_of(x, options.op))
    formats = FLOATS[x.dtype], None if weight is None else FLOATS[weight.dtype]
    if producers is None or k % BLOCK or not producers.takes(options.op, *formats, k):
        return None, None
    return producers, producers.layout(options.precision, k)


def _new_call(
    x: Tensor, weight: Tensor | None, residual: Tensor | None, options: ProducerOptions
) -> tuple[range, Call]:
    check(x, weight, residual, options)
    m, driver, arch = math.prod(x.shape[:-1]), driver_for(x.device), arch_of(x.device)
    if m > MAX_M:
        raise ArgumentError(f"the input has {m:,} rows; the limit is {MAX_M:,}")
    if options.traced_arch and options.traced_arch != arch:
        raise ArgumentError(
            f"this graph was compiled for {options.traced_arch}, and now runs on "
            f"{arch or 'the reference backend'}; compile it again"
        )
    producers, layout = kernels_for("" if options.traced_arch == "" else arch, x, weight, options)
    batch = sharing_range(batch_range(m))
    if driver is None or producers is None:
        return batch, partial(_in_torch, options)
    _check_memory(x, weight, residual)
    if m and any(
        tensor is not None and rows.usable_stride(tensor, rows.ALIGNED) is None
        for tensor in (x, weight, residual)
    ):
        return range(m, m + 1), partial(_on_copies, options)
    problem = ProducerProblem(
        options.op,
        _operand(x),
        weight if weight is None else _operand(weight),
        residual if residual is None else _operand(residual),
        batch,
        options.precision if layout else "w4a16",
        layout,
        float(options.eps),
        float(options.weight_offset),
        gating("silu", options.limit).limit,
    )
    return batch, _bound(problem.for_batch(batch), options, driver, x.dim())


def _operand(tensor: Tensor) -> Operand:
    stride = validate.stride_of(tensor, rows.ALIGNED)
    return Operand(FLOATS[tensor.dtype], 1, tensor.shape[-1], stride)


def _bound(
    problem: ProducerProblem, options: ProducerOptions, driver: Driver, dimensions: int
) -> Call:
    layout, uint8 = problem.layout, torch.uint8
    names = "x", "weight", "residual", "out", "out_scale"
    run = None
    if problem.m:
        plan = GPUS[driver.device.arch].build_producer(problem, driver.device)
        run = bind(plan, driver, names)
    _, ordinal, current_device, _, empty, activate = driver.torch_device
    row = (layout.row_bytes, uint8) if layout else (problem.k, TORCH_DTYPES[problem.x.format])
    allocate, arch = allocator(driver, dimensions, *row), driver.device.arch if layout else ""
    overlaps = overlap_test(problem.buffers(), names, "residual")

    def call(
        m: int, shape: Size, x: Tensor, weight: Tensor | None, residual: Tensor | None
    ) -> Produced:
        if current_device() != ordinal:
            with activate(ordinal):
                return produce(x, weight, residual, options)
        out, scales = allocate(shape), None
        if layout:
            scales = empty(layout.scale_shape(m), (layout.scale_row_bytes, 1), uint8)
        if run is None:
            return out, scales, arch
        # A tensor with no memory has address 0; `or 1` makes that fail the test of alignment.
        x_at = x.data_ptr() or 1
        weight_at = 0 if weight is None else weight.data_ptr() or 1
        residual_at = 0 if residual is None else residual.data_ptr() or 1
        if (x_at | weight_at | residual_at) % ALIGNMENT:
            return _on_copies(options, m, shape, x, weight, residual)
        scales_at = 0 if scales is None else scales.data_ptr()
        addresses = x_at, weight_at, residual_at, out.data_ptr(), scales_at
        if residual_at and overlaps(m, addresses):
            _check_memory(x, weight, residual)
        run(m, addresses)
        return out, scales, arch

    return call


def _on_copies(options: ProducerOptions, _m: int, _shape: Size, *given: Tensor | None) -> Produced:
    """The slow path: refuse memory that cannot be used, and copy what kernels cannot read."""
    _check_memory(*given)
    x, weight, residual = (t if t is None else rows.made_usable(t, rows.ALIGNED) for t in given)
    assert x is not None
    produced = produce(x, weight, residual, options)
    if given[2] is not None and residual is not None and residual is not given[2]:
        given[2].detach().copy_(residual)
    return produced


def _in_torch(
    options: ProducerOptions,
    _m: int,
    _shape: Size,
    x: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
) -> Produced:
    """Floats, which the GEMM then quantizes itself."""
    _check_memory(x, weight, residual)
    x = x.detach() if residual is None else residual.detach().add_(x.detach())
    if weight is None:
        limit = math.inf if options.limit is None else options.limit
        gate, up = x.float().chunk(2, -1)
        y = reference.gated(gate, up, Gating(limit=limit))
    else:
        y = reference.rms_norm(x, weight.detach().float() + options.weight_offset, options.eps)
    return y.to(x.dtype).contiguous(), None, ""


def _check_memory(*tensors: Tensor | None) -> None:
    validate.check_memory(dict(zip(("x", "weight", "residual"), tensors, strict=True)), "residual")
