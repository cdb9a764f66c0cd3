"""The hot path: find this thread's bound call by the tensors' shapes, and run it.

On a miss: validate -> select -> build -> bind. A key holds all that validation reads, except M and
addresses. A bound call serves a range of M, and checks alignment and overlap on every call.
"""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Size, Tensor

from f4gemm._errors import ArgumentError
from f4gemm.gpus import GPUS
from f4gemm.launcher import quarantine, reference, rows, validate
from f4gemm.launcher.backends import current_scope, driver_for
from f4gemm.launcher.bind import bind, overlap_test
from f4gemm.launcher.drivers.protocol import Driver
from f4gemm.launcher.options import Options
from f4gemm.launcher.select import Planned, plan_call
from f4gemm.launcher.tracing import warn_of_gradient
from f4gemm.launcher.validate import Tensors
from f4gemm.plan.batches import batch_range
from f4gemm.plan.problems import ALIGNMENT, GemmProblem, QuantizeProblem
from f4gemm.quant.constants import SCALE_TILE_ROWS, Rounding
from f4gemm.tables import misses

# These take M and the shape of the first tensor, and then the tensors.
Gemm = Callable[
    [int, Size, Tensor, Tensor | None, Tensor, Tensor, Tensor | None, Tensor | None], Tensor
]
Quantize = Callable[[int, Size, Tensor], tuple[Tensor, Tensor]]

# What building a cache key can raise for a bad argument. Validation then names the fault.
NOT_A_KEY = (AttributeError, TypeError, ValueError, RuntimeError, LookupError, ZeroDivisionError)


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
    cache = current_scope().calls
    try:
        shape = a.shape
        width = shape[-1]
        m = a.numel() // width
        # Written out, since a helper would cost 0.1 µs a tensor, as would a tuple of strides.
        # fmt: off
        key = (
            width, len(shape), a.is_contiguous() or spacing(a),
            a.dtype, a.get_device(), a.is_neg(),
            b.shape, b.is_contiguous() or b.stride(), b.dtype, b.get_device(),
            b_scale.shape, b_scale.is_contiguous() or b_scale.stride(),
            b_scale.dtype, b_scale.get_device(),
            a_scale is None or (
                _scale_rows(a_scale, m), a_scale.is_contiguous() or spacing(a_scale),
                a_scale.dtype, a_scale.get_device(),
            ),
            bias is None or (
                bias.shape if bias.dim() == 1 else _token_rows(bias, shape),
                bias.is_contiguous() or spacing(bias),
                bias.dtype, bias.get_device(), bias.is_neg(),
            ),
            out is None or (
                out.shape[-1], out.shape[:-1] == shape[:-1], out.is_contiguous() or spacing(out),
                out.dtype, out.get_device(), out.is_neg(),
            ),
            options,
        )
        # fmt: on
        call: Gemm | None = cache.find(key, m)
        if a.requires_grad or (bias is not None and bias.requires_grad):
            warn_of_gradient()
    except NOT_A_KEY:
        validate.gemm_problem(Tensors(a, a_scale, b, b_scale, bias, out), options)
        raise
    if call is None:
        batch, call = _new_gemm(key, Tensors(a, a_scale, b, b_scale, bias, out), options)
        cache.add(key, batch, call)
    return call(m, shape, a, a_scale, b, b_scale, bias, out)


def quantize(x: Tensor, shuffle: bool, rounding: Rounding) -> tuple[Tensor, Tensor]:
    cache = current_scope().calls
    try:
        shape = x.shape
        m, layout = x.numel() // shape[-1], x.is_contiguous() or spacing(x)
        key = shape[-1], len(shape), layout, x.dtype, x.get_device(), x.is_neg(), shuffle, rounding
        call: Quantize | None = cache.find(key, m)
    except NOT_A_KEY:
        validate.quantize_problem(x, shuffle, rounding)
        raise
    if call is None:
        batch, call = _new_quantize(x, shuffle, rounding)
        cache.add(key, batch, call)
    return call(m, shape, x)


def spacing(tensor: Tensor) -> Hashable:
    """Leaves out the shape if the rows are evenly spaced."""
    strides = tensor.stride()
    if len(strides) == 2 and strides[1] == 1:
        return strides
    step = rows.usable_stride(tensor, rows.ANY)
    return (step,) if step else (tensor.shape, strides)


def _scale_rows(scales: Tensor, m: int) -> Hashable:
    """Scales may have more rows than M, so all that matters is whether they have enough."""
    shape = scales.shape
    held = scales.numel() // shape[-1]
    return shape[-1], len(shape), held >= m, held - held % SCALE_TILE_ROWS >= m


def _token_rows(bias: Tensor, a_shape: Size) -> Hashable:
    """Leaves out M if the bias has one row, or one for each of A's."""
    shape = bias.shape
    if bias.numel() == shape[-1]:
        return shape
    return shape[-1] if shape[:-1] == a_shape[:-1] else (shape, a_shape)


def _new_gemm(key: Hashable, tensors: Tensors, options: Options) -> tuple[range, Gemm]:
    problem = validate.gemm_problem(tensors, options)
    driver, batch = driver_for(tensors.a.device), batch_range(problem.m)
    if driver and options.prepared_for not in (None, driver.device.arch):
        raise ArgumentError(
            f"the input was quantized for {options.prepared_for}, but this GEMM runs on "
            f"{driver.device.arch}; quantize it under the same backend"
        )
    if problem.m == 0 or problem.n == 0:
        return batch, lambda _m, _shape, *tensors: _empty_gemm(Tensors._make(tensors), problem)
    validate.check_memory(tensors.named(options))
    if driver is None:
        return batch, _reference_gemm(problem, options)
    for tensor, required in zip(tensors, validate.required_rows(options), strict=True):
        if tensor is not None and rows.usable_stride(tensor, required) is None:
            return problem.batch, lambda _m, _shape, *t: _gemm_on_copies(Tensors._make(t), options)
    try:
        planned = plan_call(problem, driver.device, options.kernel, options.splits)
    except quarantine.NoKernelLeftError:
        return problem.batch, _reference_gemm(problem, options)
    bound = partial(_bound_gemm, planned, options, driver, tensors.a.dim())
    call = current_scope().calls.shared(key, planned.plan, bound)
    logs = planned.is_miss and misses.logged()
    return planned.problem.batch, _logging(call, problem) if logs else call


def _reference_gemm(problem: GemmProblem, options: Options) -> Gemm:
    product = reference.bound_gemm(problem, options)
    return lambda _m, _shape, *tensors: product(Tensors._make(tensors))


def _bound_gemm(
    planned: Planned[GemmProblem], options: Options, driver: Driver, dimensions: int
) -> Gemm:
    problem, _, _, plan = planned
    run = bind(plan, driver, Tensors._fields)
    _, ordinal, current_device, _, _, activate = driver.torch_device
    allocate = allocator(driver, dimensions, problem.n, validate.TORCH_DTYPES[problem.out.format])
    overlaps = overlap_test(plan.buffers, Tensors._fields)

    def call(
        m: int,
        shape: Size,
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
        out_at = 0 if out is None else out.data_ptr() or 1
        if (a_at | b_at | b_scale_at | a_scale_at | bias_at | out_at) % ALIGNMENT:
            return _gemm_on_copies(Tensors(a, a_scale, b, b_scale, bias, out), options)
        if out is None:
            out = allocate(shape)
            run(m, (a_at, a_scale_at, b_at, b_scale_at, bias_at, out.data_ptr()))
            return out
        addresses = a_at, a_scale_at, b_at, b_scale_at, bias_at, out_at
        if overlaps(m, addresses):
            return _gemm_on_copies(Tensors(a, a_scale, b, b_scale, bias, out), options)
        run(m, addresses)
        return out

    return call


def _logging(call: Gemm, problem: GemmProblem) -> Gemm:
    """The miss log gets each M that a server meets, and not only the first of a range."""
    op, n, k, precision = problem.op, problem.n, problem.k, problem.precision

    def logging_call(m: int, *arguments: Any) -> Tensor:
        misses.record_miss(op, m, n, k, precision)
        return call(m, *arguments)

    return logging_call


def _gemm_on_copies(tensors: Tensors, options: Options) -> Tensor:
    """The slow path: refuse memory that cannot be used, and copy what kernels cannot read."""
    validate.check_memory(tensors.named(options))
    *inputs, out = tensors
    usable = [
        None if tensor is None else rows.made_usable(tensor, required)
        for tensor, required in zip(inputs, validate.required_rows(options), strict=False)
    ]
    return rows.writing_to(out, lambda out: gemm(*Tensors._make([*usable, out]), options))


def _empty_gemm(tensors: Tensors, problem: GemmProblem) -> Tensor:
    a, dtype = tensors.a, validate.TORCH_DTYPES[problem.out.format]
    if tensors.out is not None:
        return tensors.out
    return a.new_empty((*a.shape[:-1], problem.n), dtype=dtype)


def _new_quantize(x: Tensor, shuffle: bool, rounding: Rounding) -> tuple[range, Quantize]:
    problem = validate.quantize_problem(x, shuffle, rounding)
    driver, batch = driver_for(x.device), batch_range(problem.a.rows)
    if driver is None or problem.a.rows == 0:
        return batch, lambda _m, _shape, x: reference.quantize(problem, x)
    validate.check_has_memory("x", x)
    if rows.usable_stride(x, rows.ALIGNED) is None:
        return problem.batch, lambda _m, _shape, x: _quantize_a_copy(problem, x)
    return batch, _bound_quantize(problem.for_batch(batch), driver, x.dim())


def _bound_quantize(problem: QuantizeProblem, driver: Driver, dimensions: int) -> Quantize:
    plan = GPUS[driver.device.arch].build_quantize(problem)
    if quarantine.holds(plan, driver.device):
        return lambda _m, _shape, x: reference.quantize(problem, x)
    run = bind(plan, driver)
    _, ordinal, current_device, _, empty, activate = driver.torch_device
    uint8, scale_shape, shuffle = torch.uint8, problem.scale_shape, problem.shuffle
    allocate = allocator(driver, dimensions, problem.a.columns // 2, uint8)
    scale_strides = scale_shape(1)[1], 1
    allocate_plain = allocator(driver, dimensions, scale_strides[0], uint8)

    def call(m: int, shape: Size, x: Tensor) -> tuple[Tensor, Tensor]:
        if current_device() != ordinal:
            with activate(ordinal):
                return quantize(x, shuffle, problem.rounding)
        x_at = x.data_ptr() or 1
        if x_at % ALIGNMENT:
            return _quantize_a_copy(problem, x)
        packed = allocate(shape)
        scales = empty(scale_shape(m), scale_strides, uint8) if shuffle else allocate_plain(shape)
        run(m, (x_at, packed.data_ptr(), scales.data_ptr()))
        return packed, scales

    return call


def _quantize_a_copy(problem: QuantizeProblem, x: Tensor) -> tuple[Tensor, Tensor]:
    validate.check_has_memory("x", x)
    return quantize(rows.made_usable(x, rows.ALIGNED), problem.shuffle, problem.rounding)


def allocator(
    driver: Driver, dimensions: int, width: int, dtype: torch.dtype
) -> Callable[[Size], Tensor]:
    """Makes a dense tensor of the given shape, but with rows of `width`."""
    empty = driver.torch_device.empty
    if dimensions == 2:
        return lambda shape: empty((shape[0], width), (width, 1), dtype)
    if dimensions == 3:
        return lambda size: empty((size[0], size[1], width), (size[1] * width, width, 1), dtype)

    def allocate(shape: Size) -> Tensor:
        sizes = *shape[:-1], width
        return empty(sizes, tuple(math.prod(sizes[i + 1 :]) for i in range(dimensions)), dtype)

    return allocate
