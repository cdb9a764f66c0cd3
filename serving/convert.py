"""`quantize_model`: replace a model's float layers with `Linear` and `Experts`."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from f4gemm._errors import ArgumentError, warn
from f4gemm.quant.constants import Rounding
from f4gemm.serving import float_experts, patterns
from f4gemm.serving.experts import Experts
from f4gemm.serving.layer import PackedLayer
from f4gemm.serving.layer_call import check_settings
from f4gemm.serving.linear import Linear, float_weight, is_float_layer

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    exclude: Iterable[str] | str | None = None,
    *,
    precision: patterns.Precisions = "w4a4",
    rounding: Rounding = "even",
    batch_invariant: bool = False,
) -> Model:
    """Convert the linear layers and experts of a torch or Hugging Face model in place; return it.

    `exclude` holds names or parts of names (`"down_proj"`), globs, and `re:` patterns. By default
    only the output head stays in floating point; `exclude=()` converts that too. `precision` is one
    for all layers, or a dict from such patterns: the first that matches decides, else `"w4a4"`.

    The routers of experts are never converted. Each float layer is released before the next is
    converted. After an error in the arguments nothing has changed.
    """
    plain = checked_model(model)
    chosen = chosen_layers(plain, exclude)
    precisions = patterns.precisions({} if precision == "w4a4" else precision, chosen)
    for names in chosen:
        _check_convertible(names[0], plain.get_submodule(names[0]))
    check_settings("w4a4", rounding, batch_invariant)
    for names in chosen:
        layer = converted(
            names[0],
            plain.get_submodule(names[0]),
            precision=precisions.get(names[0], "w4a4"),
            rounding=rounding,
            batch_invariant=batch_invariant,
        )
        for name in names:
            install(plain, name, layer)
    if not any(isinstance(module, PackedLayer) for module in plain.modules()):
        warn("quantize_model found no linear layer to convert")
    return model


def checked_model(model: object) -> nn.Module:
    """The model itself: torch.compile's wrapper would put `_orig_mod.` before each name."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    if is_float_layer(model) or float_experts.is_float_experts(model):
        raise ArgumentError(
            "model is a single layer, which cannot be replaced in place; "
            "use Linear.from_float or Experts.from_float"
        )
    return model


def install(model: nn.Module, name: str, layer: PackedLayer) -> None:
    parts = name.split(".")
    model.set_submodule(name, layer)
    # These two have fused paths that read their layers' weights instead of calling them.
    for depth in range(len(parts)):
        owner = model.get_submodule(".".join(parts[:depth]))
        if isinstance(owner, nn.TransformerEncoderLayer):
            owner.activation_relu_or_gelu = 0
        elif isinstance(owner, nn.TransformerEncoder):
            owner.use_nested_tensor = False


def head_names(model: nn.Module) -> list[str]:
    head = getattr(model, "get_output_embeddings", lambda: None)()
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if module is head or name.split(".")[-1] == "lm_head"]


def chosen_layers(model: nn.Module, exclude: Iterable[str] | str | None) -> list[list[str]]:
    """The names of each layer to convert. A layer that is used in several places has several."""
    everything = list(model.named_modules(remove_duplicate=False))
    if exclude is None:
        excluded = head_names(model)
    else:
        excluded = patterns.checked("exclude", exclude)
        for pattern in excluded:
            if not any(patterns.covers(name, pattern) for name, _ in everything):
                warn(f"exclude holds {pattern!r}, which matches nothing in the model")
    # A Hugging Face model lists the layers that it cannot run in low precision.
    for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
        excluded += getattr(model, attribute, None) or ()
    routers = tuple(f"{name}." for name in float_experts.routers(model))
    names_of: dict[nn.Module, list[str]] = {}
    adapters = tuple(f"{part}." for name, module in everything for part in _adapters(name, module))
    for name, module in everything:
        stays = f"{name}.".startswith((*adapters, *routers))
        if (is_float_layer(module) or float_experts.is_float_experts(module)) and not stays:
            names_of.setdefault(module, []).append(name)
    return [
        names
        for names in names_of.values()
        if not any(patterns.covers(name, pattern) for name in names for pattern in excluded)
    ]


def _adapters(name: str, module: nn.Module) -> list[str]:
    """What must stay in floats inside one of PEFT's layers."""
    parts = list(getattr(module, "adapter_layer_names", ()))
    plain_lora = "lora_A" in parts and not getattr(module, "lora_variant", None)
    base = getattr(module, "base_layer", None)
    if parts and ((is_float_layer(base) and not plain_lora) or float_experts.is_experts(base)):
        warn("an adapter other than plain LoRA may read its base layer, which stays in floats")
        parts.append("base_layer")
    return [f"{name}.{part}" for part in parts]


def empty_replacement(name: str, layer: nn.Module) -> Linear | Experts:
    """On the meta device, for a float or a packed layer. Raises for one that we cannot replace."""
    if float_experts.is_experts(layer):
        return float_experts.empty(name, layer)
    n, k = (layer.packed_weight if isinstance(layer, Linear) else float_weight(name, layer)).shape
    return Linear(k, n, layer.bias is not None, "meta")


def _check_convertible(name: str, layer: nn.Module) -> None:
    """Refuses now what converting would refuse half way through."""
    empty_replacement(name, layer)
    if any(parameter.is_meta for parameter in layer.parameters()):
        raise ArgumentError(f"{name} is on the meta device; load its weights first, or exclude it")
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        warn("hooks on a float layer do not move to its replacement; register them afterwards")


def converted(name: str, layer: nn.Module, **settings: Any) -> PackedLayer:
    if float_experts.is_float_experts(layer):
        return float_experts.quantized(name, layer, **settings)
    return Linear.from_float(layer, **settings)
