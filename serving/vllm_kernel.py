"""vLLM's dense MXFP4 layers on f4gemm."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from f4gemm._errors import MissingDependencyError
from f4gemm.serving import weights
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

# vLLM gives gfx950 the capability 9.5.
_CAPABILITY = {platforms.PlatformEnum.CUDA: 90, platforms.PlatformEnum.ROCM: 95}


class F4gemmLinearKernel(MxFp4LinearKernel):  # type: ignore[misc]
    """vLLM chooses a kernel before it knows the shape, so this one takes any."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        platform = platforms.current_platform
        if (needed := _CAPABILITY.get(platform._enum)) is not None:
            if compute_capability is None and (found := platform.get_device_capability()):
                compute_capability = found.to_int()
            if compute_capability == needed:
                return True, None
        return False, "f4gemm has kernels only for gfx950 and Hopper GPUs"

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        if config.activation_quant_key != kMxfp4Dynamic:
            return False, "f4gemm always quantizes activations to MXFP4"
        return True, None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        packed = weights.shuffled(layer.weight.data, layer.weight_scale.data)
        options = options_by_dtype(packed.shape[0], "even", bool(envs.VLLM_BATCH_INVARIANT), "w4a4")
        weight, scale = packed._values, packed._scales
        replace_parameter(layer, "weight", weight)
        replace_parameter(layer, "weight_scale", scale)
        layer.f4gemm_options = options

        dtype = getattr(layer, "params_dtype", None) or torch.get_default_dtype()
        # A layer may hold a bias that it adds elsewhere, or on one rank only.
        for bias in (None, getattr(layer, "bias", None)):
            _warm(one_row_call(weight, scale, bias, options[dtype]))

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(x, layer.weight, layer.weight_scale, bias, layer.f4gemm_options[x.dtype])


def register() -> None:
    """Put the kernel first: vLLM appends it, and takes the first that is usable."""
    for platform in _CAPABILITY:
        if F4gemmLinearKernel not in _POSSIBLE_MXFP4_KERNELS.get(platform, ()):
            register_linear_kernel(F4gemmLinearKernel, platform, "mxfp4")
        kernels = _POSSIBLE_MXFP4_KERNELS[platform]
        kernels.sort(key=lambda kernel: kernel is not F4gemmLinearKernel)
    # vLLM keys its cache of compiled graphs on these. A graph compiled for another kernel would
    # misread our shuffled weights.
    envs.environment_variables["F4GEMM_VLLM"] = lambda: True


@cache
def _warm(call: Call) -> None:
    load_kernels([call])
