"""vLLM's dense MXFP4 layers on f4gemm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.kernels.linear import (
    _POSSIBLE_MXFP4_KERNELS,
    MxFp4LinearKernel,
    register_linear_kernel,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Dynamic
from vllm.model_executor.utils import move_parameter
from vllm.platforms import PlatformEnum

from f4gemm._errors import ArgumentError
from f4gemm.quant.constants import BLOCK
from f4gemm.serving.schemes import Activations
from f4gemm.serving.vllm_plugin import limits, packing
from f4gemm.serving.vllm_plugin.declared import Declared
from f4gemm.serving.vllm_plugin.loading import as_bytes, log, replace_parameters


class F4gemmLinearScheme:
    """Stands where Quark's and compressed-tensors' linear methods expect their own scheme."""

    supports_pre_processed_weights = False

    def __init__(self, declared: Declared, on_load: Callable[[], None]) -> None:
        self._declared, self._on_load = declared, on_load

    def create_weights(
        self,
        layer: Any,
        output_partition_sizes: list[int],
        input_size_per_partition: int,
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
        **_: object,
    ) -> None:
        n, k = sum(output_partition_sizes), input_size_per_partition
        if k % BLOCK:
            raise ArgumentError(
                f"{layer.prefix} has {k} inputs on each rank, which splits a block of {BLOCK} "
                "MXFP4 values; use another --tensor-parallel-size"
            )
        self._calls = limits.calls(self._declared.activations, params_dtype)
        layer.logical_widths, layer.input_size_per_partition = output_partition_sizes, k
        for name, kind, columns in (
            ("weight" + self._declared.suffix, parameter.ModelWeightParameter, k // 2),
            ("weight_scale", parameter.GroupQuantScaleParameter, k // BLOCK),
        ):
            data = torch.zeros(n, columns, dtype=torch.uint8)
            held = kind(data=data, input_dim=1, output_dim=0, weight_loader=as_bytes(weight_loader))
            layer.register_parameter(name, held)
        if self._declared.input_scales:  # loaded and never read: ours are computed on each call
            data = torch.ones(len(output_partition_sizes), dtype=torch.float32)
            held = parameter.PerTensorScaleParameter(data=data, weight_loader=weight_loader)
            layer.register_parameter("input_scale", held)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._on_load()
        move_parameter(layer, "weight" + self._declared.suffix, "weight")
        replace_parameters(layer, packing.pack_linear(layer, self._calls))

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return packing.run_linear(layer, x, bias)


class F4gemmLinearKernel(MxFp4LinearKernel):  # type: ignore[misc]
    """For W4A4 layers that no config of ours sees, such as those that vLLM quantizes as it loads.

    vLLM chooses a kernel before it knows the shape, so this one takes any.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._calls = limits.calls(Activations("w4a4"), torch.get_default_dtype())

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        try:
            limits.check_linear()
        except ArgumentError as reason:
            return False, str(reason)
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        if config.activation_quant_key != kMxfp4Dynamic:
            return False, "this kernel serves only requests for MXFP4 activations"
        # Not a layer that our config has left, for which vLLM may be asking wrongly.
        checkpoint = get_current_vllm_config().quant_config
        has_schemes = checkpoint and checkpoint.get_name() in ("quark", "compressed-tensors")
        if has_schemes and checkpoint.online_quantization_config is None:
            return False, "f4gemm has left this layer to vLLM"
        return True, None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        log.info_once("f4gemm runs the dense layers that vLLM sends to an MXFP4 kernel, at w4a4")
        replace_parameters(layer, packing.pack_linear(layer, self._calls))

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return packing.run_linear(layer, x, bias)


def register_kernel() -> None:
    """Put it first: vLLM appends a kernel, and takes the first that is usable."""
    for platform in (PlatformEnum.CUDA, PlatformEnum.ROCM, PlatformEnum.CPU):
        if F4gemmLinearKernel not in _POSSIBLE_MXFP4_KERNELS.get(platform, ()):
            register_linear_kernel(F4gemmLinearKernel, platform, "mxfp4")
        _POSSIBLE_MXFP4_KERNELS[platform].sort(key=lambda kernel: kernel is not F4gemmLinearKernel)
