"""aiter's names for a norm or an activation followed by a quantizer.

Those from its Triton kernels use the scale rule `"even"`, and those from its HIP kernels `"up"`.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad

from f4gemm._traced import constant_when_traced
from f4gemm.gpus import GPUS
from f4gemm.launcher import api
from f4gemm.launcher.producers import arch_of
from f4gemm.quant import format
from f4gemm.quant.checks import FLOAT_DTYPES, PACKED_DTYPES, SCALE_DTYPES, check_tensor
from f4gemm.quant.constants import BLOCK, shuffled_scale_shape
from f4gemm.serving.aiter_arguments import refuse
from f4gemm.serving.quantized_input import QuantizedInput, rms_norm_quantize, silu_mul_quantize

_Produce = Callable[..., QuantizedInput]  # takes a precision
_GELUS = {"gelu": "none", "gelu_tanh": "tanh"}


def fused_rms_mxfp4_quant(
    x1: Tensor,
    x1_weight: Tensor,
    x1_epsilon: float,
    x2: Tensor | None = None,
    x2_weight: Tensor | None = None,
    x2_epsilon: float = 0.0,
    res1: Tensor | None = None,
    shuffle: bool = False,
    scale_shuffle_padding: bool = False,
    output_unquantized_inp1: bool = False,
    inargs: str = "auto",
) -> tuple[tuple[Tensor, Tensor], Tensor | None, Tensor | None, Tensor | None]:
    """The norm of `x1 + res1` as uint8 values and scales, and as floats; that of `x2`; the sum."""
    if inargs not in ("auto", "triton"):
        refuse("inargs", inargs, "'auto'")
    second = None
    if x2 is not None:
        weight = check_tensor("x2_weight", x2_weight, FLOAT_DTYPES)
        second = _floats(partial(rms_norm_quantize, x2, weight, x2_epsilon))
    total = None if res1 is None else check_tensor("res1", res1, FLOAT_DTYPES).clone()
    produce = partial(rms_norm_quantize, x1, x1_weight, x1_epsilon, residual=total)
    if not output_unquantized_inp1:
        return _fused(produce, x1, shuffle, scale_shuffle_padding), None, second, total
    normed = _floats(produce)
    return _quantized(normed, shuffle, scale_shuffle_padding), normed, second, total


def act_mul_and_mxfp4_quant(
    x: Tensor,
    activation: str,
    scaling_mode: str = "even",
    shuffle: bool = False,
    scale_shuffle_padding: bool = False,
) -> tuple[Tensor, Tensor]:
    """`activation(first half of x) * second half` as uint8 values and scales."""
    if scaling_mode != "even":
        refuse("scaling_mode", scaling_mode, "'even'")
    if activation == "silu":
        return _fused(partial(silu_mul_quantize, x), x, shuffle, scale_shuffle_padding)
    if activation not in _GELUS:
        refuse("activation", activation, "'silu', 'gelu' or 'gelu_tanh'")
    if check_tensor("x", x, FLOAT_DTYPES).shape[-1] % 2:
        refuse("x", x, "[M, 2 * K]")
    gate, up = x.float().chunk(2, -1)
    product = gelu(gate, approximate=_GELUS[activation]) * up
    return _quantized(product.to(x.dtype), shuffle, scale_shuffle_padding)


def fused_rms_mxfp8_quant(
    x: Tensor, weight: Tensor, eps: float, y: Tensor | None = None, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The norm of `x` as e4m3 values and unshuffled uint8 scales, in `y` and `scale` if given."""
    codes, scales = format.quantize_mxfp8(_floats(partial(rms_norm_quantize, x, weight, eps)))
    outputs = ("y", y, codes, (torch.float8_e4m3fn,)), ("scale", scale, scales, SCALE_DTYPES)
    _fill(*(output for output in outputs if output[1] is not None))
    return codes.view(torch.float8_e4m3fn) if y is None else y, scales if scale is None else scale


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    scale: Tensor,
    weight: Tensor,
    epsilon: float,
    group_size: int = 0,
    shuffle_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """The norm of `input` as MXFP4, into `out` and `scale`. `group_size` must be 32."""
    produce = partial(rms_norm_quantize, input, weight, epsilon, weight_offset=float(gemma_norm))
    _into(out, scale, produce, group_size, shuffle_scale)


def add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    scale: Tensor,
    weight: Tensor,
    epsilon: float,
    group_size: int = 0,
    shuffle_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """`rmsnorm_quant` of `input + residual_in`, and that sum into `residual_out`."""
    for name, tensor in ("residual_in", residual_in), ("residual_out", residual_out):
        if check_tensor(name, tensor, FLOAT_DTYPES).shape != input.shape:
            refuse(name, tensor, f"one of shape {list(input.shape)}")
    total = input + residual_in
    rmsnorm_quant(out, total, scale, weight, epsilon, group_size, shuffle_scale, gemma_norm)
    residual_out.copy_(total)


def silu_and_mul_quant(
    out: Tensor,
    input: Tensor,
    scale: Tensor,
    group_size: int,
    limit: float = 0.0,
    shuffle_scale: bool = False,
) -> None:
    """`silu(gate) * up` as MXFP4, into `out` and `scale`. A `limit` of 0 means none."""
    produce = partial(silu_mul_quantize, input, limit=limit or None)
    _into(out, scale, produce, group_size, shuffle_scale)


def _floats(produce: _Produce) -> Tensor:
    return produce(precision="w4a16")._values


@constant_when_traced
def _writes_mxfp4(device: torch.device) -> bool:
    """Whether the device's producers write aiter's own layout."""
    producers = GPUS[arch].producers if (arch := arch_of(device)) else None
    layout = producers.layout("w4a4", BLOCK) if producers else None
    return layout is not None and layout.format == "fp4"


def _fused(produce: _Produce, x: Tensor, shuffle: bool, padded: bool) -> tuple[Tensor, Tensor]:
    direct = shuffle and isinstance(x, Tensor) and _writes_mxfp4(x.device)
    made = produce(precision="w4a4" if direct else "w4a16")
    if made._scales is None:
        return _quantized(made._values, shuffle, padded)
    return made._values, made._scales


def _quantized(floats: Tensor, shuffle: bool, padded: bool) -> tuple[Tensor, Tensor]:
    packed, scales = api.quantize(floats, shuffle=bool(shuffle))
    return packed, padded_scales(scales) if padded and not shuffle else scales


def padded_scales(scales: Tensor) -> Tensor:
    """Unshuffled, but in the shape of shuffled ones."""
    scales = scales.view(-1, scales.shape[-1])
    rows, columns = shuffled_scale_shape(*scales.shape)
    return pad(scales, (0, columns - scales.shape[1], 0, rows - len(scales)))


def _into(out: Tensor, scale: Tensor, produce: _Produce, group_size: int, shuffle: bool) -> None:
    if group_size != BLOCK:
        refuse("group_size", group_size, "32, with an fp4x2 out")
    packed, scales = api.quantize(_floats(produce), shuffle=bool(shuffle), rounding="up")
    scales = scales.view(-1, scales.shape[-1])
    _fill(("out", out, packed, PACKED_DTYPES), ("scale", scale, scales, SCALE_DTYPES))


def _fill(*outputs: tuple[str, object, Tensor, tuple[torch.dtype, ...]]) -> None:
    """Copy into each named target. All are checked first, so that a refusal writes nothing."""
    copies = []
    for name, given, source, dtypes in outputs:
        if (target := check_tensor(name, given, dtypes)).shape != source.shape:
            refuse(name, target, f"one of shape {list(source.shape)}")
        copies.append((target.view(torch.uint8), source))
    for target, source in copies:
        target.copy_(source)
