"""Which of a checkpoint's tensors make up each packed layer.

- a Linear: `NAME.weight`, `.weight_scale` and `.bias`
- experts one by one: `NAME.3.gate_proj.weight` and so on, each projection as if it were a Linear
- experts in stacks, as gpt-oss has them: `NAME.{gate_up,down}_proj_{blocks,scales,bias}`
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from f4gemm._errors import ArgumentError
from f4gemm.quant.constants import BLOCK, BLOCK_BYTES, ceil_div
from f4gemm.serving import float_experts, folder, hugging_face, patterns
from f4gemm.serving.convert import empty_replacement
from f4gemm.serving.expert_stacks import PROJECTIONS
from f4gemm.serving.experts import Experts
from f4gemm.serving.folder import Stored
from f4gemm.serving.layer import PackedLayer
from f4gemm.serving.linear import Linear
from f4gemm.serving.schemes import Activations, Scheme

# What one expert's gate_up and down may be called.
_FUSED = ("gate_up_proj",), ("down_proj",)
_SPLIT = ("gate_proj", "up_proj"), ("down_proj",)
_NUMBERED = ("w1", "w3"), ("w2",)
_ENDINGS = "", "_scale", "_bias"  # of the keys in the state dict of Experts
FLOAT_NAMES = "BF16", "F16", "F32"  # in safetensors

Naming = tuple[tuple[str, ...], tuple[str, ...]]
Sources = dict[str, list[Stored]]  # for each key of a state dict, the tensors that join to form it


class StoredLayer(NamedTuple):
    layer: Linear | Experts  # on the meta device until it is filled
    sources: list[Sources]  # one for the whole layer, or one for each expert
    declared: Activations

    def names(self) -> Iterator[str]:
        """The checkpoint's tensors that this layer accounts for."""
        for parts in (parts for each in self.sources for parts in each.values()):
            yield from (part.name for part in parts)
            # Scales computed on each call replace the ones calibrated for fp8 activations.
            if self.declared.precision == "w4a8":
                yield from (f"{part.owner}.input_scale" for part in parts)

    def filled(self, device: torch.device) -> PackedLayer:
        if isinstance(self.layer, Linear):
            self.layer.load_state_dict(self._state(device), assign=True)
        else:
            self._copy_to(self.layer.to_empty(device=device))
        return self.layer

    def refill(self, old: PackedLayer) -> None:
        """At the same addresses, which captured graphs and compiled code go on reading."""
        old._configure(**self.layer._settings())
        with torch.inference_mode():  # in which the layer may have been made
            self._copy_to(old)

    def _state(self, device: torch.device) -> dict[str, Tensor]:
        (sources,) = self.sources
        return {key: part.read().to(device, copy=key == "bias") for key, (part,) in sources.items()}

    def _copy_to(self, layer: PackedLayer) -> None:
        if isinstance(layer, Experts):
            for expert, sources in enumerate(self.sources):
                layer._store(expert, {k: _joined(v, layer.interleaved) for k, v in sources.items()})
        else:
            layer.load_state_dict(self._state(layer._device))


def packed_names(model: nn.Module, stored: Mapping[str, Stored]) -> list[str]:
    """The names that the model should have for the layers that the checkpoint packs."""
    modules = dict(model.named_modules(remove_duplicate=False))
    stacks = {name for name, module in modules.items() if float_experts.is_experts(module)}
    names: dict[str, None] = {}
    for key in stored:
        if key.endswith((".weight_scale", ".down_proj_scales")):
            name = key.rpartition(".")[0]
            stack = name.removesuffix(_expert_part(name))
            name = stack if stack in stacks else name
            if name in modules or not hugging_face.is_unused(model, key):
                names[name] = None
    return list(names)


def find(model: nn.Module, name: str, stored: Mapping[str, Stored], scheme: Scheme) -> StoredLayer:
    """The layer that will replace `name`, once its tensors are seen to fit."""
    try:
        old = model.get_submodule(name)
    except AttributeError:
        raise ArgumentError(
            f"the checkpoint packs {name!r}, but the model has no layer of that name; "
            "pass the model that it was made from"
        ) from None
    layer = empty_replacement(name, old)
    if isinstance(layer, Experts):
        read = _stacked if f"{name}.down_proj_scales" in stored else _one_by_one
        sources = read(layer, name, stored, scheme)
    else:
        n, k = layer.out_features, layer.in_features
        parts = _matrix(stored, name, scheme, n, k, layer.bias is not None)
        sources = [{key: [part] for key, part in zip(layer.state_dict(), parts, strict=True)}]
    # The configuration uses the checkpoint's names, which may not be the model's.
    owners = {part.owner: None for each in sources for parts in each.values() for part in parts}
    if any(patterns.matches(next(iter(owners)), pattern) for pattern in scheme.exclude):
        raise ArgumentError(
            f"{name} is packed, yet quantization_config excludes it; correct that list"
        )
    declared, *others = {
        scheme.activations(name + (_expert_part(owner) if len(owners) > 1 else ""), owner)
        for owner in owners
    }
    if others:
        raise ArgumentError(
            f"the projections of {name} declare different activations; experts take one kind"
        )
    layer.precision, layer.rounding = declared
    return StoredLayer(layer.train(old.training), sources, declared)


def quark_tensors(name: str, layer: PackedLayer) -> Iterator[tuple[str, Tensor]]:
    """Each on the CPU, and with memory of its own, as safetensors requires."""
    state = layer.state_dict()
    if not isinstance(layer, Experts):
        yield from ((f"{name}.{key}", t.to("cpu", copy=True)) for key, t in state.items())
        return
    for projection, parts in zip(PROJECTIONS, stacked_naming(layer), strict=True):
        for ending, key in zip(_ENDINGS, ("weight", "weight_scale", "bias"), strict=True):
            for expert, whole in enumerate(state.get(projection + ending, ())):
                for part, rows in zip(parts, whole.chunk(len(parts)), strict=True):
                    yield f"{name}.{expert}.{part}.{key}", rows.to("cpu", copy=True)


def expert_naming(name: str, stored: Mapping[str, Stored], key: str = "weight") -> Naming:
    """That of a checkpoint which stores these experts one by one."""
    named = (each for each in (_FUSED, _NUMBERED) if f"{name}.0.{each[0][0]}.{key}" in stored)
    return next(named, _SPLIT)


def stacked_naming(layer: Experts) -> Naming:
    """The one that Quark gives the experts of a stack."""
    return _FUSED if layer.interleaved else _SPLIT


def _expert_part(name: str) -> str:
    """An expert's number and projection, such as `.3.up_proj`, if `name` ends in them."""
    found = re.search(r"\.\d+\.\w+$", name)
    return found[0] if found else ""


def _joined(parts: list[Stored], interleaved: bool) -> Tensor:
    """One expert's rows, from its gate's and its up projection's if they are stored apart."""
    tensors = [part.read() for part in parts]
    if tensors[0].itemsize == 1:
        tensors = [tensor.view(torch.uint8).flatten(1) for tensor in tensors]
    return torch.stack(tensors, int(interleaved)).flatten(0, 1)


def _matrix(
    stored: Mapping[str, Stored], name: str, scheme: Scheme, n: int, k: int, bias: bool
) -> list[Stored]:
    """The values, the scales and any bias."""
    blocks = ceil_div(k, BLOCK)
    forms: dict[str, Mapping[str, tuple[int, ...]]] = {
        scheme.weight_name: {"U8": (n, blocks * BLOCK_BYTES), "F4": (n, blocks * BLOCK)},
        "weight_scale": {"U8": (n, blocks), "F8_E8M0": (n, blocks)},
    }
    if bias:
        forms["bias"] = dict.fromkeys(FLOAT_NAMES, (n,))
    return [folder.checked(stored, f"{name}.{key}", shapes) for key, shapes in forms.items()]


def _one_by_one(
    layer: Experts, name: str, stored: Mapping[str, Stored], scheme: Scheme
) -> list[Sources]:
    naming = expert_naming(name, stored, "weight_scale")
    sources: list[Sources] = [{} for _ in range(layer.num_experts)]
    for projection, parts in zip(PROJECTIONS, naming, strict=True):
        _, n, k = layer._shape(projection)
        sizes = n // len(parts), k, layer._bias(projection) is not None
        for expert, own in enumerate(sources):
            found = [_matrix(stored, f"{name}.{expert}.{part}", scheme, *sizes) for part in parts]
            for ending, *tensors in zip(_ENDINGS, *found, strict=False):
                own[projection + ending] = tensors
    return sources


def _stacked(layer: Experts, name: str, stored: Mapping[str, Stored], _: Scheme) -> list[Sources]:
    stacks = {}
    for projection in PROJECTIONS:
        experts, n, k = layer._shape(projection)
        scales = experts, n, ceil_div(k, BLOCK)
        forms: dict[str, Mapping[str, tuple[int, ...]]] = {
            "blocks": {"U8": (*scales, BLOCK_BYTES)},
            "scales": {"U8": scales},
        }
        if layer._bias(projection) is not None:
            forms["bias"] = dict.fromkeys(FLOAT_NAMES, (experts, n))
        for ending, (key, shapes) in zip(_ENDINGS, forms.items(), strict=False):
            stack = folder.checked(stored, f"{name}.{projection}_proj_{key}", shapes)
            stacks[projection + ending] = stack
    return [
        {key: [stack._replace(part=expert)] for key, stack in stacks.items()}
        for expert in range(layer.num_experts)
    ]
