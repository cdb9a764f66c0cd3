"""Builds and loads single layers of the real vLLM."""

import copy
import pickle

import torch

import f4gemm

EXPERTS = "model.layers.0.mlp.experts"


def configured(described, name=None):
    """What vLLM makes of a checkpoint's quantization_config, as a worker receives it."""
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers import quantization

    name = name or described["quant_method"]
    kind = quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG[name]
    config = pickle.loads(pickle.dumps(kind.from_config(copy.deepcopy(described))))
    assert config.get_name() == name
    get_current_vllm_config().quant_config = config
    return config


def mxfp4_kernel():
    from vllm.model_executor.kernels.linear import init_mxfp4_linear_kernel
    from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Dynamic

    return init_mxfp4_linear_kernel(kMxfp4Dynamic)


def is_ours(kernel):
    return kernel.__module__.startswith("f4gemm.")


def dense(config, n=32, k=64, bias=False, dtype=torch.bfloat16):
    from vllm.model_executor.layers.linear import ReplicatedLinear

    options = {"params_dtype": dtype, "quant_config": config, "return_bias": False}
    return ReplicatedLinear(k, n, bias, prefix="model.proj", **options)


def load(linear, config, **more):
    """vLLM's layer for a float one, loaded as vLLM's model loader does."""
    layer = dense(config, *linear.weight.shape, linear.bias is not None, linear.weight.dtype)
    packed, scales = f4gemm.pack(linear.weight).unpack()
    stored = {"weight_scale": scales, "bias": linear.bias} | more
    for name, tensor in layer.named_parameters():
        tensor.weight_loader(tensor, stored.get(name, packed).detach())
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def routed(config, experts=4, **options):
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    options = {"top_k": 2, "hidden_size": 64, "intermediate_size": 96} | options
    options |= {"params_dtype": torch.bfloat16, "quant_config": config, "prefix": EXPERTS}
    return FusedMoEFactory(experts, **options).routed_experts


def load_experts(floats, config, **options):
    """With the dtypes of DeepSeek-V4's tensors."""
    layer = routed(config, has_bias=floats.down_bias is not None, **options)
    weights = dict(zip(("w1", "w3", "w2"), (*floats.gate_up.chunk(2, 1), floats.down), strict=True))
    for name, parameter in layer.named_parameters():
        for shard in ("w2",) if name.startswith("w2") else ("w1", "w3"):
            values, scales = f4gemm.quantize(weights[shard].contiguous())
            stack = values.view(torch.int8)
            if "scale" in name:
                stack = scales.view(torch.float8_e8m0fnu)
            elif "bias" in name:
                gate, up = floats.gate_up_bias.chunk(2, 1)
                stack = {"w1": gate, "w3": up, "w2": floats.down_bias}[shard]
            for expert, tensor in enumerate(stack):
                parameter.weight_loader(parameter, tensor, name, shard, expert)
    layer.quant_method.process_weights_after_loading(layer)
    return layer
