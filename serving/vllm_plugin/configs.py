"""vLLM's quantization configs, subclassed to hand their MXFP4 layers to f4gemm.

They keep the built-in names, which vLLM's models and loaders test. Each is a class of this module
because vLLM pickles its config for the workers.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import (
    get_quantization_config,
    register_quantization_config,
)
from vllm.model_executor.layers.quantization.input_hadamard import InputHadamardLinearMethod
from vllm.model_executor.layers.quantization.quark.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from f4gemm._errors import ArgumentError
from f4gemm.serving.vllm_plugin import declared, limits, report
from f4gemm.serving.vllm_plugin.declared import Declared
from f4gemm.serving.vllm_plugin.experts import F4gemmMoEMethod
from f4gemm.serving.vllm_plugin.linear import F4gemmLinearScheme, register_kernel
from f4gemm.serving.vllm_plugin.loading import log

_NAMES = "quark", "compressed-tensors", "mxfp4", "gpt_oss_mxfp4", "fp8", "deepseek_v4_fp8"
_BUILT_IN: list[Any] = [get_quantization_config(name) for name in _NAMES]
_Quark, _CompressedTensors, _Mxfp4, _GptOss, _Fp8, _DeepseekV4 = _BUILT_IN


class _Chooser:
    """Decides who runs each layer, and logs that."""

    _declared: Callable[[Any, str], Declared | None]  # None: the checkpoint has no MXFP4 there

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        ours = self._ours(layer, prefix) if isinstance(layer, RoutedExperts) else None
        return ours or super().get_quant_method(layer, prefix)  # type: ignore[misc]

    @cached_property
    def _outcomes(self) -> dict[str, str]:
        return {}

    def _ours(self, layer: Any, prefix: str) -> F4gemmMoEMethod | F4gemmLinearScheme | None:
        ours: F4gemmMoEMethod | F4gemmLinearScheme
        try:
            if (found := self._declared(layer, prefix)) is None:
                self._outcomes[prefix] = "leaves to vLLM, since the checkpoint does not pack them"
                return None
            kind = "moe" if isinstance(layer, RoutedExperts) else "linear"
            found = found._replace(activations=limits.overridden(kind, found.activations))
            if kind == "moe":
                limits.check_experts(layer)
                ours = F4gemmMoEMethod(layer, found, self._log_outcomes)
            else:
                limits.check_linear()
                ours = F4gemmLinearScheme(found, self._log_outcomes)
        except ArgumentError as reason:
            # At once too, since vLLM may fail on this layer, or f4gemm take none.
            log.warning_once("f4gemm leaves layers to vLLM, since %s", str(reason))
            self._outcomes[prefix] = f"leaves to vLLM, since {reason}"
            return None
        self._outcomes[prefix] = f"runs at {found.activations.precision}"
        return ours

    def _log_outcomes(self) -> None:
        """Each of our layers calls this once it is loaded, by when all have been built."""
        if self._outcomes:
            log.info_once("Of this model's layers, f4gemm\n%s", report.summary(self._outcomes))
            self._outcomes.clear()


class F4gemmQuarkConfig(_Chooser, _Quark):  # type: ignore[misc,valid-type]
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, LinearBase) or (scheme := self._ours(layer, prefix)) is None:
            return super().get_quant_method(layer, prefix)
        layer.scheme, method = scheme, self.get_linear_method()
        size = self._input_rotation_size(prefix)
        return InputHadamardLinearMethod(method, size, rotate_weight=False) if size else method

    def _declared(self, layer: Any, prefix: str) -> Declared | None:
        config, fused = self.quant_config, self.packed_modules_mapping
        routed = isinstance(layer, RoutedExperts)
        if should_ignore_layer(prefix, config.get("exclude") or [], fused, check_children=routed):
            return None
        parts = _projections(layer, prefix) if routed else declared.unfused(prefix, fused)
        return declared.quark(config, prefix, parts)


class F4gemmCompressedTensorsConfig(_Chooser, _CompressedTensors):  # type: ignore[misc,valid-type]
    def get_scheme(self, layer: Any, layer_name: str) -> Any:
        """vLLM wraps a dense layer's scheme in any transforms."""
        return self._ours(layer, layer_name) or super().get_scheme(layer, layer_name)

    def _declared(self, layer: Any, prefix: str) -> Declared | None:
        names = [prefix]
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            names = _projections(layer, prefix)
        group, *others = (self.get_scheme_dict(layer, name) for name in names)
        if any(other != group for other in others):
            raise ArgumentError("the experts' projections are quantized differently")
        if not group or group["weights"] is None:
            return None
        plain = {k: v.model_dump() if hasattr(v, "model_dump") else v for k, v in group.items()}
        return declared.compressed_tensors(plain, prefix)


class _Mxfp4Experts(_Chooser):
    _checkpoint: dict[str, Any]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        made = super().from_config(config)  # type: ignore[misc]
        made._checkpoint = config  # vLLM's class keeps none of it
        return made

    def _declared(self, layer: Any, prefix: str) -> Declared:
        return declared.mxfp4(self._checkpoint, prefix, _projections(layer, prefix))


class F4gemmMxfp4Config(_Mxfp4Experts, _Mxfp4):  # type: ignore[misc,valid-type]
    pass


class F4gemmGptOssConfig(_Mxfp4Experts, _GptOss):  # type: ignore[misc,valid-type]
    pass


class F4gemmFp8Config(_Chooser, _Fp8):  # type: ignore[misc,valid-type]
    def _declared(self, layer: Any, prefix: str) -> Declared | None:
        mode = self.ignored_layers_match_mode
        return _fp8_experts(self, prefix, mode) if self.store_dtype == "mxfp4" else None


class F4gemmDeepseekV4Config(_Chooser, _DeepseekV4):  # type: ignore[misc,valid-type]
    def _declared(self, layer: Any, prefix: str) -> Declared | None:
        is_mxfp4 = self.expert_dtype == "fp4" and self.moe_quant_algo != "NVFP4"
        return _fp8_experts(self, prefix, "exact") if is_mxfp4 else None


def register() -> None:
    ours = (
        F4gemmQuarkConfig,
        F4gemmCompressedTensorsConfig,
        F4gemmMxfp4Config,
        F4gemmGptOssConfig,
        F4gemmFp8Config,
        F4gemmDeepseekV4Config,
    )
    for name, config in zip(_NAMES, ours, strict=True):
        register_quantization_config(name)(config)
    register_kernel()
    # vLLM keys its cache of compiled graphs on these. A graph compiled for another kernel would
    # misread our shuffled weights.
    envs.environment_variables["F4GEMM_VLLM"] = lambda: True


def _projections(layer: Any, prefix: str) -> list[str]:
    """The first expert's, which vLLM too takes to speak for all."""
    names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
    return [f"{prefix}.0.{name}" for name in names if name]


def _fp8_experts(config: Any, prefix: str, match_mode: str) -> Declared | None:
    ignored, fused = config.ignored_layers, config.packed_modules_mapping
    skipped = is_layer_skipped(prefix, ignored, fused, match_mode=match_mode)
    return None if skipped else declared.fp8_experts()
