"""The peers' expert layers: their own GEMMs, joined by the kernels of `expert_kernels.py`."""

import dataclasses
import importlib.util
import itertools
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from f4gemm.quant.format import dequantize
from f4gemm.tools.bench.expert_kernels import combine, gather, group, silu_mul, silu_mul_pairs
from f4gemm.tools.bench.peers import FP8, Contender, Peer, humming_layers
from f4gemm.tools.bench.workloads import Experts
from f4gemm.tools.expert_operands import Layer, Stack
from f4gemm.tools.timing import copies_of

Prepared = Callable[[Experts], Iterator[Contender]]

_SILU_MUL = {"activation_type": "binary_split", "activation_impl": "a / (1.0f + __expf(-a)) * b"}


def installed_peers() -> dict[str, Peer]:
    """Each takes a layer and a number of copies to make, and then serves any workload on them."""
    peers = {"bf16": Peer(_bf16, 1e-2, compiles=True)}
    if importlib.util.find_spec("humming") and not torch.version.hip:
        peers["humming_a16"] = Peer(partial(_humming, False), 1e-2, compiles=True)
        peers["humming_a8"] = Peer(partial(_humming, True), 8e-2, ("w4a4", "w4a8"), compiles=True)
    if importlib.util.find_spec("triton_kernels") and not torch.version.hip:
        peers["triton_kernels"] = Peer(_triton_kernels, 1e-2, compiles=True)
    return peers


def _bf16(layer: Layer, count: int) -> Prepared:
    def copies(stack: Stack) -> tuple[Tensor, ...]:
        matrices = [dequantize(*expert, torch.bfloat16) for expert in zip(*stack, strict=True)]
        return copies_of(torch.stack(matrices), count)

    gate_up, down = map(copies, layer)

    def call(work: Experts, turn: int) -> Tensor:
        copy, (ids, weights) = work.turn(turn)
        groups = group(ids, layer.experts)
        ends = groups.offsets[1:]
        both = torch._grouped_mm(gather(work.a, groups), gate_up[copy].mT, ends)
        return combine(torch._grouped_mm(silu_mul(both), down[copy].mT, ends), weights, groups.rows)

    return lambda work: iter([Contender(partial(call, work), work.turns)])


def _humming(fp8: bool, layer: Layer, count: int) -> Prepared:
    inputs: dict[str, Any] = {"": FP8 if fp8 else None}
    if fp8:
        inputs[", groups of 128"] = FP8 | {"group_size": 128}
    layers = {
        name: [humming_layers(config, *stack, count) for stack in layer]
        for name, config in inputs.items()
    }

    def contenders(work: Experts) -> Iterator[Contender]:
        kinds = "indexed", "grouped_contiguous"
        for name, kind, early in itertools.product(layers, kinds, (False, True)):
            call = _humming_call(work, layers[name], fp8, kind, early)
            yield Contender(call, work.turns, kind + ", PDL" * early + name)

    return contenders


def _humming_call(
    work: Experts, layers: list[list[Any]], fp8: bool, kind: str, early: bool
) -> Callable[[int], Tensor]:
    from humming.forward import may_process_input
    from humming.tune import get_heuristics_config

    m, _, _, experts, top_k = work.shape
    indexed = kind == "indexed"
    # Its own choice for this M. Left to itself, it would compile its choice for every M.
    first, second = configs = [
        get_heuristics_config(copies[0].humming_config, shape_m=m * top_k, gemm_type=kind)
        for copies in layers
    ]
    heights = first["block_shape"][0], (second if indexed else first)["block_shape"][0]
    compute = json.dumps({"gemm_type": kind})
    tuning = [json.dumps([[0, 1 << 30, config | {"use_pdl": early}]]) for config in configs]

    def call(turn: int) -> Tensor:
        copy, (ids, weights) = work.turn(turn)
        groups = group(ids, experts, heights)

        def quantized(step: int, rows: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
            config = layers[step][copy].humming_config
            values, of_groups, of_rows = may_process_input(config, rows, use_pdl=True, **options)
            return values, of_rows if of_groups is None else of_groups

        def gemm(step: int, rows: Tensor, scales: Tensor | None = None) -> Tensor:
            tiles = groups.tiles[step]
            routing = {"expert_layout": groups.offsets}
            if indexed:
                routing = {"sorted_ids": tiles.slots, "expert_ids": tiles.experts}
                routing["num_tokens_padded"] = tiles.padded
            out: Tensor = layers[step][copy](
                rows,
                input_scale=scales,
                top_k=top_k if indexed and step == 0 else 1,
                compute_config=compute,
                tuning_config=tuning[step],
                **routing,
            )
            return out

        if fp8:
            scatter = {"layout": "scatter", "scatter_idx": groups.rows.view(m, top_k)}
            both = gemm(0, *quantized(0, work.a, **({} if indexed else scatter)))
            shares = gemm(1, *quantized(1, both, **_SILU_MUL))
        else:
            shares = gemm(1, silu_mul(gemm(0, work.a if indexed else gather(work.a, groups))))
        return combine(shares, weights, None if indexed else groups.rows)

    return call


def _triton_kernels(layer: Layer, count: int) -> Prepared:
    """The release that vLLM 0.35 carries."""
    from triton_kernels import matmul_ogs as ogs
    from triton_kernels.routing import ExptData, GatherIndx, RoutingData

    if any(stack.values.shape[2] % 32 for stack in layer):
        raise ValueError("its Hopper layout needs sizes that are multiples of 64")
    stacks = layer.gate_up.alternating(1), layer.down
    values = [_swizzled_values(stack.values, count) for stack in stacks]
    scales = {w: [_swizzled_scales(stack.scales, w, count) for stack in stacks] for w in (4, 8)}
    silu = ogs.FusedActivation(ogs.FnSpecs("silu_mul_pairs", silu_mul_pairs, ()), (), 2)

    def call(work: Experts, warps: int, split_k: int | None, turn: int) -> Tensor:
        copy, (ids, weights) = work.turn(turn)
        # The height that it would choose.
        height = min(128, 1 << (max(16, ids.numel() // layer.experts) - 1).bit_length())
        ogs.update_opt_flags_constraints({"split_k": split_k})
        groups = group(ids, layer.experts, (height, height))
        tiles = groups.tiles[0]
        # Only AMD's tile order reads the second of these three, and as a number of tiles.
        places = groups.offsets, {height: tiles.padded}, {height: tiles.codes}
        data = ExptData(groups.counts, *places)
        routing = RoutingData(None, groups.counts, layer.experts, ids.shape[1], data)

        def gemm(step: int, rows: Tensor, **options: Any) -> Tensor:
            config = ogs.PrecisionConfig(weight_scale=scales[warps][step][copy])
            out: Tensor = ogs.matmul_ogs(
                rows, values[step][copy], None, routing, precision_config=config, **options
            )
            return out

        order = GatherIndx(groups.slots, groups.rows)
        hidden = gemm(0, work.a, gather_indx=order, fused_activation=silu)
        return combine(gemm(1, hidden), weights, groups.rows)

    def contenders(work: Experts) -> Iterator[Contender]:
        for warps in scales:
            yield Contender(partial(call, work, warps, 1), work.turns, f"{warps} warps")
        if work.shape[0] * work.shape[4] <= layer.experts:
            yield Contender(partial(call, work, 4, None), work.turns, "4 warps, its own split-K")

    return contenders


def _swizzled_values(values: Tensor, count: int) -> list[Any]:
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details.layout import HopperMXValueLayout

    plain = wrap_torch_tensor(values.mT, FP4)
    return _wrapped_copies(convert_layout(plain, HopperMXValueLayout, mx_axis=1), count)


def _swizzled_scales(scales: Tensor, warps: int, count: int) -> list[Any]:
    from triton_kernels.tensor import convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout

    # Its kernel reads four at a time, with no mask.
    plain = wrap_torch_tensor(torch.nn.functional.pad(scales, (0, -scales.shape[2] % 4)).mT)
    swizzled = convert_layout(plain, HopperMXScaleLayout, mx_axis=1, num_warps=warps)
    return _wrapped_copies(swizzled, count)


def _wrapped_copies(wrapped: Any, count: int) -> list[Any]:
    return [
        dataclasses.replace(wrapped, storage=dataclasses.replace(wrapped.storage, data=copy.mT))
        for copy in copies_of(wrapped.storage.data.mT, count)
    ]
