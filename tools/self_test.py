"""The checks behind `f4gemm doctor`. Each returns a summary, or raises an Error."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import get_args

import torch

from f4gemm._errors import LaunchError
from f4gemm.launcher import api, calls
from f4gemm.launcher.options import Options
from f4gemm.plan.family import Family
from f4gemm.quant.constants import BLOCK, NAN_SCALE, PRECISIONS, Precision, Rounding
from f4gemm.quant.format import quantize
from f4gemm.tools.checked_gemm import checked_gemm
from f4gemm.tools.operands import Inputs, random_inputs
from f4gemm.tools.targets import Target

Check = Callable[[], str]


def checks(
    target: Target, every_kernel: bool, precisions: Sequence[Precision] = ()
) -> Iterator[tuple[str, Check]]:
    """With no `precisions`, all that the target has kernels for."""
    device, families = target.device, target.gpu.families if target.gpu else ()
    offered = [each for family in families for each in family.precisions] or PRECISIONS
    for precision in dict.fromkeys(precisions or offered):
        options = Options(precision=precision)
        for name, check in _checks_at(options, device, families, every_kernel):
            yield name if precision == "w4a4" else f"{name}, {precision}", check


def _checks_at(
    options: Options, device: torch.device, families: Sequence[Family], every_kernel: bool
) -> Iterator[tuple[str, Check]]:
    if options.precision == "w4a4":
        yield "quantizer", partial(_quantizer, device)
        yield "extreme scales", partial(_extreme_scales, device)
    else:
        yield "extreme scales", partial(_extreme_weight_scales, device, options)
    for m, n, k in ((1, 256, 512), (37, 200, 1056), (130, 512, 256)):
        yield f"selected kernel, {m}x{n}x{k}", partial(_gemm, device, (m, n, k), options)
    for family in families:
        for (kernel, splits), shape, precision in family.self_tests(every_kernel):
            if precision == options.precision:
                shuffled = family.reads_shuffled_b(kernel)
                named = options._replace(kernel=kernel, splits=splits, b_shuffled=shuffled)
                yield kernel + ", K split" * (splits > 1), partial(_gemm, device, shape, named)
    if device.type == "cuda":
        yield "graph replay", partial(_graph_replay, device, options)


def _quantizer(device: torch.device) -> str:
    """Every bf16 value: among its neighbours, which covers ties, and then among strangers."""
    bits = torch.arange(1 << 16, dtype=torch.int32)
    scattered = bits[torch.randperm(len(bits), generator=torch.Generator().manual_seed(0))]
    spread = bits.view(-1, BLOCK, BLOCK).transpose(1, 2).flatten()  # eight binades to a block
    x = torch.cat([bits, spread, scattered]).to(torch.int16).view(torch.bfloat16).view(-1, 1024)
    for rounding in get_args(Rounding):
        actual = api.quantize(x.to(device), rounding=rounding)
        for part, ours, expected in zip(
            ("packed bytes", "scales"), actual, quantize(x, rounding), strict=True
        ):
            if differing := int((ours.cpu() != expected).sum()):
                raise LaunchError(f"{differing:,} {part} differ from torch's under {rounding!r}")
    return "equals torch on every bf16 value, under all three rules"


def _gemm(device: torch.device, shape: tuple[int, int, int], options: Options) -> str:
    return _verdict(random_inputs(*shape, device), options)


def _extreme_scales(device: torch.device) -> str:
    """Scale 255 makes its row NaN; scale 0 is 2^-127, not zero."""
    a, _, b, b_scale = random_inputs(16, 128, 256, device)
    packed, scales = quantize(a)
    scales[3, 2] = NAN_SCALE
    scales[5], b_scale[7] = 0, 200
    return _verdict(Inputs(packed, scales, b, b_scale), Options())


def _extreme_weight_scales(device: torch.device, options: Options) -> str:
    """The same for float A, which is made large enough for the smallest weights to show."""
    a, _, b, b_scale = random_inputs(16, 128, 256, device)
    b_scale.zero_()[7, 2] = NAN_SCALE
    return _verdict(Inputs(a * 2.0**60, None, b, b_scale), options)


def _verdict(inputs: Inputs, options: Options) -> str:
    accuracy = checked_gemm(inputs, options).accuracy
    if not accuracy.passed:
        raise LaunchError(str(accuracy))
    return str(accuracy)


def _graph_replay(device: torch.device, options: Options) -> str:
    a, _, b, b_scale = random_inputs(16, 512, 2048, device).shuffled()
    with torch.cuda.device(device):
        expected = calls.gemm(a, None, b, b_scale, None, None, options)
        graph, staged = torch.cuda.CUDAGraph(), torch.zeros_like(a)
        with torch.cuda.graph(graph):
            out = calls.gemm(staged, None, b, b_scale, None, None, options)
        staged.copy_(a)
        graph.replay()
        graph.replay()
        if not torch.equal(out, expected):
            raise LaunchError("the replayed result differs from the eager one")
    return "equals the eager call on new input"
