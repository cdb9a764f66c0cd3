"""vLLM's dense MXFP4 layers on f4gemm."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from f4gemm._errors import MissingDependencyError
from f4gemm.gpus import GPUS, gpu_titles
from f4gemm.launcher import backends
from f4gemm.quant.constants import Precision
from f4gemm.serving import schemes, weights
from f4gemm.serving.layer_call import multiply, options_by_dtype
from f4gemm.serving.warmup import Call, load_kernels, one_row_call

try:
    from vllm import envs, platforms
    from vllm.model_executor.kernels.linear import (
        _POSSIBLE_MXFP4_KERNELS,
        MxFp4LinearKernel,
        register_linear_kernel,
    )
    from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Dynamic
    from vllm.model_executor.utils import replace_parameter
except ImportError as error:
    raise MissingDependencyError(
        f"F4GEMM_VLLM is set, but the plugin does not fit this vLLM ({error}); "
        "pip install vllm==0.35.0, or unset the variable"
    ) from error

_PLATFORMS = platforms.PlatformEnum.CUDA, platforms.PlatformEnum.ROCM


class F4gemmLinearKernel(MxFp4LinearKernel):  # type: ignore[misc]
    """vLLM chooses a kernel before it knows the shape, so this one takes any."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        # vLLM asks in the worker, of its own GPU. A capability alone does not tell whose it is.
        has_gpu = platforms.current_platform._enum in _PLATFORMS
        if has_gpu and backends.architecture(torch.device("cuda")) in GPUS:
            return True, None
        return False, f"f4gemm has kernels only for {gpu_titles(' and ')} GPUs"

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        if config.activation_quant_key != kMxfp4Dynamic:
            return False, "f4gemm's plugin serves only requests for MXFP4 activations"
        return True, None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = weights.shuffled(layer.weight.data, layer.weight_scale.data)
        invariant = bool(envs.VLLM_BATCH_INVARIANT)
        options = options_by_dtype(weight.shape[0], "even", invariant, _declared_precision(layer))
        replace_parameter(layer, "weight", weight._values)
        replace_parameter(layer, "weight_scale", weight._scales)
        layer.f4gemm_options = options

        dtype = getattr(layer, "params_dtype", None) or torch.get_default_dtype()
        # A layer may hold a bias that it adds elsewhere, or on one rank only.
        for bias in (None, getattr(layer, "bias", None)):
            _warm(one_row_call(weight, bias, options[dtype]))

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(x, layer.weight, layer.weight_scale, bias, layer.f4gemm_options[x.dtype])


def register() -> None:
    """Put the kernel first: vLLM appends it, and takes the first that is usable."""
    for platform in _PLATFORMS:
        if F4gemmLinearKernel not in _POSSIBLE_MXFP4_KERNELS.get(platform, ()):
            register_linear_kernel(F4gemmLinearKernel, platform, "mxfp4")
        kernels = _POSSIBLE_MXFP4_KERNELS[platform]
        kernels.sort(key=lambda kernel: kernel is not F4gemmLinearKernel)
    # vLLM keys its cache of compiled graphs on these. A graph compiled for another kernel would
    # misread our shuffled weights.
    envs.environment_variables["F4GEMM_VLLM"] = lambda: True


def _declared_precision(layer: Any) -> Precision:
    """For compressed-tensors, vLLM asks for MXFP4 activations even if the checkpoint has none."""
    config = getattr(layer, "quant_config", None)
    if config is None or config.get_name() != "compressed-tensors":
        return "w4a4"
    inputs = config.get_scheme_dict(layer, layer.prefix).get("input_activations")
    declared = inputs and inputs.model_dump()
    return schemes.compressed_tensors_activations(layer.prefix, declared).precision


@cache
def _warm(call: Call) -> None:
    load_kernels([call])
