"""A checkpoint's `quantization_config`: what each format says of a layer."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn, Protocol

from f4gemm._errors import ArgumentError
from f4gemm.quant.constants import BLOCK, ROUNDING_CARRY, Precision, Rounding
from f4gemm.serving import patterns

Json = Mapping[str, Any]

_QUARK_MXFP4 = {"dtype": "fp4", "group_size": BLOCK, "scale_format": "e8m0"}
_COMPRESSED_MXFP4 = {"num_bits": 4, "type": "float", "group_size": BLOCK}
_PRESET_INPUTS = {
    "MXFP4": _COMPRESSED_MXFP4,
    "MXFP4XFP8": _COMPRESSED_MXFP4 | {"num_bits": 8},
    "MXFP4A16": None,
}
_COMPRESSED_FORMAT = "mxfp4-pack-quantized"
_READABLE = (
    f"f4gemm reads the MXFP4 of gpt-oss, AMD Quark and compressed-tensors ({_COMPRESSED_FORMAT})"
)


class Activations(NamedTuple):
    """What a layer does with its input. Any kind of fp8 counts as MXFP8."""

    precision: Precision
    rounding: Rounding = "even"


class Scheme(Protocol):
    weight_name: str
    exclude: list[str]

    def activations(self, layer: str, stored_as: str) -> Activations:
        """What the checkpoint declares, under either name. Raises for a format that we lack."""


def read(config: Json) -> Scheme:
    """The scheme of a config.json."""
    # Vision-language models may keep it with their language model.
    found = _part(config, "quantization_config") or _part(
        _part(config, "text_config"), "quantization_config"
    )
    if not found:
        raise ArgumentError(
            "config.json has no quantization_config, so this is no MXFP4 checkpoint; "
            "load a float one with f4gemm.from_pretrained; after quantize_model, save with "
            "save_checkpoint, since save_pretrained leaves this out"
        )
    method = found.get("quant_method")
    if method == "quark":
        return _Quark(found)
    if method == "mxfp4":
        return _GptOss(found)
    if method != "compressed-tensors" and found.get("format") != _COMPRESSED_FORMAT:
        _other_format("quant_method", method)
    return _CompressedTensors(found)


def quark_config(layers: Mapping[str, Activations], exclude: list[str]) -> dict[str, Any]:
    """The `quantization_config` for these layers, in Quark's terms."""
    usual = next(iter(layers.values()))
    return {
        "quant_method": "quark",
        "quant_mode": "eager_mode",
        "global_quant_config": _quark_layer(*usual),
        "layer_quant_config": {
            layer: _quark_layer(*own) for layer, own in layers.items() if own != usual
        },
        "layer_type_quant_config": {},
        "exclude": exclude,
        "algo_config": None,
        "export": {
            "weight_format": "real_quantized",
            "pack_method": "reorder",
            "kv_cache_group": [],
            "min_kv_scale": 0.0,
            "weight_merge_groups": None,
        },
    }


def _quark_layer(precision: Precision, rounding: Rounding) -> dict[str, Any]:
    tensor = _QUARK_MXFP4 | {
        "qscheme": "per_group",
        "ch_axis": -1,
        "observer_cls": "PerBlockMXObserver",
        "round_method": "half_even",
        "scale_type": "float",
        "scale_calculation_mode": rounding,
        "symmetric": None,
    }
    mxfp4 = tensor | {"is_dynamic": True}
    # Of Quark's rules, only "ceil" never saturates, as ours for MXFP8 never does.
    mxfp8 = mxfp4 | {"dtype": "fp8_e4m3", "scale_calculation_mode": "ceil"}
    return {
        "weight": tensor | {"is_dynamic": False},
        "input_tensors": {"w4a4": mxfp4, "w4a8": mxfp8, "w4a16": None}[precision],
        "output_tensors": None,
        "bias": None,
    }


class _GptOss:
    weight_name = "weight"

    def __init__(self, config: Json) -> None:
        key = "modules_to_not_convert"
        self.exclude = patterns.checked(key, config.get(key) or [])

    def activations(self, layer: str, stored_as: str) -> Activations:
        return Activations("w4a16")


class _Quark:
    weight_name = "weight"

    def __init__(self, config: Json) -> None:
        stored = _part(config, "export").get("weight_format", "real_quantized")
        if stored != "real_quantized":
            _other_format("export.weight_format", stored)
        # r3 turns queries and keys alike, so attention in floats gives the same without it.
        for algorithm in _parts(config, "algo_config"):
            for setting in filter(algorithm.get, ("online_r1_rotation", "r4")):
                _online_rotation(f"algo_config.{setting}", algorithm[setting])
        self.exclude = patterns.checked("exclude", config.get("exclude") or [])
        by_name = _part(config, "layer_quant_config")
        self._by_name = {
            pattern: _part(by_name, pattern)
            for pattern in patterns.checked("layer_quant_config", by_name)
        }
        self._usual = _part(_part(config, "layer_type_quant_config"), "Linear") or _part(
            config, "global_quant_config"
        )

    def activations(self, layer: str, stored_as: str) -> Activations:
        keys = _matching(self._by_name, layer, stored_as)
        spec = self._by_name[keys[0]] if keys else self._usual
        _require(f"{layer}'s weight", spec.get("weight"), _QUARK_MXFP4)
        if (inputs := spec.get("input_tensors")) is None:
            return Activations("w4a16")
        if isinstance(inputs, Mapping) and inputs.get("dtype") in ("fp8_e4m3", "fp8_e5m2"):
            return Activations("w4a8")
        _require(f"{layer}'s input_tensors", inputs, _QUARK_MXFP4)
        if inputs.get("is_dynamic") is False:
            _other_format(f"{layer}'s input_tensors.is_dynamic", False)
        mode = inputs.get("scale_calculation_mode") or "even"
        for rounding in ROUNDING_CARRY:
            if mode == rounding:
                return Activations("w4a4", rounding)
        raise ArgumentError(
            f"{layer} was calibrated with scale_calculation_mode {mode!r}; "
            f"f4gemm has only {', '.join(map(repr, ROUNDING_CARRY))}"
        )


class _CompressedTensors:
    weight_name = "weight_packed"

    def __init__(self, config: Json) -> None:
        if config.get("format") not in (_COMPRESSED_FORMAT, "mixed-precision"):
            _other_format("format", config.get("format"))
        transforms = _part(_part(config, "transform_config"), "config_groups")
        for name in transforms:
            for use in _parts(_part(transforms, name), "apply"):
                if (location := use.get("location")) not in ("weight_input", "weight_output"):
                    _online_rotation(f"transform_config.{name}.location", location)
        self.exclude = patterns.checked("ignore", config.get("ignore") or [])
        groups = _part(config, "config_groups")
        self._by_target = {
            target: group
            for group in (_group(groups, name) for name in groups)
            for target in patterns.checked("targets", group.get("targets") or "Linear")
        }

    def activations(self, layer: str, stored_as: str) -> Activations:
        if not self._by_target:  # the format alone, which promises nothing of activations
            return Activations("w4a16")
        # As compressed-tensors orders them: names, then patterns by alphabet, then the class.
        matching = _matching(self._by_target, layer, stored_as)
        target = min(matching, key=lambda each: ("re:" in each, each), default="Linear")
        if (group := self._by_target.get(target)) is None:
            raise ArgumentError(f"{layer} is packed, but none of config_groups targets it")
        _require(f"{layer}'s weights", group.get("weights"), _COMPRESSED_MXFP4)
        if (inputs := group.get("input_activations")) is None:
            return Activations("w4a16")
        kind = (inputs.get("type"), inputs.get("num_bits")) if isinstance(inputs, Mapping) else None
        if kind == ("float", 8):
            return Activations("w4a8")
        field = f"{layer}'s input_activations"
        if _require(field, inputs, _COMPRESSED_MXFP4).get("dynamic") is False:
            _other_format(f"{field}.dynamic", False)
        return Activations("w4a4")


def _group(groups: Json, name: str) -> Json:
    """One of config_groups: spelled out, or a preset's name with a list of targets."""
    if not isinstance(groups[name], list):
        return _part(groups, name)
    if name.upper() not in _PRESET_INPUTS:
        return {"targets": groups[name], "weights": f"the preset {name}"}
    inputs = _PRESET_INPUTS[name.upper()]
    return {"targets": groups[name], "weights": _COMPRESSED_MXFP4, "input_activations": inputs}


def _matching(keys: Iterable[str], *names: str) -> list[str]:
    return [key for key in keys if any(patterns.matches(name, key) for name in names)]


def _part(config: Json, key: str) -> Json:
    part = config.get(key) or {}
    if not isinstance(part, Mapping):
        raise ArgumentError(f"{key} in config.json is {part!r:.80}; it must be an object")
    return part


def _parts(config: Json, key: str) -> list[Json]:
    parts = config.get(key) or []
    return [_part({key: part}, key) for part in (parts if isinstance(parts, list) else [parts])]


def _online_rotation(field: str, value: object) -> NoReturn:
    raise ArgumentError(
        f"the checkpoint's {field} is {value!r:.80}, and f4gemm does not rotate activations; "
        "use one whose rotations are all folded into its weights"
    )


def _require(name: str, spec: object, expected: Json) -> Json:
    if not isinstance(spec, Mapping):
        _other_format(name, spec)
    for key, value in expected.items():
        if spec.get(key) != value:
            _other_format(f"{name}.{key}", spec.get(key))
    return spec


def _other_format(field: str, value: object) -> NoReturn:
    raise ArgumentError(
        f"the checkpoint is in another format: {field} is {value!r:.80}; {_READABLE}"
    )
