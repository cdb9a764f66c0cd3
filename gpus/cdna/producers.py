"""The form in which gfx950's GEMMs read a quantized A."""

from f4gemm.plan.problems import BITS, Format, InputLayout
from f4gemm.quant.constants import BLOCK, Precision, shuffled_scale_shape

_FORMATS: dict[Precision, Format] = {"w4a4": "fp4", "w4a8": "fp8"}


def input_layout(precision: Precision, k: int) -> InputLayout | None:
    """Dense rows of MXFP4 or MXFP8, and shuffled scales in the shape that `quantize` gives them."""
    if precision not in _FORMATS:
        return None
    format, (rows, columns) = _FORMATS[precision], shuffled_scale_shape(1, k // BLOCK)
    return InputLayout(format, k * BITS[format] // 8, columns, rows)
