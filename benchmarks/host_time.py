"""Host time of a call, through real hip-python and a HIP runtime that does nothing.

    make host-time

Tensors are in host memory, so allocation is torch's CPU allocator and not its GPU one. The real
runtime's own time comes on top. Exits with 1 if a figure is over its budget.
"""

import sys
import time
from collections.abc import Callable, Sequence
from importlib import metadata

import torch

import f4gemm
from f4gemm.launcher.backends import use_driver
from f4gemm.tools.bench.host import LARGEST_M, changing_m_us
from support import hip_runtime

BATCHES, CALLS = 1000, 100
N, K = 2880, 512
RANDOM_M_BUDGET = 1.3  # times the median of a repeated M


def microseconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    """The mean of each one's best batch, since other processes only ever add time."""
    best = [float("inf")] * len(calls)
    for _ in range(BATCHES):
        for index, call in enumerate(calls):
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            best[index] = min(best[index], time.perf_counter() - start)
    return [seconds / CALLS * 1e6 for seconds in best]


def measure() -> list[tuple[str, int, float, int | None]]:
    """Rows of (what, launches, µs, budget in µs or None)."""
    b = torch.zeros(N, K // 2, dtype=torch.uint8)
    b_scale = f4gemm.shuffle_scales(torch.zeros(N, K // 32, dtype=torch.uint8))
    a = torch.zeros(1024, K, dtype=torch.bfloat16)
    few, many, out = a[:4], a[:64], torch.empty(4, N, dtype=torch.bfloat16)
    packed, scales = f4gemm.quantize(many, shuffle=True)
    quant_gemm, gemm_a4w4, quantize = f4gemm.quant_gemm, f4gemm.gemm_a4w4, f4gemm.quantize

    layer = f4gemm.Linear(K, N, bias=False)

    def launches(m: int, op: str = "quant_gemm") -> int:
        return len(f4gemm.explain(m, N, K, op=op)["launches"])

    warm = [
        ("quant_gemm, M=4, out=", launches(4), lambda: quant_gemm(few, b, b_scale, out=out), 6),
        ("quant_gemm, M=4", launches(4), lambda: quant_gemm(few, b, b_scale), None),
        ("Linear, M=4", launches(4), lambda: layer(few), None),
        ("quant_gemm, M=64", launches(64), lambda: quant_gemm(many, b, b_scale), 15),
        ("quantize, M=64", 1, lambda: quantize(many, shuffle=True), None),
        (
            "gemm_a4w4, M=64",
            launches(64, "gemm"),
            lambda: gemm_a4w4(packed, b, scales, b_scale),
            None,
        ),
    ]
    whats, counts, calls, budgets = zip(*warm, strict=True)
    return list(zip(whats, counts, microseconds(calls), budgets, strict=True))


def from_a_pool() -> Callable[..., torch.Tensor]:
    """Stands in for the GPU's caching allocator. The CPU's maps each large result anew."""
    pool = torch.empty(1 << 30, dtype=torch.uint8)
    typed = {dtype: pool.view(dtype) for dtype in (torch.uint8, torch.bfloat16)}
    return lambda shape, strides, dtype: typed[dtype].as_strided(shape, strides)


def main() -> None:
    if reason := hip_runtime.unavailable():
        sys.exit(reason)
    with use_driver(hip_runtime.do_nothing_driver()):
        rows = measure()
    with use_driver(hip_runtime.do_nothing_driver(empty=from_a_pool())):
        changing = changing_m_us(torch.device("cpu"), bf16=False)
    print(f"hip-python {metadata.version('hip-python')}, torch {torch.__version__}, N={N}, K={K}")
    print(f"{'call':30}{'launches':>9}{'µs':>8}{'budget':>8}")
    for what, launches, us, budget in rows:
        print(f"{what:30}{launches:9}{us:8.1f}{budget or '':>8}")
    print(f"\n{f'linear, M from 1 to {LARGEST_M}, 8 weights':39}{'median':>8}{'mean':>8}")
    for what, us in changing.items():
        print(f"{what:39}{us['median']:8.1f}{us['mean']:8.1f}")
    ratio = changing["random_m"]["median"] / changing["repeated_m"]["median"]
    print(f"{'ratio of the medians, and its budget':39}{ratio:8.2f}{RANDOM_M_BUDGET:8}")
    sys.exit(ratio > RANDOM_M_BUDGET or any(budget and us > budget for *_, us, budget in rows))


if __name__ == "__main__":
    main()
