"""The engine's settings: those that f4gemm follows, and those that leave a layer to vLLM.

Each function raises ArgumentError, with the reason, for a layer that stays with vLLM.
"""

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.config.quantization import user_activation_override
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Dynamic
from vllm.platforms import current_platform

from f4gemm._errors import ArgumentError
from f4gemm.gpus import GPUS, gpu_titles
from f4gemm.launcher import backends
from f4gemm.plan.experts import MAX_EXPERTS, MAX_TOP_K
from f4gemm.quant.constants import BLOCK
from f4gemm.serving.schemes import Activations
from f4gemm.serving.vllm_plugin.packing import Calls

# Other subclasses belong to models that read the weights with kernels of their own.
_PLAIN_EXPERTS = "RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts"
_FP8 = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def check_linear() -> None:
    kernels = get_current_vllm_config().kernel_config
    backend = (kernels.linear_backend_per_quant or {}).get("mxfp4") or kernels.linear_backend
    _check_engine("F4gemmLinearKernel")
    _refuse({f"--linear-backend is {backend}": backend != "auto"})


def check_experts(layer: Any) -> None:
    moe, kind = layer.moe_config, type(layer).__name__
    parallel = moe.moe_parallel_config
    exchange = parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
    # Only gpt-oss's loaders cut a bias at the same block as its weight.
    cuts_bias = moe.has_bias and kind != "GptOssRoutedExperts"
    _check_engine("F4gemmMoEMethod")
    _refuse(
        {
            f"--moe-backend is {moe.moe_backend}": moe.moe_backend != "auto",
            f"--all2all-backend is {parallel.all2all_backend}": exchange,
            "--enable-eplb is set": parallel.enable_eplb,
            "--enable-lora is set": moe.is_lora_enabled,
            f"the model computes its experts in {kind}": kind not in _PLAIN_EXPERTS,
            "the routing weights multiply the experts' inputs": layer.apply_router_weight_on_input,
            f"a rank has {moe.num_local_experts} experts, and f4gemm takes 1 to {MAX_EXPERTS}": (
                not 1 <= moe.num_local_experts <= MAX_EXPERTS
            ),
            f"a token has over {MAX_TOP_K} experts": top_k(layer) > MAX_TOP_K,
            f"the experts' sizes are not multiples of {BLOCK}": (
                moe.hidden_dim % BLOCK or moe.intermediate_size % BLOCK
            ),
            f"the experts have biases, and a rank's share is not a multiple of {BLOCK}": (
                cuts_bias and moe.intermediate_size_per_partition % BLOCK
            ),
        }
    )


def top_k(layer: Any) -> int:
    """Shared experts that vLLM has appended to the routed ones count too."""
    return int(layer.top_k + layer.expert_map_manager.num_fused_shared_experts)


def overridden(kind: str, declared: Activations) -> Activations:
    """`--quantization-config` may name other activations for the "linear" or the "moe" layers."""
    key, is_set = user_activation_override(kind, get_current_vllm_config())
    if not is_set:
        return declared
    if key is None:
        return Activations("w4a16")
    if key == kMxfp4Dynamic:
        return Activations("w4a4", declared.rounding)
    _refuse({f"--quantization-config asks for activations in {key}": key.dtype not in _FP8})
    return Activations("w4a8")


def calls(activations: Activations, dtype: torch.dtype, ranks: int = 1) -> Calls:
    """`ranks` is the number of data-parallel ranks whose tokens the layer sees at once."""
    max_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens * ranks
    return Calls(activations, dtype, max_tokens, bool(envs.VLLM_BATCH_INVARIANT))


def _check_engine(kernel: str) -> None:
    # vLLM builds layers in the worker, which has chosen its GPU. The CPU runs the reference.
    on_gpu = current_platform.is_cuda_alike()
    arch = backends.architecture(torch.device("cuda")) if on_gpu else current_platform.device_name
    engine = get_current_vllm_config()
    stored = engine.load_config.load_format
    _refuse(
        {
            f"f4gemm has kernels for {gpu_titles(' and ')} GPUs, and this is {arch}": (
                arch not in GPUS if on_gpu else not current_platform.is_cpu()
            ),
            f"VLLM_DISABLED_KERNELS names {kernel}": kernel in envs.VLLM_DISABLED_KERNELS,
            "--monokernel is set": engine.kernel_config.monokernel,
            f"--load-format {stored} holds weights as other kernels left them": "sharded" in stored,
            "--quantization-config quantizes the layer again": is_requantization_source(),
        }
    )


def _refuse(reasons: dict[str, object]) -> None:
    for reason, applies in reasons.items():
        if applies:
            raise ArgumentError(reason)
