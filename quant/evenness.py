"""Whether a weight's scales lie close enough together for fp8 tensor cores.

Results are right either way. The answer only steers the choice of kernel.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from f4gemm.quant.constants import SCALE_TILE_BLOCKS, WEIGHT_TILE_ROWS

# The limits of gpus/hopper/source/e5m2.cuh. Each further span within 8 blocks takes a further pass.
_SPAN, _LARGEST_SCALE = 27, 190
_MOST_EXTRA_PASSES = 0.25  # on average along K; beyond that, 16-bit tensor cores are faster


def is_uneven(scales: Tensor) -> bool:
    """Of unshuffled `[..., N, K / 32]`. The worst rows decide, since the others wait for them."""
    n, blocks = scales.shape[-2:]
    padded = pad(scales, (0, -blocks % SCALE_TILE_BLOCKS, 0, -n % WEIGHT_TILE_ROWS))
    count = padded.shape[-1] // SCALE_TILE_BLOCKS
    steps = padded.reshape(-1, WEIGHT_TILE_ROWS, count, SCALE_TILE_BLOCKS)
    largest = steps.amax(-1, keepdim=True)
    smallest = torch.where(steps == 0, largest, steps).amin(-1, keepdim=True)  # 0 marks zeros
    extra_passes = ((largest - smallest).amax(1) // _SPAN).float().mean(1)
    return bool((extra_passes.max() > _MOST_EXTRA_PASSES) | (largest.max() > _LARGEST_SCALE))
