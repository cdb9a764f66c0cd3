"""Tensors become a problem, or an error that names the argument. Runs only on a cache miss."""

import math
import reprlib
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple, NoReturn

import torch

from f4gemm._errors import ArgumentError
from f4gemm._once import warn_once
from f4gemm.gpus import GPUS
from f4gemm.launcher import rows, settings
from f4gemm.launcher.options import Options
from f4gemm.plan.problems import (
    BITS,
    MAX_K,
    MAX_M,
    MAX_N,
    Epilogue,
    Format,
    GemmProblem,
    InputLayout,
    Operand,
    QuantizeProblem,
)
from f4gemm.quant.checks import (
    FLOAT_DTYPES,
    PACKED_DTYPES,
    SCALE_DTYPES,
    check_flag,
    check_rounding,
    check_tensor,
)
from f4gemm.quant.constants import (
    BLOCK,
    Precision,
    Rounding,
    check_precision,
    round_up,
    shuffled_scale_shape,
)

FLOATS: dict[torch.dtype, Format] = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
}
TORCH_DTYPES = {name: dtype for dtype, name in FLOATS.items()}
_FLOAT32_MAX = torch.finfo(torch.float32).max


class Tensors(NamedTuple):
    """`a` is float, or packed fp4 if `a_scale` is given."""

    a: torch.Tensor
    a_scale: torch.Tensor | None
    b: torch.Tensor
    b_scale: torch.Tensor
    bias: torch.Tensor | None
    out: torch.Tensor | None

    def named(self, options: Options) -> dict[str, torch.Tensor | None]:
        """By the names that the caller knows."""
        pairs = zip((*options.names, "bias", "out"), self, strict=True)
        return {name: tensor for name, tensor in pairs if tensor is not None}


def required_rows(options: Options) -> tuple[rows.Spacing, ...]:
    """What kernels require of each of the Tensors."""
    b = rows.DENSE if options.b_shuffled else rows.ALIGNED
    scales = rows.DENSE if options.scales_shuffled else rows.ANY
    return rows.ALIGNED, scales, b, scales, rows.ALIGNED, rows.ANY


def gemm_problem(tensors: Tensors, options: Options) -> GemmProblem:
    """Check a call. An operand that has to be copied gets its copy's stride; m or n may be 0."""
    a, a_scale, b, b_scale, bias, out = tensors
    a_name, a_scale_name, b_name, b_scale_name = options.names
    refuse_jit_trace()
    _check_options(options)
    check_tensor(a_name, a, FLOAT_DTYPES if a_scale is None else PACKED_DTYPES)
    check_beside(b_name, b, PACKED_DTYPES, a.device)
    if out is not None:
        check_beside("out", out, FLOAT_DTYPES, a.device)

    prepared = None
    if options.prepared_for is None:
        m, k = rows_and_k(a_name, a, values_per_element=2 if a_scale is not None else 1)
    else:
        m, k = math.prod(a.shape[:-1]), b.shape[-1] * 2
        prepared = input_layout(options.prepared_for, options.precision, k)
        scales = check_tensor(a_scale_name, a_scale, SCALE_DTYPES)
        if (a.shape[-1], scales.shape) != (prepared.row_bytes, prepared.scale_shape(m)):
            bad_shape(a_name, a, f"it was not quantized for K = {k} at {options.precision}")
    if b.dim() != 2 or b.shape[1] * 2 != k:
        bad_shape(b_name, b, f"{a_name} has K = {k}, so it must be [N, {k // 2}]")
    n = _width(b, out, options)
    _check_scales(b_scale_name, b_scale, a.device, n, k, options.scales_shuffled)
    if options.scales_shuffled and len(b_scale) > shuffled_scale_shape(max(len(b), 1), 1)[0]:
        warn_once(
            f"{b_scale_name} has more rows than shuffle_scales gives for {b_name}, and only its "
            "first are used; is it another weight's?"
        )
    if a_scale is not None and not prepared:
        if options.precision != "w4a4":
            raise ArgumentError(
                f"{a_name} is already MXFP4, so it cannot run at {options.precision}"
            )
        _check_scales(a_scale_name, a_scale, a.device, m, k, options.scales_shuffled)
    if bias is not None:
        _check_bias(bias, a, n)
    out_dtype = FLOATS[options.out_dtype or (torch.bfloat16 if out is None else out.dtype)]
    if out is not None:
        check_out(out, (*a.shape[:-1], n), TORCH_DTYPES[out_dtype])

    a_stride, a_scale_stride, b_stride, b_scale_stride, bias_stride, out_stride = (
        stride_of(tensor, required)
        for tensor, required in zip(tensors, required_rows(options), strict=True)
    )
    epilogue = Epilogue(float(options.alpha))
    if bias is not None and options.beta != 0:  # otherwise not even its NaNs may reach the result
        added = Operand(FLOATS[bias.dtype], m, n, 0 if bias.numel() == n else bias_stride)
        epilogue = Epilogue(epilogue.alpha, float(options.beta), added)
    blocks, shuffled = k // BLOCK, bool(options.scales_shuffled)
    packed: Format = prepared.format if prepared else "fp4"
    return GemmProblem(
        a=Operand(FLOATS[a.dtype] if a_scale is None else packed, m, k, a_stride),
        a_scale=None if a_scale is None else Operand("e8m0", m, blocks, a_scale_stride, shuffled),
        b=Operand("fp4", n, k, b_stride, bool(options.b_shuffled)),
        b_scale=Operand(
            "e8m0", n, blocks, b_scale_stride, shuffled, options.zero_padded, options.uneven
        ),
        out=Operand(out_dtype, m, n, out_stride or n * BITS[out_dtype] // 8),
        batch=range(m, m + 1),
        precision=options.precision,
        rounding=options.rounding,
        epilogue=epilogue,
        batch_invariant=options.batch_invariant or settings.batch_invariant(),
        aiter_only=settings.aiter_only(),
        prepared=prepared,
    )


def input_layout(arch: str, precision: Precision, k: int) -> InputLayout:
    producers = GPUS[arch].producers if arch in GPUS else None
    if not (layout := producers and producers.layout(precision, k)):
        raise ArgumentError(f"no {arch} kernel quantizes an input of K = {k} at {precision}")
    return layout


def quantize_problem(x: torch.Tensor, shuffle: bool, rounding: Rounding) -> QuantizeProblem:
    refuse_jit_trace()
    check_rounding(rounding)
    check_flag("shuffle", shuffle)
    check_tensor("x", x, FLOAT_DTYPES)
    m, k = rows_and_k("x", x, values_per_element=1)
    a = Operand(FLOATS[x.dtype], m, k, stride_of(x, rows.ALIGNED))
    return QuantizeProblem(a, range(m, m + 1), bool(shuffle), rounding)


def check_memory(tensors: Mapping[str, torch.Tensor | None], written: str = "out") -> None:
    """Check what the cache key does not cover: that memory exists, and the output has its own."""
    present = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
    for name, tensor in present:
        check_has_memory(name, tensor)
    if (out := tensors.get(written)) is None or out.numel() == 0:
        return
    start, end = out.data_ptr(), out.data_ptr() + rows.span(out)
    for name, tensor in present:
        first = tensor.data_ptr()
        if name != written and first < end and start < first + rows.span(tensor):
            raise ArgumentError(
                f"{written} overlaps {name} in memory; pass a separate tensor as {written}"
            )


def check_has_memory(name: str, tensor: torch.Tensor) -> None:
    try:
        address = tensor.data_ptr()
    except RuntimeError:  # inside vmap and the other function transforms
        address = 0
    if tensor.numel() and address in (0, tensor.storage_offset() * tensor.itemsize):
        kind = f"{type(tensor).__name__} on {tensor.device}"
        raise ArgumentError(f"{name} is a {kind} with no memory; pass a plain tensor with data")


def refuse_jit_trace() -> None:
    """Its sizes are tensors, so a traced call is always a cache miss."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise ArgumentError("torch.jit.trace cannot record f4gemm; use torch.compile or export")


def check_kernel_name(kernel: object) -> None:
    if not isinstance(kernel, str | None):
        raise ArgumentError(f"kernel is {kernel!r}; pass a name that `f4gemm list` shows")


def _check_options(options: Options) -> None:
    check_rounding(options.rounding)
    check_precision(options.precision)
    check_kernel_name(options.kernel)
    if options.splits is not None and not (type(options.splits) is int and options.splits >= 1):
        raise ArgumentError(f"splits is {options.splits!r}; pass a whole number of at least 1")
    if options.out_dtype not in (None, *FLOATS):
        raise ArgumentError(
            f"dtype is {options.out_dtype!r}; pass torch.bfloat16, float16 or float32"
        )
    for name, value in (("alpha", options.alpha), ("beta", options.beta)):
        if not isinstance(value, Real) or not -_FLOAT32_MAX <= value <= _FLOAT32_MAX:
            seen = reprlib.repr(value)  # it may be a whole tensor
            raise ArgumentError(f"{name} is {seen}; pass a Python number, finite in float32")


def check_beside(
    name: str, tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    if check_tensor(name, tensor, dtypes).device != device:
        raise ArgumentError(
            f"{name} is on {tensor.device} but the activations are on {device}; move it there"
        )


def rows_and_k(name: str, a: torch.Tensor, values_per_element: int) -> tuple[int, int]:
    m, k = math.prod(a.shape[:-1]), a.shape[-1] * values_per_element
    if k == 0 or k % BLOCK:
        bad_shape(name, a, f"K = {k} must be a positive multiple of {BLOCK}: pad it with zeros")
    if m > MAX_M or k > MAX_K:
        bad_shape(name, a, f"the limits are M = {MAX_M:,} rows and K = {MAX_K:,}")
    return m, k


def _width(b: torch.Tensor, out: torch.Tensor | None, options: Options) -> int:
    """N. Shuffled weights come in groups of 16 rows, so the true width may be a little less."""
    name, held = options.names[2], b.shape[0]
    if held > MAX_N:
        bad_shape(name, b, f"the limit is N = {MAX_N:,} rows")
    if options.b_shuffled and held % 16:
        bad_shape(name, b, "shuffled weights have a multiple of 16 rows: use shuffle_weight")
    if options.n is not None:
        if not 0 <= options.n <= held:
            raise ArgumentError(f"n is {options.n}, but {name} has only {held} rows")
        return options.n
    if out is not None and options.b_shuffled and round_up(out.shape[-1], 16) == held:
        return out.shape[-1]
    return held


def _check_scales(
    name: str, scales: torch.Tensor, device: torch.device, count: int, k: int, shuffled: bool
) -> None:
    check_beside(name, scales, SCALE_DTYPES, device)
    columns = shuffled_scale_shape(count, k // BLOCK)[1] if shuffled else k // BLOCK
    held = math.prod(scales.shape[:-1])
    if shuffled and (scales.shape[1:] != (columns,) or held < round_up(count, 32)):
        bad_shape(
            name,
            scales,
            f"shuffled scales for {count} rows and K = {k} are [{round_up(count, 32)} or more, "
            f"{columns}]: use shuffle_scales, or quantize(shuffle=True)",
        )
    if not shuffled and (scales.shape[-1] != columns or held < count):
        bad_shape(name, scales, f"scales for {count} rows and K = {k} are [{count}, {columns}]")


def _check_bias(bias: torch.Tensor, a: torch.Tensor, n: int) -> None:
    check_beside("bias", bias, FLOAT_DTYPES, a.device)
    full = (*a.shape[:-1], n)
    flat = (math.prod(a.shape[:-1]), n)
    one_row = (1,) * (bias.dim() - 1) + (n,)
    if bias.shape not in (one_row, flat, full):
        bad_shape("bias", bias, f"it must be [{n}] or {list(full)}")


def check_out(
    out: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, name: str = "out"
) -> None:
    if out.shape != shape:
        bad_shape(name, out, f"it must be {list(shape)}")
    if out.dtype != dtype:
        raise ArgumentError(f"{name} has dtype {out.dtype}; pass {dtype}")
    reach = 1
    for step, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and step < reach and out.numel():
            raise ArgumentError(
                f"{name} has strides {list(out.stride())}, so its elements share memory; "
                "pass a tensor that is not expanded"
            )
        reach += (size - 1) * step


def stride_of(tensor: torch.Tensor | None, required: rows.Spacing) -> int:
    if tensor is None:
        return 0
    return rows.usable_stride(tensor, required) or rows.copied_stride(tensor, required)


def bad_shape(name: str, tensor: torch.Tensor, advice: str) -> NoReturn:
    raise ArgumentError(f"{name} has shape {list(tensor.shape)}; {advice}")
