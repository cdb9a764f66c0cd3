"""The benchmark's sets of shapes."""

from typing import NamedTuple

# M, N and K. An expert layer adds its experts and top-k; N is its intermediate size, K the hidden.
Shape = tuple[int, ...]


class Row(NamedTuple):
    group: str  # of the geometric means
    shape: Shape
    skewed: bool = False


_LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
_DEEPSEEK_R1 = ((24576, 1536), (32768, 512), (7168, 16384), (36864, 7168), (4096, 7168))

SETS: dict[str, tuple[Shape, ...]] = {
    # The timed shapes of GPU MODE's amd-mxfp4-mm.
    "task": (
        (4, 2880, 512),
        (16, 2112, 7168),
        (32, 4096, 512),
        (32, 2880, 512),
        (64, 7168, 2048),
        (256, 3072, 1536),
    ),
    "decode": (
        (1, 8192, 8192),
        (16, 10240, 8192),
        (16, 57344, 8192),
        (32, 8192, 28672),
        (64, 7168, 18432),
    ),
    "prefill": ((1024, 8192, 8192), (4096, 8192, 8192)),
    # The shipped table has no row for these layers, so the cost model chooses.
    "untuned": tuple((m, n, k) for n, k in _LLAMA_8B + _DEEPSEEK_R1 for m in (3, 24, 100, 700)),
}

LAYERS = {  # shapes without their M
    "gpt-oss-120b": (2880, 2880, 128, 4),
    "qwen3-30b-a3b": (768, 2048, 128, 8),
    "deepseek-r1-tp8": (256, 7168, 256, 8),
}
UNTIDY = tuple(
    Row("untidy", (m, *sizes))
    for sizes in ((4096, 4096), LAYERS["qwen3-30b-a3b"])
    for m in (16, 1024)
)
TOKENS = (1, 16, 128, 2048)
ROUTINGS = ("uniform", "skewed")
PEERS = ("bf16", "humming_a16", "humming_a8", "triton_kernels")

# (N, K) for `--host-time`.
HOST_WEIGHTS = (*_LLAMA_8B, (2880, 512), (2112, 7168), (7168, 2048), (3072, 1536))
