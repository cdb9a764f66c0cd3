"""The checks behind `f4gemm doctor`. Each returns a summary, or raises an Error."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import get_args

import torch
from torch.nn.functional import rms_norm, silu

from f4gemm._errors import LaunchError
from f4gemm.launcher import api, calls
from f4gemm.launcher.experts.calls import multiply
from f4gemm.launcher.options import Options
from f4gemm.plan.config import STACK_OPS, Config, Op
from f4gemm.plan.family import Family
from f4gemm.quant import reference
from f4gemm.quant.constants import BLOCK, NAN_SCALE, PRECISIONS, Precision, Rounding
from f4gemm.quant.format import quantize
from f4gemm.serving.layer_call import linear
from f4gemm.serving.quantized_input import rms_norm_quantize, silu_mul_quantize
from f4gemm.serving.weights import pack
from f4gemm.tables.shapes import Shape
from f4gemm.tools.checked_gemm import checked_gemm
from f4gemm.tools.expert_operands import LAYER_TOLERANCE, Rotation, random_weights
from f4gemm.tools.operands import Inputs, random_inputs, random_matrix, relative_error
from f4gemm.tools.plan_calls import of_config
from f4gemm.tools.targets import Target

Check = Callable[[], str]

_STACK_SHAPES: tuple[tuple[Op, tuple[int, ...]], ...] = (
    ("experts", (1, 96, 160, 5, 2)),
    ("experts", (41, 96, 160, 5, 2)),
    ("grouped", (41, 72, 160, 5, 1)),
)
_PRODUCER_WIDTHS = 288, 7168, 8448
_GROUPED_TOLERANCE = 2.0**-8  # bf16's rounding


def checks(
    target: Target, every_kernel: bool, precisions: Sequence[Precision] = ()
) -> Iterator[tuple[str, Check]]:
    """With no `precisions`, all that the target has kernels for."""
    device, families = target.device, target.gpu.families if target.gpu else ()
    offered = [each for family in families for each in family.precisions] or PRECISIONS
    for precision in dict.fromkeys(precisions or offered):
        options = Options(precision=precision)
        found = list(_checks_at(options, device, families, every_kernel))
        if target.gpu and target.gpu.producers:
            found.append(("fused norm and activation", partial(_producers, device, precision)))
        for name, check in found:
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
    offered = {op for f in families if options.precision in f.precisions for op in f.ops}
    stacks = [
        _stack_shape(op, shape, options.precision)
        for op, shape in _STACK_SHAPES
        if op in offered or not families
    ]
    for stack in stacks:
        name = f"selected {stack.op}, {stack.m}x{stack.n}x{stack.k}"
        yield name, partial(_stack, device, stack, None)
    for family in families:
        for (kernel, splits), shape, precision in family.self_tests(every_kernel):
            if precision != options.precision:
                continue
            label = kernel + ", K split" * (splits > 1)
            if stacked := [op for op in STACK_OPS if op in family.ops]:
                stack = _stack_shape(stacked[0], shape, precision)
                yield label, partial(_stack, device, stack, Config(kernel, splits))
            else:
                shuffled = family.reads_shuffled_b(kernel)
                named = options._replace(kernel=kernel, splits=splits, b_shuffled=shuffled)
                yield label, partial(_gemm, device, shape, named)
    if device.type == "cuda":
        yield "graph replay", partial(_graph_replay, device, options)
        for stack in {each.op: each for each in stacks}.values():
            yield f"graph replay, {stack.op}", partial(_stack_graph_replay, device, stack)


def _quantizer(device: torch.device) -> str:
    """Every bf16 value: beside similar values, which covers ties, and then in random order."""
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


def _gemm(device: torch.device, shape: tuple[int, ...], options: Options) -> str:
    m, n, k = shape
    return _verdict(random_inputs(m, n, k, device), options)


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


def _producers(device: torch.device, precision: Precision) -> str:
    """Their values, at widths that take different kernels, and a GEMM on each."""
    errors = []
    for k in _PRODUCER_WIDTHS:
        gate_up, gain = random_matrix(3, 2 * k, 0, device), random_matrix(1, k, 1, device)[0]
        gate, up = gate_up.chunk(2, -1)
        weight, residual = pack(random_matrix(16, k, 2, device)), up.clone()
        normed = rms_norm_quantize(gate, gain, residual=residual, precision=precision)
        for made, exact in (
            (normed, rms_norm((gate + up).double(), [k], gain.double(), 1e-6)),
            (silu_mul_quantize(gate_up, precision=precision), silu(gate.double()) * up),
        ):
            values = reference.activations(exact.bfloat16(), precision, dtype=torch.float64)
            product = values @ weight.dequantize(torch.float64).T
            errors.append(relative_error(linear(made, weight, precision=precision), product))
    return _within(float(torch.tensor(errors).max()), LAYER_TOLERANCE[precision])


def _within(error: float, tolerance: float) -> str:
    summary = f"relative L2 error {error:.2e}"
    if not error < tolerance:
        raise LaunchError(summary)
    return summary


def _stack_shape(op: Op, sizes: tuple[int, ...], precision: Precision) -> Shape:
    m, n, k, experts, top_k = sizes
    return Shape(op, m, n, k, precision, experts, top_k)


def _rotation(device: torch.device, shape: Shape, skewed: bool) -> Rotation:
    weights = random_weights(shape, device)
    return Rotation(weights, [weights.shuffled()], shape.m, shape.top_k, skewed)


def _stack(device: torch.device, shape: Shape, config: Config | None) -> str:
    """Skewed routing gives one expert several tiles, and others less than one."""
    rotation = _rotation(device, shape, skewed=True)
    exact = rotation.exact(shape.precision, 0)
    if config:
        out = torch.full_like(exact, torch.nan, dtype=torch.bfloat16)
        of_config(shape, config, rotation.buffers, out)(0)
    else:
        out = multiply(*rotation.arguments(shape.precision, 0))
    tolerance = LAYER_TOLERANCE[shape.precision] if shape.op == "experts" else _GROUPED_TOLERANCE
    return _within(relative_error(out, exact), tolerance)


def _stack_graph_replay(device: torch.device, shape: Shape) -> str:
    staged, new = (_rotation(device, shape, skewed) for skewed in (False, True))
    with torch.cuda.device(device):
        expected = multiply(*new.arguments(shape.precision, 0))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = multiply(*staged.arguments(shape.precision, 0))
        for name, tensor in new.buffers(0).items():
            staged.buffers(0)[name].copy_(tensor)
        _check_replay(graph, out, expected)
    return "equals the eager call on new routing"


def _graph_replay(device: torch.device, options: Options) -> str:
    a, _, b, b_scale = random_inputs(16, 512, 2048, device).shuffled()
    with torch.cuda.device(device):
        expected = calls.gemm(a, None, b, b_scale, None, None, options)
        graph, staged = torch.cuda.CUDAGraph(), torch.zeros_like(a)
        with torch.cuda.graph(graph):
            out = calls.gemm(staged, None, b, b_scale, None, None, options)
        staged.copy_(a)
        _check_replay(graph, out, expected)
    return "equals the eager call on new input"


def _check_replay(graph: torch.cuda.CUDAGraph, out: torch.Tensor, expected: torch.Tensor) -> None:
    graph.replay()
    graph.replay()
    if not torch.equal(out, expected):
        raise LaunchError("the replayed result differs from the eager one")
