"""Everything about a GEMM call that is not a tensor."""

from typing import NamedTuple

import torch

from f4gemm.quant.constants import Precision, Rounding


class Options(NamedTuple):
    """Part of the cache key. Building one costs 0.5 µs, so a layer builds its own once."""

    rounding: Rounding = "even"
    kernel: str | None = None  # None: the selector's choice
    splits: int | None = None  # a count, not a log2
    out_dtype: torch.dtype | None = None  # None: that of `out`, else bfloat16
    n: int | None = None  # None: the width of `out`, else the rows of b
    b_shuffled: bool = True
    scales_shuffled: bool = True
    alpha: float = 1.0
    beta: float = 1.0
    batch_invariant: bool = False
    zero_padded: bool = False  # the caller guarantees that b_scale's padding is 0x00
    # How errors refer to a, a_scale, b and b_scale.
    names: tuple[str, str, str, str] = ("a", "a_scale", "b", "b_scale")
    # New fields go last, since pickled layers hold them by position.
    precision: Precision = "w4a4"
    prepared_for: str | None = None  # the GPU in whose InputLayout `a` and `a_scale` are
    uneven: bool = False  # b_scale is known to be so: see quant/evenness.py
