"""MXFP4 matrix multiplication for inference servers."""

import importlib
from typing import TYPE_CHECKING

from f4gemm._errors import ArgumentError, Error, F4gemmWarning, LaunchError, MissingDependencyError

if TYPE_CHECKING:
    from f4gemm import aiter
    from f4gemm.launcher.api import gemm_a4w4, gemm_a4w4_asm, quant_gemm, quantize
    from f4gemm.launcher.backends import use_backend
    from f4gemm.launcher.explanation import explain
    from f4gemm.quant.activations import Activation
    from f4gemm.quant.format import dequantize
    from f4gemm.quant.layouts import (
        shuffle_scales,
        shuffle_weight,
        unshuffle_scales,
        unshuffle_weight,
    )
    from f4gemm.serving.checkpoint import load_checkpoint, save_checkpoint
    from f4gemm.serving.convert import quantize_model
    from f4gemm.serving.experts import Experts
    from f4gemm.serving.grouped import grouped_linear
    from f4gemm.serving.layer_call import linear
    from f4gemm.serving.linear import Linear
    from f4gemm.serving.pretrained import from_pretrained
    from f4gemm.serving.quantized_input import QuantizedInput, rms_norm_quantize, silu_mul_quantize
    from f4gemm.serving.warmup import warmup
    from f4gemm.serving.weights import PackedWeight, pack

__all__ = [
    "Activation",
    "ArgumentError",
    "Error",
    "Experts",
    "F4gemmWarning",
    "LaunchError",
    "Linear",
    "MissingDependencyError",
    "PackedWeight",
    "QuantizedInput",
    "aiter",
    "dequantize",
    "explain",
    "from_pretrained",
    "gemm_a4w4",
    "gemm_a4w4_asm",
    "grouped_linear",
    "linear",
    "load_checkpoint",
    "pack",
    "quant_gemm",
    "quantize",
    "quantize_model",
    "rms_norm_quantize",
    "save_checkpoint",
    "shuffle_scales",
    "shuffle_weight",
    "silu_mul_quantize",
    "unshuffle_scales",
    "unshuffle_weight",
    "use_backend",
    "warmup",
]

# Imported on first use, so that the CLI, the tables and the emulator start without torch.
_MODULE_OF = {
    "Activation": "quant.activations",
    "Experts": "serving.experts",
    "Linear": "serving.linear",
    "PackedWeight": "serving.weights",
    "QuantizedInput": "serving.quantized_input",
    "dequantize": "quant.format",
    "explain": "launcher.explanation",
    "from_pretrained": "serving.pretrained",
    "gemm_a4w4": "launcher.api",
    "gemm_a4w4_asm": "launcher.api",
    "grouped_linear": "serving.grouped",
    "linear": "serving.layer_call",
    "load_checkpoint": "serving.checkpoint",
    "pack": "serving.weights",
    "quant_gemm": "launcher.api",
    "quantize": "launcher.api",
    "quantize_model": "serving.convert",
    "rms_norm_quantize": "serving.quantized_input",
    "save_checkpoint": "serving.checkpoint",
    "shuffle_scales": "quant.layouts",
    "shuffle_weight": "quant.layouts",
    "silu_mul_quantize": "serving.quantized_input",
    "unshuffle_scales": "quant.layouts",
    "unshuffle_weight": "quant.layouts",
    "use_backend": "launcher.backends",
    "warmup": "serving.warmup",
}

if not TYPE_CHECKING:  # a type checker should still reject names that do not exist

    def __getattr__(name):
        if name == "aiter":
            return importlib.import_module("f4gemm.aiter")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'f4gemm' has no attribute {name!r}")
        value = getattr(importlib.import_module(f"f4gemm.{_MODULE_OF[name]}"), name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
