"""vLLM's MXFP4 experts on f4gemm. vLLM routes, runs shared experts and adds the ranks' results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.utils import move_parameter, set_weight_attrs

from f4gemm._errors import ArgumentError
from f4gemm.quant.constants import BLOCK, round_up
from f4gemm.serving.vllm_plugin import limits, packing
from f4gemm.serving.vllm_plugin.declared import Declared, gate
from f4gemm.serving.vllm_plugin.loading import as_bytes, replace_parameters


class F4gemmMoEMethod(FusedMoEMethodBase):  # type: ignore[misc]
    weight_dtype = "mxfp4"  # by which gpt-oss's loaders know to shard in whole blocks

    def __init__(self, layer: Any, declared: Declared, on_load: Callable[[], None]) -> None:
        super().__init__(moe := layer.moe_config)
        engine = get_current_vllm_config()
        model = getattr(engine.model_config, "hf_text_config", None)
        self._is_dummy = engine.load_config.load_format == "dummy"
        self._declared, self._on_load, self._gate = declared, on_load, gate(moe, model)
        self._calls = limits.calls(declared.activations, moe.in_dtype, moe.dp_size)

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: object
    ) -> tuple[int, int]:
        """Each rank takes whole blocks, and the last ones are padded with zeros."""
        if intermediate_size_per_partition % BLOCK:
            # Otherwise vLLM's loader would cut the values and their scales at different places.
            self.moe.tp_shard_with_padding = True
        return hidden_size, round_up(intermediate_size_per_partition, BLOCK)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: Callable[..., Any],
        **_: object,
    ) -> None:
        def add(name: str, dtype: torch.dtype, *shape: int, **attributes: object) -> None:
            held = nn.Parameter(torch.zeros(num_experts, *shape, dtype=dtype), requires_grad=False)
            loader = as_bytes(weight_loader) if dtype == torch.uint8 else weight_loader
            set_weight_attrs(held, {"weight_loader": loader} | attributes)
            layer.register_parameter(name, held)

        size = intermediate_size_per_partition
        for stack, n, k in (("w13", 2 * size, hidden_size), ("w2", hidden_size, size)):
            add(f"{stack}_weight{self._declared.suffix}", torch.uint8, n, k // 2)
            add(f"{stack}_weight_scale", torch.uint8, n, k // BLOCK, quant_method="block")
            if self.moe.has_bias:
                add(f"{stack}_bias", params_dtype, n)
            else:
                setattr(layer, f"{stack}_bias", None)
            if self._declared.input_scales:  # loaded and never read: ours are computed on each call
                add(f"{stack}_input_scale", torch.float32)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._on_load()
        self._check_loaded(layer)
        for name in ("w13_weight", "w2_weight"):
            move_parameter(layer, name + self._declared.suffix, name)
        packed = packing.pack_experts(layer, self._calls, self._gate, limits.top_k(layer))
        replace_parameters(layer, packed)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_shared: object
    ) -> Tensor:
        return packing.run_experts(layer, x, topk_ids, topk_weights)

    def _check_loaded(self, layer: Any) -> None:
        """Some of vLLM's loaders skip a tensor whose name they do not know."""
        first = self.moe.tp_rank * self.moe.intermediate_size_per_partition
        if self._is_dummy or first >= self.moe.intermediate_size:  # this rank has only padding
            return
        for stack in ("w13", "w2"):
            if not getattr(layer, name := f"{stack}_weight{self._declared.suffix}").any():
                raise ArgumentError(
                    f"vLLM loaded nothing into {layer.layer_name}.{name}; its code for this model "
                    "does not read the experts under the names that this checkpoint gives them"
                )
