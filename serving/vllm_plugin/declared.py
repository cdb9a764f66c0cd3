"""What a checkpoint and a model declare of one of vLLM's layers, in f4gemm's terms.

Each function raises ArgumentError, with the reason, for a layer that f4gemm does not compute.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from f4gemm._errors import ArgumentError
from f4gemm.quant.activations import Activation
from f4gemm.serving import schemes
from f4gemm.serving.schemes import Activations, Json


class Declared(NamedTuple):
    activations: Activations
    suffix: str = ""  # what follows "weight" in the name of the packed values
    input_scales: bool = False  # whether the checkpoint may hold some, which vLLM must put away


def unfused(layer: str, fused: Mapping[str, Sequence[str]]) -> list[str]:
    """The checkpoint's names for a layer that vLLM may have fused, such as `qkv_proj`."""
    parent, dot, last = layer.rpartition(".")
    return [parent + dot + part for part in fused.get(last, [last])]


def quark(config: Json, layer: str, parts: Sequence[str]) -> Declared:
    """`parts` are the names that the checkpoint is expected to have for the parts of `layer`."""
    by_name = config.get("layer_quant_config") or {}
    # Exporters differ in what they call an expert's projections.
    parts = [name for name in by_name if name.startswith(f"{layer}.0.")] or parts
    # vLLM itself applies exclusions and rotations, and quantizes its KV cache.
    keys = "export", "global_quant_config", "layer_type_quant_config", "layer_quant_config"
    own = {"quant_method": "quark"} | {key: config.get(key) for key in keys}
    activations = _shared(own, layer, parts)
    by_type = config.get("layer_type_quant_config") or {}
    specs = config.get("global_quant_config") or {}, *by_type.values(), *by_name.values()
    static = any(_is(spec.get("input_tensors"), "is_dynamic", False) for spec in specs)
    return Declared(activations, "", static and activations.precision == "w4a8")


def compressed_tensors(group: Json, layer: str) -> Declared:
    """`group` is the one of `config_groups` that targets `layer`, with its `format`."""
    groups = {"0": {**group, "targets": ["Linear"]}}
    own = {"quant_method": "compressed-tensors", "format": group["format"], "config_groups": groups}
    static = _is(group.get("input_activations"), "dynamic", False)
    return Declared(_shared(own, layer, [layer]), "_packed", static)


def mxfp4(config: Json, layer: str, parts: Sequence[str]) -> Declared:
    """gpt-oss's config, or Kimi-K3's: compressed-tensors, which vLLM has renamed to "mxfp4"."""
    method = "compressed-tensors" if "config_groups" in config else "mxfp4"
    return Declared(_shared({**config, "quant_method": method}, layer, parts))


def fp8_experts() -> Declared:
    """MXFP4 experts in an fp8 checkpoint, as DeepSeek-V4's, whose activations are all fp8."""
    return Declared(Activations("w4a8"))


def gate(moe: Any, model: object) -> dict[str, Any]:
    """The arguments of `Experts` for the activation in vLLM's and transformers' configs."""
    name, limit = moe.activation.value, moe.swiglu_limit
    alpha, beta = moe.swiglu_alpha, moe.swiglu_beta
    if name == "swigluoai":  # vLLM's gpt-oss passes no constants on
        alpha = alpha or getattr(model, "swiglu_alpha", None)
        limit = limit or getattr(model, "swiglu_limit", None) or 7.0
        activation = Activation("swiglu_oai", alpha=alpha, beta=beta)
        return {"activation": activation, "limit": limit, "interleaved": True}
    if name == "swigluoai_uninterleave":
        activation = Activation("swiglu_oai", alpha=alpha or 1.0, beta=beta or 0.0)
    elif name == "situ" and moe.activation_situ_beta and moe.activation_situ_linear_beta:
        beta, linear_beta = moe.activation_situ_beta, moe.activation_situ_linear_beta
        activation = Activation("situ", beta=beta, linear_beta=linear_beta)
    elif name in ("silu", "gelu_tanh"):
        activation = Activation(name)
    else:
        lack = " without both of its constants" if name == "situ" else ""
        raise ArgumentError(f"f4gemm does not compute the activation {name!r}{lack}")
    # vLLM's backends disagree on whether these two are clamped.
    if limit is not None and name in ("gelu_tanh", "situ"):
        raise ArgumentError(f"the activation {name!r} has a swiglu_limit")
    return {"activation": activation, "limit": limit, "interleaved": False}


def _shared(config: Json, layer: str, parts: Sequence[str]) -> Activations:
    scheme, found = schemes.read({"quantization_config": config}), set()
    for part in parts:
        try:
            found.add(scheme.activations(part, layer))
        except ArgumentError as fault:  # without the name, one reason serves all such layers
            raise ArgumentError(str(fault).replace(part, "the layer")) from None
    if len(found) > 1:
        raise ArgumentError("the projections that vLLM fuses declare different activations")
    return found.pop()


def _is(spec: object, key: str, value: bool) -> bool:
    return isinstance(spec, Mapping) and spec.get(key) is value
