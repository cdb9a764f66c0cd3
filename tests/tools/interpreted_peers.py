"""The peers' expert layers in Triton's interpreter, which must be chosen before Triton is imported.

Run by test_bench.py. Humming is a stand-in that follows its routing arguments.
"""

import importlib.machinery
import json
import sys
import types

import torch
from triton.runtime import interpreter

from f4gemm.quant import reference
from f4gemm.tools.bench import expert_kernels, expert_peers
from f4gemm.tools.bench.workloads import Experts
from f4gemm.tools.expert_operands import random_layer


class HummingLayer(torch.nn.Module):
    def __init__(self, shape_n, **_):
        super().__init__()
        self.humming_config = shape_n

    def load_from_tensors(self, tensors):
        for name, tensor in tensors.items():
            setattr(self, name, torch.nn.Parameter(tensor, requires_grad=False))

    def transform(self):
        pass

    def forward(self, rows, input_scale, top_k, compute_config, tuning_config, **routing):
        rows = rows.float() * (1 if input_scale is None else input_scale)
        out = torch.full((len(rows) * top_k, self.humming_config), torch.nan).bfloat16()
        if json.loads(compute_config)["gemm_type"] == "indexed":
            height = json.loads(tuning_config)[0][2]["block_shape"][0]
            tiles = routing["sorted_ids"][: routing["num_tokens_padded"]].view(-1, height)
            parts = zip(routing["expert_ids"], (t[t < len(out)] for t in tiles), strict=False)
        else:
            ends = routing["expert_layout"]
            parts = enumerate(map(torch.arange, ends[:-1], ends[1:]))
        for expert, slots in parts:
            weight = self.weight[expert], self.weight_scale[expert]
            out[slots] = reference.matmul(rows[slots // top_k], *weight)
        return out


def may_process_input(config, rows, use_pdl, scatter_idx=None, activation_type=None, **_):
    if activation_type:
        gate, up = rows.chunk(2, 1)
        rows = torch.nn.functional.silu(gate) * up
    if scatter_idx is not None:
        rows = rows[scatter_idx.flatten().argsort() // scatter_idx.shape[1]]
    return rows / 2, None, torch.full((len(rows), 1), 2.0)


def check_grouping(slots, experts, heights, chosen):
    ids = torch.randint(chosen, (slots, 1), dtype=torch.int32) + experts - chosen
    groups = expert_kernels.group(ids, experts, heights)
    counts, order = ids.flatten().bincount(minlength=experts), ids.flatten().argsort(stable=True)
    assert groups.counts.tolist() == counts.tolist()
    assert groups.offsets.tolist() == [0, *counts.cumsum(0).tolist()]
    assert groups.slots.tolist() == order.tolist()
    assert groups.rows.tolist() == order.argsort().tolist()
    for tiles, height in zip(groups.tiles, heights, strict=True):
        places = [(e, i) for e in range(experts) for i in range(-(-counts[e] // height))]
        padded = [[*own, *[slots] * (-len(own) % height)] for own in order.split(counts.tolist())]
        assert tiles.padded.item() == len(places) * height
        assert tiles.slots[: tiles.padded].tolist() == [slot for own in padded for slot in own]
        assert tiles.experts[: len(places)].tolist() == [e for e, _ in places]
        codes = [i << 16 | e for e, i in places] + [-1] * experts
        assert tiles.codes[: len(codes)].tolist() == codes


def main():
    # Triton 3.6's interpreter calls int() on one-element arrays, which numpy 2.4 refuses.
    patch = interpreter._patch_lang_tensor

    def patch_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_index
    torch.manual_seed(0)
    check_grouping(1, 3, (8, 8), 1)
    check_grouping(50, 35, (8, 24), 35)
    expert_kernels._COUNTED, expert_kernels._SCANNED = 64, 256
    check_grouping(1200, 5, (8, 176), 1)
    check_grouping(300, 5, (16, 16), 5)

    humming = types.SimpleNamespace(
        __spec__=importlib.machinery.ModuleSpec("humming", None),
        HummingLayer=HummingLayer,
        may_process_input=may_process_input,
        get_heuristics_config=lambda n, **_: {"block_shape": (n // 64, 128, 64)},
    )
    for name in ("humming", "humming.layer", "humming.tune", "humming.forward"):
        sys.modules[name] = humming
    layer = random_layer(5, 96, 128, torch.device("cpu"))
    work = Experts((3, 96, 128, 5, 2), True, layer, [layer.shuffled()] * 2)
    errors = {
        f"{name} {contender.setting}": work.error(contender.call(1), "w4a16", 1)
        for name, peer in expert_peers.installed_peers().items()
        for contender in peer.prepare(layer, 2)(work)
    }
    print(json.dumps(errors))


if __name__ == "__main__":
    main()
