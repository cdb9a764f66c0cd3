"""Host time of eager calls. It needs no GPU where the driver in use launches nothing."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from f4gemm.launcher.backends import driver_for, forget_calls
from f4gemm.launcher.bind import bind
from f4gemm.launcher.options import Options
from f4gemm.launcher.preview import preview
from f4gemm.launcher.select import Planned
from f4gemm.quant.constants import BLOCK, Precision, shuffled_scale_shape
from f4gemm.serving.layer_call import linear
from f4gemm.serving.weights import PackedWeight
from f4gemm.tools.bench.shapes import HOST_WEIGHTS
from f4gemm.tools.compiling import compile_plans

LARGEST_M = 8192
BURST = 16  # so few calls that the launch queue never pushes back

Call = Callable[[], object]


def public_call(
    a: Tensor, b: Tensor, b_scale: Tensor, precision: Precision, uneven: bool = False
) -> Callable[[], Tensor]:
    """The product as a user asks for it, on shuffled bytes that are not copied."""
    shape = len(b), 2 * b.shape[1]
    weight = PackedWeight(_values=b, _scales=b_scale, _shape=shape, _uneven=uneven)
    return partial(linear, a, weight, precision=precision)


def public_plan(
    a: Tensor, b: Tensor, b_scale: Tensor, precision: Precision, uneven: bool = False
) -> Planned | None:
    """What `public_call` launches."""
    options = Options(zero_padded=True, precision=precision, uneven=uneven)
    return preview(a, None, b, b_scale, None, None, options)


def burst_us(burst: Sequence[Call], device: torch.device) -> list[float]:
    """Each call's time, starting from an idle device."""
    torch.get_device_module(device).synchronize()
    times = []
    for call in burst:
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return times


def changing_m_us(
    device: torch.device, precision: Precision = "w4a4", count: int = 4096, *, bf16: bool = True
) -> dict[str, dict[str, float]]:
    """The median and mean of `count` calls, each with a random M and one of eight weights.

    "random_m" starts from an empty call cache, with the kernels loaded. "repeated_m" is each burst
    of those calls made again at once. "later_random_m" follows with as many new draws. "bf16" is
    `F.linear` on the first draws, afterwards, since its slow calls would empty the CPU's caches.
    """
    full = partial(torch.full, device=device)
    longest = max(k for _, k in HOST_WEIGHTS)
    values = torch.zeros(LARGEST_M * longest, dtype=torch.bfloat16, device=device)
    weights = [
        (
            full((n, k // 2), 0, dtype=torch.uint8),
            full(shuffled_scale_shape(n, k // BLOCK), 127, dtype=torch.uint8),
            full((n, k) if bf16 else (0, k), 0, dtype=torch.bfloat16),
        )
        for n, k in HOST_WEIGHTS
    ]
    draws = random.Random(0)
    early, later = (
        [(draws.randint(1, LARGEST_M), *each) for each in draws.choices(weights, k=count)]
        for _ in range(2)
    )

    def rows(m: int, b: Tensor) -> Tensor:
        return values[: m * 2 * b.shape[1]].view(m, -1)

    previews = {}
    for m, b, b_scale, _ in early + later:
        if found := public_plan(rows(m, b), b, b_scale, precision):
            previews[tuple(launch.kernel for launch in found.plan.launches)] = found
    compile_plans(found.plan for found in previews.values())
    if driver := driver_for(values.device):
        for found in previews.values():
            bind(found.plan, driver)
    forget_calls()

    def ours(a: Tensor, b: Tensor, b_scale: Tensor, dense: Tensor) -> Call:
        return public_call(a, b, b_scale, precision)

    def theirs(a: Tensor, b: Tensor, b_scale: Tensor, dense: Tensor) -> Call:
        return partial(torch.nn.functional.linear, a, dense)

    passes = [(early, ours, ["random_m", "repeated_m"]), (later, ours, ["later_random_m"])]
    times: dict[str, list[float]] = {}
    for batches, make, names in passes + [(early, theirs, ["bf16"])] * bf16:
        for first in range(0, count, BURST):
            # Made just before their use, as a model's tensors are.
            burst = [make(rows(m, b), b, *rest) for m, b, *rest in batches[first : first + BURST]]
            for name in names:
                times.setdefault(name, []).extend(burst_us(burst, device))
    return {
        name: {"median": statistics.median(us), "mean": statistics.fmean(us)}
        for name, us in times.items()
    }
