"""f4gemm as a quantization method of transformers. Importing this registers it.

transformers loads every float tensor and places every module. Our layers enter the model only
afterwards, since its last steps overwrite buffers that are not saved and initialize modules by
their parents' rules. Until then the float modules stand in for them, emptied of their weights.
"""

from collections.abc import Container, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from f4gemm._errors import ArgumentError
from f4gemm.quant.constants import BLOCK, BLOCK_BYTES
from f4gemm.serving import checkpoint, convert, folder, hugging_face, patterns, schemes
from f4gemm.serving.layer import PackedLayer

_METHOD = "f4gemm"
_CLAIMED = "read_by_f4gemm"


@register_quantization_config(_METHOD)
@dataclass
class LoadingConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """What `from_pretrained` was asked for. A saved model has Quark's configuration instead."""

    quant_method: str = _METHOD
    precision: Any = None
    exclude: list[str] | None = None
    declared: dict[str, Any] | None = None  # the checkpoint's own quantization_config


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_compileable = True
    is_trainable = False
    _loader: "_PackedLoader | _FloatLoader | None" = None  # only while the model loads

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, device_map: object = None, **_: Any) -> None:
        if self._loader is not None and isinstance(device_map, Mapping):
            _check_not_offloaded(self._loader.names, device_map)

    def _process_model_before_weight_loading(
        self, model: Any, device_map: object, checkpoint_files: list[str], **_: Any
    ) -> None:
        with torch.device("cpu"):  # instead of meta: recognizing an activation computes with it
            if self.pre_quantized:
                self._loader = _PackedLoader(model, self.quantization_config, checkpoint_files)
            else:
                _check_readable(checkpoint_files)
                self._loader = _FloatLoader(model, self.quantization_config)
        self.validate_environment(device_map)

    def update_weight_conversions(self, conversions: list[Any], model: Any) -> list[Any]:
        # First, or the model's own rules would take each expert's packed weight for a float one.
        ours = [_Skip(self._loader.claimed)] if isinstance(self._loader, _PackedLoader) else []
        return ours + conversions

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return isinstance(self._loader, _FloatLoader) and param_name in self._loader.awaited

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        packs = self.param_needs_quantization(model, param_name) and "bias" not in param_name
        return (BLOCK_BYTES + 1) / BLOCK if packs else param.element_size()

    def get_quantize_ops(self) -> Any:
        return self._loader

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        loader, self._loader = self._loader, None
        assert loader is not None
        loader.finish(model)
        model.requires_grad_(False)  # no gradient passes through our layers
        model._weight_conversions = []  # save under the model's names, which the config uses
        model.config.quantization_config = checkpoint.quark_config(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        model.config.quantization_config = checkpoint.quark_config(model)
        return dict(checkpoint.quark_tensors(model)), {}


class _PackedLoader:
    """Reads the packed layers itself, into the memory that transformers set aside for them."""

    def __init__(self, model: Any, config: LoadingConfig, files: list[str]) -> None:
        scheme = schemes.read({"quantization_config": config.declared})
        with ExitStack() as opened:
            tensors = opened.enter_context(folder.opened(map(Path, files)))
            stored = hugging_face.renamed(model, tensors)
            self._layers = checkpoint.packed_layers(model, stored, scheme, config.precision)
            self.claimed = checkpoint.claimed_tensors(model, self._layers, stored)
            self._files = opened.pop_all()
        self.names = list(self._layers)
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, _CLAIMED}
        for name, found in self._layers.items():
            _untie(model, name)
            stand_in = _emptied(model.get_submodule(name))
            # transformers counts this buffer in its device map, and moves it where we belong.
            size = sum(buffer.nbytes for buffer in found.layer.buffers())
            reserved = torch.empty(size, dtype=torch.uint8, device="meta")
            stand_in.register_buffer("reserved", reserved, persistent=False)

    def finish(self, model: Any) -> None:
        with self._files:
            for name, found in self._layers.items():
                stand_in = model.get_submodule(name)
                device = stand_in.reserved.device
                del stand_in.reserved
                _install(model, name, found.filled(device))


class _FloatLoader(ConversionOps):  # type: ignore[misc]
    """Receives float tensors from transformers, and quantizes each layer once it has them all."""

    def __init__(self, model: Any, config: LoadingConfig) -> None:
        self._chosen = convert.chosen_layers(model, config.exclude)
        if not self._chosen:
            raise ArgumentError("the model has no linear layer or experts left to quantize")
        wanted = {} if config.precision is None else config.precision
        self._precisions = patterns.precisions(wanted, self._chosen)
        self._ready: dict[str, PackedLayer] = {}
        self.names = [name for names in self._chosen for name in names]
        self.awaited: set[str] = set()
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        for name, *other_names in self._chosen:
            module = model.get_submodule(name)
            convert.empty_replacement(name, module)
            own = {key for key, _ in module.named_parameters(name)}
            if not other_names and not own & tied:  # shared weights wait until they are tied
                self.awaited |= own

    def convert(
        self, tensors: dict[str, Any], model: Any, missing_keys: set[str], **_: Any
    ) -> dict[str, Any]:
        """Returns the tensors that transformers should place as usual."""
        others = {}
        for key, given in tensors.items():
            tensor = given[0] if isinstance(given, list) else given
            if key not in self.awaited or tensor.shape != model.get_parameter(key).shape:
                self.awaited.discard(key)  # so that transformers reports a wrong shape
                others[key] = tensor
                continue
            name, _dot, attribute = key.rpartition(".")
            module = model.get_submodule(name)
            setattr(module, attribute, nn.Parameter(tensor, requires_grad=False))
            module.get_parameter(attribute)._is_hf_initialized = True
            missing_keys.discard(key)
            if not any(parameter.is_meta for parameter in module.parameters()):
                self._ready[name] = self._converted(model, name)
                _emptied(module)
        return others

    def finish(self, model: Any) -> None:
        for names in self._chosen:
            layer = self._ready.get(names[0]) or self._converted(model, names[0])
            for name in names:
                _untie(model, name)
                _install(model, name, layer)

    def _converted(self, model: Any, name: str) -> PackedLayer:
        precision = self._precisions.get(name, "w4a16")
        return convert.converted(name, model.get_submodule(name), precision=precision)


class _Skip(WeightRenaming):  # type: ignore[misc]
    """Gives these tensors a name that the model ignores. A pattern would be slow for 100,000."""

    def __init__(self, names: Container[str]) -> None:
        super().__init__(_CLAIMED, _CLAIMED)
        self._names = names

    def rename_source_key(self, key: str) -> tuple[str, None]:
        return _CLAIMED if key in self._names else key, None


def _check_readable(files: list[str]) -> None:
    """transformers' error for a file that was cut short does not say which."""
    with folder.opened(Path(file) for file in files if file.endswith(".safetensors")):
        pass


def _emptied(module: nn.Module) -> nn.Module:
    """Its parameters become plain meta tensors, which nothing loads or allocates."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        setattr(module, name, torch.empty_like(parameter, device="meta"))
    return module


def _untie(model: Any, name: str) -> None:
    """A packed output head no longer shares the embedding's weight."""
    model.all_tied_weights_keys.pop(f"{name}.weight", None)
    hugging_face.note_untied(model, f"{name}.weight")


def _install(model: Any, name: str, layer: PackedLayer) -> None:
    if hasattr(model, "hf_device_map"):  # spread over devices, with hooks that move the inputs
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module

        add_hook_to_module(layer, AlignDevicesHook(layer._device))
    convert.install(model, name, layer.eval())


def _check_not_offloaded(layers: list[str], device_map: Mapping[str, object]) -> None:
    """accelerate offloads parameters, and our layers hold buffers."""
    places = {module: str(device) for module, device in device_map.items()}
    offloading = {"disk"} if set(places.values()) <= {"cpu", "disk"} else {"cpu", "disk"}
    for layer in layers:
        owners = [module for module in places if f"{layer}.".startswith(module and f"{module}.")]
        if owners and (place := places[max(owners, key=len)]) in offloading:
            raise ArgumentError(
                f"device_map offloads {layer} to the {place}, but MXFP4 layers stay on the device "
                "that runs them; give the model more devices, or a larger max_memory"
            )
