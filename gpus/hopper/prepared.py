"""A `QuantizedInput` on Hopper: A already staged as fp8 (source/staging.cuh).

Its second buffer has a row for each token, which begins with the token's scale. At W4A4 the token
follows as plain MXFP4 codes and scales, since e5m2 may not hold all its blocks.
"""

from f4gemm.plan.launches import Args, Pointer, Rows
from f4gemm.plan.problems import InputLayout
from f4gemm.quant.constants import BLOCK, Precision, round_up

_CODES_AT = 4


def layout(precision: Precision, k: int) -> InputLayout | None:
    if precision == "w4a16":
        return None
    if precision == "w4a8":
        return InputLayout("staged8", round_up(k, 256), 8, 1)
    return InputLayout("staged4", round_up(k, 256), round_up(_CODES_AT + k // 2 + k // BLOCK, 8), 1)


def parts(buffer: str, held: InputLayout, k: int, codes: str) -> Args:
    """A kernel's arguments for each part. `codes` names that of the exact values."""

    def beside(offset: int) -> Rows:
        return Rows(Pointer(f"{buffer}_scale", offset), held.scale_row_bytes)

    args = {"staged": Pointer(buffer), **beside(0).named("token_scale")}
    if held.format == "staged8":
        return {**args, codes: Pointer(buffer)}
    return {**args, **beside(_CODES_AT).named(codes), **beside(_CODES_AT + k // 2).named("a_scale")}
