"""`load_checkpoint` and `save_checkpoint`: whole models in the formats that servers read."""

import re
import warnings
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn

from f4gemm._errors import ArgumentError, F4gemmWarning
from f4gemm.quant.constants import BLOCK, BLOCK_BYTES, ceil_div
from f4gemm.serving import folder, hugging_face, patterns, schemes
from f4gemm.serving.convert import checked_model, install
from f4gemm.serving.folder import Stored
from f4gemm.serving.linear import Linear, float_weight
from f4gemm.serving.weights import PackedWeight, usable_device

_FLOATS = ("BF16", "F16", "F32", "F64")
_CACHE_SCALE = re.compile(r"\.([qkv]_scale|prob_output_scale|[qkv]_proj\.output_scale)$")
_REDUNDANT = (r"\.weight_shape$", r"\.rotary_emb\.inv_freq$")


def load_checkpoint(
    path: str | PathLike[str],
    model: nn.Module | None = None,
    *,
    device: torch.device | str | None = None,
    precision: patterns.Precisions | None = None,
    allow_weight_only: bool = False,
    batch_invariant: bool = False,
) -> nn.Module:
    """Load an AMD Quark or compressed-tensors MXFP4 folder into `model`, and return that.

    Packed layers become `Linear`. `model` may have its parameters on the meta device; without one,
    transformers builds it from config.json. The whole checkpoint is checked against the model
    before anything changes. A layer that is already a `Linear` is filled in place.

    Each layer runs at the precision that the checkpoint declares, unless `precision` names another,
    as in `quantize_model`. `allow_weight_only` runs weight-only layers at `"w4a4"`.
    """
    if allow_weight_only and precision is not None:
        raise ArgumentError("allow_weight_only and precision both choose a precision; pass one")
    source = _folder(path)
    if not source.is_dir():
        raise ArgumentError(
            f"path is {str(path)!r}, which is no folder; pass the one that holds config.json "
            "(huggingface_hub.snapshot_download gives it for a model on the Hub)"
        )
    scheme = schemes.read(folder.read_json(source / folder.CONFIG))
    target = None if device is None else usable_device(device)
    with folder.opened(source) as in_files:
        given = hugging_face.empty_model(source) if model is None else model
        model = checked_model(given)
        stored = hugging_face.renamed(model, in_files)
        packed = [key.rpartition(".")[0] for key in stored if key.endswith(".weight_scale")]
        if not packed:
            raise ArgumentError(f"{source} holds no weight_scale tensor, so no MXFP4 layer")
        layers = {name: _empty_layer(model, name, stored, scheme) for name in packed}
        chosen = patterns.precisions({} if precision is None else precision, [[n] for n in packed])
        for name, layer in layers.items():
            if allow_weight_only and layer.precision == "w4a16":
                layer.precision = "w4a4"
            elif chosen.get(name, layer.precision) != layer.precision:
                layer.rounding, layer.precision = "even", chosen[name]
            layer.batch_invariant = batch_invariant
        dense = _dense_tensors(model, layers, stored, scheme)

        refilled = set()  # a layer with two names is refilled once, as they may now differ
        for name, layer in layers.items():
            old, held = model.get_submodule(name), _weight_of(model, name).device
            place = target or (torch.device("cpu") if held.type == "meta" else held)
            state = {
                key: stored[f"{name}.{key}"].read().to(place, copy=key == "bias")
                for key in _keys(layer, scheme)
            }
            if isinstance(old, Linear) and place == held and old not in refilled:
                _refill(old, layer, state)
                refilled.add(old)
            else:
                layer.load_state_dict(state, assign=True)
                install(model, name, layer)
        for tensor, names in dense:
            _fill(model, tensor, names, stored, target)
    return given if target is None else given.to(target)


def save_checkpoint(model: nn.Module, path: str | PathLike[str]) -> None:
    """Write a converted model to a new folder, in AMD Quark's format."""
    model = checked_model(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {
        name: schemes.Activations(module.precision, module.rounding)
        for name, module in modules.items()
        if name and isinstance(module, Linear)
    }
    if not layers:
        raise ArgumentError("model has no f4gemm.Linear inside it; call quantize_model first")
    tensors = {}
    for tensor, names in _tied(model.state_dict(keep_vars=True)):
        if tensor.is_meta:
            raise ArgumentError(f"{names[0]} is on the meta device; load its weights first")
        # A float tensor is stored once however many names it has; a packed layer is stored whole.
        for name in names if names[0].rpartition(".")[0] in layers else names[:1]:
            tensors[name] = tensor.detach() if name == names[0] else tensor.clone()
    exclude = [name for name, module in modules.items() if name and _holds_float_matrix(module)]
    if any(layer.rounding == "up" for layer in layers.values()):
        _warn(
            "rounding 'up' has no name in Quark's format, so only f4gemm can load this checkpoint;"
            " for other readers, convert the model with 'even' or 'floor'"
        )
    documents = hugging_face.documents(model)
    config = documents.setdefault(folder.CONFIG, {})
    config["quantization_config"] = schemes.quark_config(layers, exclude)
    folder.write(_folder(path).resolve(), tensors, documents)


def _holds_float_matrix(module: nn.Module) -> bool:
    """A reader expects such a module packed unless it is excluded: routers and experts too."""
    if isinstance(module, nn.Embedding):
        return False
    own = module.parameters(recurse=False)
    return isinstance(module, nn.Linear) or any(p.is_floating_point() and p.dim() > 1 for p in own)


def _empty_layer(
    model: nn.Module, name: str, stored: Mapping[str, Stored], scheme: schemes.Scheme
) -> Linear:
    """The layer that will replace `name`, on the meta device, once its tensors are seen to fit."""
    try:
        old = model.get_submodule(name)
    except AttributeError:
        raise ArgumentError(
            f"the checkpoint packs {name!r}, but the model has no layer of that name; "
            "pass the model that it was made from"
        ) from None
    if any(patterns.matches(_stored_as(name, stored), pattern) for pattern in scheme.exclude):
        raise ArgumentError(
            f"{name} is packed, yet quantization_config excludes it; mend that list"
        )
    precision, rounding = scheme.activations(name, _stored_as(name, stored))
    n, k = _weight_of(model, name).shape
    layer = Linear(k, n, old.bias is not None, "meta", precision=precision, rounding=rounding)
    blocks = ceil_div(k, BLOCK)
    forms: tuple[Mapping[str, tuple[int, ...]], ...] = (
        {"U8": (n, blocks * BLOCK_BYTES), "F4": (n, blocks * BLOCK)},
        {"U8": (n, blocks), "F8_E8M0": (n, blocks)},
        dict.fromkeys(_FLOATS[:3], (n,)),
    )
    for key, shapes in zip(_keys(layer, scheme), forms, strict=False):
        _check_stored(stored, f"{name}.{key}", shapes)
    return layer.train(old.training)


def _dense_tensors(
    model: nn.Module,
    layers: Mapping[str, Linear],
    stored: Mapping[str, Stored],
    scheme: schemes.Scheme,
) -> list[tuple[Tensor, list[str]]]:
    """The model's other tensors with their names, once each is seen to be in the checkpoint."""
    for name, module in model.named_modules():
        if isinstance(module, Linear) and name not in layers:
            raise ArgumentError(
                f"{name} is MXFP4 in the model but not in the checkpoint; pass the float model"
            )
    wanted = {
        name: tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if name.rpartition(".")[0] not in layers
    }
    dense = _tied(wanted)
    for tensor, names in dense:
        for name in [name for name in names if name in stored] or names[:1]:
            floats = tensor.is_floating_point() or name not in stored
            dtypes = _FLOATS if floats else [stored[name].dtype]
            _check_stored(stored, name, dict.fromkeys(dtypes, tuple(tensor.shape)))
    for name, buffer in model.named_buffers():
        if buffer.is_meta and name not in wanted and name.rpartition(".")[0] not in layers:
            raise ArgumentError(
                f"{name} is on the meta device, and checkpoints do not store it; "
                "build the model with real buffers, or pass no model"
            )
    packed = {f"{name}.{key}" for name, layer in layers.items() for key in _keys(layer, scheme)}
    # Scales computed on each call replace the ones that were calibrated for fp8 activations.
    for name in layers:
        if scheme.activations(name, _stored_as(name, stored)).precision == "w4a8":
            packed.add(f"{name}.input_scale")
    _check_surplus(model, stored.keys() - wanted.keys() - packed)
    return dense


def _check_stored(
    stored: Mapping[str, Stored], name: str, shapes: Mapping[str, tuple[int, ...]]
) -> None:
    if name not in stored:
        raise ArgumentError(f"the model needs {name}, which the checkpoint lacks")
    _, _, shape, dtype = stored[name]
    if shapes.get(dtype) != shape:
        usual = dtype if dtype in shapes else next(iter(shapes))
        raise ArgumentError(
            f"{name} is {dtype} {list(shape)} in the checkpoint, but the model takes "
            f"{usual} {list(shapes[usual])}"
        )


def _check_surplus(model: nn.Module, names: Collection[str]) -> None:
    """A tensor left over may be a rotation, without which every result would be wrong."""
    harmless = (*_REDUNDANT, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()))
    left = sorted(name for name in names if not any(re.search(p, name) for p in harmless))
    if unknown := [name for name in left if not _CACHE_SCALE.search(name)]:
        raise ArgumentError(
            f"the model has no use for {len(unknown)} of the checkpoint's tensors, such as "
            f"{unknown[0]!r}; it is another model's, or needs more than MXFP4 layers"
        )
    if left:
        _warn(
            "the checkpoint's scales for an fp8 attention cache are not used: attention stays in "
            "the model's own precision"
        )


def _refill(layer: Linear, like: Linear, state: Mapping[str, Tensor]) -> None:
    """At the same addresses, which captured graphs and compiled code go on reading."""
    layer.rounding = "even"  # the only one that every precision takes
    layer.precision, layer.rounding = like.precision, like.rounding
    layer.batch_invariant = like.batch_invariant
    with torch.inference_mode():  # in which the layer may have been made
        layer.load_state_dict(state)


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
            _warn(f"the checkpoint's {name} differs from its {first}, so they are no longer tied")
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


def _stored_as(layer: str, stored: Mapping[str, Stored]) -> str:
    """A packed layer's name in the files."""
    return stored[f"{layer}.weight_scale"].name.rpartition(".")[0]


def _tied(state: Mapping[str, object]) -> list[tuple[Tensor, list[str]]]:
    """Each distinct tensor with all of its names."""
    groups: dict[int, tuple[Tensor, list[str]]] = {}
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            kind = type(tensor).__name__
            raise ArgumentError(f"the model's {name} is a {kind}; safetensors holds only tensors")
        groups.setdefault(id(tensor), (tensor, []))[1].append(name)
    return list(groups.values())


def _keys(layer: Linear, scheme: schemes.Scheme) -> list[str]:
    return [scheme.weight_name, "weight_scale"] + ["bias"] * (layer.bias is not None)


def _weight_of(model: nn.Module, name: str) -> Tensor | PackedWeight:
    layer = model.get_submodule(name)
    return layer.packed_weight if isinstance(layer, Linear) else float_weight(name, layer)


def _folder(path: str | PathLike[str]) -> Path:
    if not isinstance(path, str | PathLike):
        raise ArgumentError(f"path is a {type(path).__name__}; pass a folder's path")
    return Path(path).expanduser()


def _warn(message: str) -> None:
    warnings.warn(message, F4gemmWarning, stacklevel=2)
