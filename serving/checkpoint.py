"""`load_checkpoint` and `save_checkpoint`: whole models in the formats that servers read."""

import re
from collections.abc import Collection, Container, Iterator, Mapping
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from f4gemm._errors import ArgumentError, warn
from f4gemm.serving import folder, hugging_face, patterns, schemes, stored_layers
from f4gemm.serving.convert import checked_model, install
from f4gemm.serving.experts import Experts
from f4gemm.serving.folder import Stored
from f4gemm.serving.layer import PackedLayer
from f4gemm.serving.stored_layers import StoredLayer
from f4gemm.serving.weights import usable_device

_FLOATS = ("BF16", "F16", "F32", "F64")
_CACHE_SCALE = re.compile(r"\.([qkv]_scale|prob_output_scale|[qkv]_proj\.output_scale)$")
_REDUNDANT = re.compile(r"(^|\.)(weight_shape|rotary_emb\.inv_freq|embeddings\.position_ids)$")


def load_checkpoint(
    path: str | PathLike[str],
    model: nn.Module | None = None,
    *,
    device: torch.device | str | None = None,
    precision: patterns.Precisions | None = None,
    allow_weight_only: bool = False,
    batch_invariant: bool = False,
) -> nn.Module:
    """Load an MXFP4 folder of AMD Quark, compressed-tensors or gpt-oss into `model`, and return it.

    Packed layers become `Linear` and `Experts`. `model` may have its parameters on the meta device;
    without one, transformers builds it from config.json. The whole checkpoint is checked against
    the model before anything changes. A layer that is already packed is filled in place.

    Each layer runs at the precision that the checkpoint declares, unless `precision` names another,
    as in `quantize_model`. `allow_weight_only` runs weight-only layers at `"w4a4"`.
    """
    if allow_weight_only and precision is not None:
        raise ArgumentError("allow_weight_only and precision both choose a precision; pass one")
    source = _folder(path)
    if not source.is_dir():
        raise ArgumentError(
            f"path is {str(path)!r}, which is not a folder; pass the one that holds config.json "
            "(huggingface_hub.snapshot_download gives it for a model on the Hub)"
        )
    scheme = schemes.read(folder.read_json(source / folder.CONFIG))
    target = None if device is None else usable_device(device)
    with folder.opened(folder.weight_files(source)) as files:
        given = hugging_face.empty_model(source) if model is None else model
        model = checked_model(given)
        stored = hugging_face.renamed(model, files)
        layers = packed_layers(model, stored, scheme, precision)
        for layer, _, _ in layers.values():
            if allow_weight_only and layer.precision == "w4a16":
                layer.precision = "w4a4"
            layer.batch_invariant = batch_invariant
        dense = _dense_tensors(model, layers, stored)

        refilled = set()  # a layer with two names is refilled once, as they may now differ
        for name, found in layers.items():
            old = model.get_submodule(name)
            held = next(chain(old.parameters(), old.buffers())).device
            place = target or (torch.device("cpu") if held.type == "meta" else held)
            if isinstance(old, PackedLayer) and place == held and old not in refilled:
                found.refill(old)
                refilled.add(old)
            else:
                install(model, name, found.filled(place))
        for tensor, names in dense:
            _fill(model, tensor, names, stored, target)
    return given if target is None else given.to(target)


def save_checkpoint(model: nn.Module, path: str | PathLike[str]) -> None:
    """Write a converted model to a new folder, in AMD Quark's format."""
    model = checked_model(model)
    layers, tensors = _converted_layers(model), quark_tensors(model)
    state = _state_outside(model, layers)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta and (name in state or name.rpartition(".")[0] in layers):
            raise ArgumentError(f"{name} is on the meta device; load its weights first")
    documents = hugging_face.documents(model)
    documents.setdefault(folder.CONFIG, {})["quantization_config"] = quark_config(model)
    folder.write(_folder(path).resolve(), tensors, documents)


def packed_layers(
    model: nn.Module,
    stored: Mapping[str, Stored],
    scheme: schemes.Scheme,
    precision: patterns.Precisions | None,
) -> dict[str, StoredLayer]:
    """The layers that the checkpoint packs, checked against the model and not yet read."""
    packed = stored_layers.packed_names(model, stored)
    if not packed:
        raise ArgumentError("the checkpoint holds no weight_scale tensor, so no MXFP4 layer")
    layers = {name: stored_layers.find(model, name, stored, scheme) for name in packed}
    chosen = patterns.precisions({} if precision is None else precision, [[n] for n in packed])
    for name, (layer, _, _) in layers.items():
        if chosen.get(name, layer.precision) != layer.precision:
            layer.rounding, layer.precision = "even", chosen[name]
    return layers


def claimed_tensors(
    model: nn.Module, layers: Mapping[str, StoredLayer], stored: Mapping[str, Stored]
) -> set[str]:
    """The tensors that are not for a loader of floats, by the names in their files."""
    claimed = {name for layer in layers.values() for name in layer.names()}
    inside, floats = tuple(f"{name}." for name in layers), _state_outside(model, layers)
    others = (key for key in stored.keys() - floats.keys() if stored[key].name not in claimed)
    surplus = [key for key in others if key.startswith(inside) or _CACHE_SCALE.search(key)]
    check_surplus(model, surplus)
    return claimed | {stored[key].name for key in surplus}


def quark_config(model: nn.Module) -> dict[str, Any]:
    """The `quantization_config` of a converted model."""
    layers, activations = _converted_layers(model), {}
    for name, layer in layers.items():
        if getattr(layer, "expert_map", None) is not None:
            raise ArgumentError(f"{name} has an expert_map; save the model before it is sharded")
        # Quark names each expert's projections, and vLLM the whole layer.
        pattern = f"{name}*" if isinstance(layer, Experts) else name
        activations[pattern] = schemes.Activations(layer.precision, layer.rounding)
    if any(layer.rounding == "up" for layer in layers.values()):
        warn(
            "rounding 'up' has no name in Quark's format, so only f4gemm can load this checkpoint;"
            " for other readers, convert the model with 'even' or 'floor'"
        )
    return schemes.quark_config(activations, float_modules(model))


def float_modules(model: nn.Module) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if name and _holds_float_matrix(module)]


def quark_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A float tensor is stored once however many names it has; a packed layer is stored whole."""
    layers = _converted_layers(model)
    floats = _tied(_state_outside(model, layers))
    return chain(
        ((names[0], tensor.detach()) for tensor, names in floats),
        *(stored_layers.quark_tensors(name, layer) for name, layer in layers.items()),
    )


def _converted_layers(model: nn.Module) -> dict[str, PackedLayer]:
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: each for name, each in modules if name and isinstance(each, PackedLayer)}
    if not layers:
        raise ArgumentError("model has no f4gemm layer inside it; call quantize_model first")
    return layers


def _holds_float_matrix(module: nn.Module) -> bool:
    """A reader expects such a module packed unless it is excluded: routers and experts too."""
    if isinstance(module, nn.Embedding):
        return False
    own = module.parameters(recurse=False)
    return isinstance(module, nn.Linear) or any(p.is_floating_point() and p.dim() > 1 for p in own)


def _dense_tensors(
    model: nn.Module, layers: Mapping[str, StoredLayer], stored: Mapping[str, Stored]
) -> list[tuple[Tensor, list[str]]]:
    """The model's other tensors with their names, once each is seen to be in the checkpoint."""
    for name, module in model.named_modules():
        if isinstance(module, PackedLayer) and name not in layers:
            raise ArgumentError(
                f"{name} is MXFP4 in the model but not in the checkpoint; pass the float model"
            )
    wanted = _state_outside(model, layers)
    dense = _tied(wanted)
    for tensor, names in dense:
        for name in [name for name in names if name in stored] or names[:1]:
            floats = tensor.is_floating_point() or name not in stored
            dtypes = _FLOATS if floats else [stored[name].dtype]
            folder.checked(stored, name, dict.fromkeys(dtypes, tuple(tensor.shape)))
    for name, buffer in model.named_buffers():
        if buffer.is_meta and name not in wanted and name.rpartition(".")[0] not in layers:
            raise ArgumentError(
                f"{name} is on the meta device, and checkpoints do not store it; "
                "build the model with real buffers, or pass no model"
            )
    packed = {name for layer in layers.values() for name in layer.names()}
    check_surplus(model, [k for k in stored.keys() - wanted.keys() if stored[k].name not in packed])
    return dense


def _state_outside(model: nn.Module, layers: Container[str]) -> dict[str, Any]:
    """The state dict without these layers, whose entries would be copies of their weights."""
    state: dict[str, Any] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if name not in layers:
            module._save_to_state_dict(state, name and f"{name}.", keep_vars=True)
    return state


def check_surplus(model: nn.Module, names: Collection[str]) -> None:
    """A tensor left over may be a rotation, without which every result would be wrong."""
    left = sorted(
        n for n in names if not (_REDUNDANT.search(n) or hugging_face.is_unused(model, n))
    )
    if unknown := [name for name in left if not _CACHE_SCALE.search(name)]:
        raise ArgumentError(
            f"the model has no use for {len(unknown)} of the checkpoint's tensors, such as "
            f"{unknown[0]!r}; it is another model's, or needs more than MXFP4 layers"
        )
    if left:
        warn(
            "the checkpoint's scales for an fp8 attention cache are not used: attention stays in "
            "the model's own precision"
        )


def _fill(
    model: nn.Module,
    tensor: Tensor,
    names: list[str],
    stored: Mapping[str, Stored],
    device: torch.device | None,
) -> None:
    """Fill a tensor that has all these names. One that is stored with other values gets its own."""
    first, *others = (name for name in names if name in stored)
    value = stored[first].read()
    if tensor.is_meta:
        _assign(model, names, tensor, value, device or "cpu")
    else:
        tensor.detach().copy_(value)
    for name in others:
        own = stored[name].read()
        if not torch.equal(own.to(tensor.dtype), value.to(tensor.dtype)):
            warn(f"the checkpoint's {name} differs from its {first}, so they are no longer tied")
            _assign(
                model, [name], tensor, own, device or ("cpu" if tensor.is_meta else tensor.device)
            )
            hugging_face.note_untied(model, name)


def _assign(
    model: nn.Module, names: list[str], like: Tensor, value: Tensor, device: torch.device | str
) -> None:
    value = value.to(device, like.dtype, copy=True)
    if isinstance(like, nn.Parameter):
        value = nn.Parameter(value, like.requires_grad)
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, value)


def _tied(state: Mapping[str, object]) -> list[tuple[Tensor, list[str]]]:
    """Each distinct tensor with all of its names."""
    groups: dict[int, tuple[Tensor, list[str]]] = {}
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            kind = type(tensor).__name__
            raise ArgumentError(f"the model's {name} is a {kind}; safetensors holds only tensors")
        groups.setdefault(id(tensor), (tensor, []))[1].append(name)
    return list(groups.values())


def _folder(path: str | PathLike[str]) -> Path:
    if not isinstance(path, str | PathLike):
        raise ArgumentError(f"path is a {type(path).__name__}; pass a folder's path")
    return Path(path).expanduser()
