"""Decode time of a stack of Llama-8B-shaped layers under graphs: f4gemm beside bf16 and Humming.

    python examples/decode_graphs.py --peer bf16 --peer humming

A step runs every block's four linear layers, with its norms, SwiGLU and residuals. f4gemm's norms
and SwiGLU write what its GEMMs read; the peers' come from torch.compile. There is no attention: a
copy of the query stands in for its result. Each block has its own copy of random weights, so they
are far larger than the GPU's cache. Every layer is checked before it is timed.
"""

import argparse
import copy
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import f4gemm
from f4gemm.tools.bench import peers


class Stack(NamedTuple):
    name: str
    blocks: list[list[Callable[[Any], Tensor]]]  # qkv, out, gate_up and down
    add_norm: Callable[[Tensor, Tensor, Tensor], tuple[Any, Tensor]]
    swiglu: Callable[[Tensor], Any]
    tolerance: float = 4e-3  # rounding to bf16 alone gives up to 2e-3


def step(stack: Stack, x: Tensor, gain: Tensor) -> Tensor:
    residual = torch.zeros_like(x)
    for qkv, out, gate_up, down in stack.blocks:
        normed, residual = stack.add_norm(x, residual, gain)
        x = out(qkv(normed)[:, : len(gain)].contiguous())
        normed, residual = stack.add_norm(x, residual, gain)
        x = down(stack.swiglu(gate_up(normed)))
    return x + residual


def f4gemm_stack(weights: list[f4gemm.PackedWeight], count: int, precision: Any) -> Stack:
    def add_norm(x: Tensor, residual: Tensor, gain: Tensor) -> tuple[Any, Tensor]:
        return f4gemm.rms_norm_quantize(x, gain, residual=residual, precision=precision), residual

    block: list[Any] = [f4gemm.Linear.from_packed(w, precision=precision) for w in weights]
    swiglu = partial(f4gemm.silu_mul_quantize, precision=precision)
    return Stack(precision, [copy.deepcopy(block) for _ in range(count)], add_norm, swiglu)


def torch_add_norm(x: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, gain.shape, gain, 1e-6), total


def torch_swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def bf16_blocks(weights: list[f4gemm.PackedWeight], count: int) -> list[list[Any]]:
    floats = [w.dequantize(torch.bfloat16) for w in weights]
    return [[partial(F.linear, weight=w.clone()) for w in floats] for _ in range(count)]


def humming_stacks(layers: dict[str, list[list[Any]]], rows: int, *glue: Any) -> Iterator[Stack]:
    """One for each kind of activations and each setting of dependent launch. The fastest counts."""
    for name, copies in layers.items():
        fp8 = name == "humming_a8"
        for gemm, quantizer in (False, False), (True, True), (None, False):
            arguments = [peers.humming_arguments(c[0], rows, gemm, quantizer) for c in copies]
            blocks: list[list[Any]] = [
                [partial(layer, **given) for layer, given in zip(block, arguments, strict=True)]
                for block in zip(*copies, strict=True)
            ]
            yield Stack(name, blocks, glue[0], glue[1], 5e-2 if fp8 else 1e-2)


def worst_error(stack: Stack, weights: list[f4gemm.PackedWeight], x: Tensor, gain: Tensor) -> float:
    """Relative, of each layer against float32 on the same quantized operands."""

    def inputs() -> list[Any]:
        normed, _ = stack.add_norm(x, torch.ones_like(x), gain)
        return [normed, normed, normed, stack.swiglu(x.repeat(1, 7))]

    with f4gemm.use_backend("reference"):
        values = [a.float() if isinstance(a, Tensor) else a.dequantize() for a in inputs()]
    errors = []
    for layer, weight, a, exact_a in zip(stack.blocks[-1], weights, inputs(), values, strict=True):
        seen = exact_a if isinstance(a, Tensor) else a.dequantize()
        if not (seen - exact_a).norm() < 0.02 * exact_a.norm():  # a rare value may round apart
            raise SystemExit(f"{stack.name}: a norm or SwiGLU is wrong at batch {len(x)}")
        exact = seen @ weight.dequantize().T
        errors.append((layer(a) - exact).norm() / exact.norm())
    return float(torch.stack(errors).max())  # unlike max(), this keeps a NaN


def replayable(run: Callable[[], Any], device: str) -> Callable[[], object]:
    """One step as a graph. The CPU has no graphs, and serves only to try this script."""
    run()  # compiles and loads
    if device != "cuda":
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    graph.replay()
    if result is not None and not result.isfinite().all():
        raise SystemExit("a graph's result is not finite")
    return graph.replay


def median_ms(steps: list[Callable[[], object]], repeats: int, device: str) -> list[float]:
    """The steps take turns, so that a drifting clock treats them alike."""
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(repeats):
        for run, taken in zip(steps, times, strict=True):
            finish()
            start = time.perf_counter()
            run()
            finish()
            taken.append((time.perf_counter() - start) * 1000)
    return [statistics.median(taken) for taken in times]


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16, 128])
    precisions = ["w4a4", "w4a8", "w4a16"]
    parser.add_argument("--precision", nargs="+", choices=precisions, default=["w4a4"])
    parser.add_argument("--peer", action="append", choices=["bf16", "humming"], help="repeatable")
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args(arguments)
    options.peer = options.peer or ["bf16"]
    if min(options.layers, options.repeats, options.hidden, *options.batch) < 1:
        parser.error("sizes and counts must be at least 1")
    if options.hidden % 64:
        parser.error("--hidden must be a multiple of 64")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("no GPU; to try it without one: --device cpu --layers 2 --hidden 128")
    if "humming" in options.peer and not importlib.util.find_spec("humming"):
        parser.error("--peer humming needs the package humming-kernels")
    return options


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    device, hidden, count = options.device, options.hidden, options.layers
    torch.manual_seed(0)
    randn = partial(torch.randn, device=device, dtype=torch.bfloat16)
    inner, gain = hidden * 7 // 2, 1 + randn(hidden) / 8
    shapes = (hidden * 3 // 2, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)
    weights = [f4gemm.pack(randn(n, k) / k**0.5) for n, k in shapes]
    nbytes = count * sum(w.nbytes for w in weights)
    card = torch.cuda.get_device_name() if device == "cuda" else "CPU, no graphs"
    print(f"{card}: {count} blocks, {nbytes / 1e9:.2f} GB in MXFP4")

    compiled = partial(torch.compile, dynamic=False, disable=device == "cpu")
    torch._dynamo.config.recompile_limit = 8 * len(options.batch)
    glue: list[Any] = [compiled(torch_add_norm), compiled(torch_swiglu)]
    fixed = [f4gemm_stack(weights, count, precision) for precision in options.precision]
    if "bf16" in options.peer:
        fixed.append(Stack("bf16", bf16_blocks(weights, count), *glue))
    kinds = {"humming_a16": None, "humming_a8": peers.FP8} if "humming" in options.peer else {}
    humming = {
        name: [peers.humming_layers(kind, *w.unpack(), count) for w in weights]
        for name, kind in kinds.items()
    }
    stacks = {rows: [*fixed, *humming_stacks(humming, rows, *glue)] for rows in options.batch}
    with ThreadPoolExecutor() as pool:  # Humming compiles side by side; failures show again below
        for rows, all_of_batch in stacks.items():
            for stack in all_of_batch[len(fixed) :]:
                for layer, (_, k) in zip(stack.blocks[0], shapes, strict=True):
                    pool.submit(layer, randn(rows, k))
    reader = peers.reader_of(nbytes, gain.device)

    print("batch  stack             ms  x read  x fastest peer    error")
    for rows, all_of_batch in stacks.items():
        x = randn(rows, hidden)
        errors = [worst_error(stack, weights, x, gain) for stack in all_of_batch]
        for stack, error in zip(all_of_batch, errors, strict=True):
            if not error < stack.tolerance:
                raise SystemExit(f"{stack.name} is wrong at batch {rows}: error {error:.1e}")
        runs = [reader, *(partial(step, stack, x, gain) for stack in all_of_batch)]
        read, *times = median_ms([replayable(r, device) for r in runs], options.repeats, device)
        best: dict[str, tuple[float, float]] = {}
        for stack, *result in zip(all_of_batch, times, errors, strict=True):
            best[stack.name] = min(best.get(stack.name, (torch.inf, 0)), (result[0], result[1]))
        print(f"{rows:5}  {'read':11}  {read:7.3f}")
        for name, (ms, error) in best.items():
            less_exact = {"humming_a8"} if name == "w4a16" else set()
            rival = min(best[p][0] for p in best.keys() - {*options.precision, *less_exact})
            lead = f"{rival / ms:.2f}" if name in options.precision else ""
            print(f"{rows:5}  {name:11}  {ms:7.3f}  {ms / read:6.2f}  {lead:>14}  {error:7.1e}")


if __name__ == "__main__":
    main()
