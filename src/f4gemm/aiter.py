"""aiter's MXFP4 names on f4gemm: `from f4gemm import aiter`. The real aiter is never touched."""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from f4gemm.launcher.api import gemm_a4w4_asm
from f4gemm.serving import aiter_moe, aiter_quantizers
from f4gemm.serving.aiter_arguments import ActivationType, QuantType, dtypes
from f4gemm.serving.aiter_gemms import gemm_a4w4, gemm_afp4wfp4, gemm_afp4wfp4_preshuffle
from f4gemm.serving.aiter_producers import (
    act_mul_and_mxfp4_quant,
    add_rmsnorm_quant,
    fused_rms_mxfp4_quant,
    fused_rms_mxfp8_quant,
    rmsnorm_quant,
    silu_and_mul_quant,
)
from f4gemm.serving.aiter_quantizers import (
    dynamic_mxfp4_quant,
    e8m0_shuffle,
    e8m0_to_f32,
    get_hip_quant,
    get_torch_quant,
    get_triton_quant,
    mxfp4_to_f32,
    per_1x32_f4_quant,
    per_1x32_f4_quant_hip,
    per_1x32_f4_quant_triton,
    shuffle_weight,
)

__all__ = [
    "ActivationType",
    "QuantType",
    "act_mul_and_mxfp4_quant",
    "add_rmsnorm_quant",
    "dtypes",
    "dynamic_mxfp4_quant",
    "e8m0_shuffle",
    "e8m0_to_f32",
    "fused_moe",
    "fused_rms_mxfp4_quant",
    "fused_rms_mxfp8_quant",
    "gemm_a4w4",
    "gemm_a4w4_asm",
    "gemm_afp4wfp4",
    "gemm_afp4wfp4_preshuffle",
    "get_hip_quant",
    "get_torch_quant",
    "get_triton_quant",
    "mxfp4_to_f32",
    "per_1x32_f4_quant",
    "per_1x32_f4_quant_hip",
    "per_1x32_f4_quant_triton",
    "rmsnorm_quant",
    "shuffle_weight",
    "silu_and_mul_quant",
]


def _absent(path: str, name: str) -> NoReturn:
    raise AttributeError(
        f"{path} has no {name!r}. It has only aiter's MXFP4 GEMMs, fused_moe, quantizers and "
        "shuffles; keep `import aiter` for the rest"
    )


def _submodule(path: str, *functions: Callable[..., Any], **others: object) -> ModuleType:
    """Makes `f4gemm.aiter.<path>` importable, as `os` does for `os.path`."""
    parent = sys.modules[__name__]
    for part in path.split("."):
        name = f"{parent.__name__}.{part}"
        if name not in sys.modules:
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(__path__=[], __getattr__=partial(_absent, name))
            setattr(parent, part, sys.modules[name])
        parent = sys.modules[name]
    vars(parent).update({function.__name__: function for function in functions}, **others)
    return parent


# Where aiter's releases keep these names, so that an import needs only its prefix changed.
_submodule("ops.activation", silu_and_mul_quant)
_submodule("ops.enum", ActivationType, QuantType)
_submodule("ops.gemm_op_a4w4", gemm_a4w4, gemm_a4w4_asm)
_submodule("ops.quant", get_hip_quant, get_torch_quant, get_triton_quant)
_submodule("ops.quant", per_1x32_f4_quant, per_1x32_f4_quant_hip, per_1x32_f4_quant_triton)
_submodule("ops.rmsnorm", add_rmsnorm_quant, rmsnorm_quant)
_submodule("ops.shuffle", shuffle_weight)
_submodule("ops.triton.activation", act_mul_and_mxfp4_quant)
_submodule("ops.triton.fused_mxfp4_quant", fused_rms_mxfp4_quant)
_submodule("ops.triton.gemm_afp4wfp4", gemm_afp4wfp4, gemm_afp4wfp4_preshuffle)
_submodule("ops.triton.gemm.basic.gemm_afp4wfp4", gemm_afp4wfp4, gemm_afp4wfp4_preshuffle)
_submodule("ops.triton.quant", dynamic_mxfp4_quant)
_submodule("ops.triton.quant.fused_mxfp4_quant", fused_rms_mxfp4_quant)
_submodule("ops.triton.quant.fused_mxfp8_quant", fused_rms_mxfp8_quant)
_submodule("ops.triton.quant.quant", dynamic_mxfp4_quant)
_submodule(
    "utility.dtypes", **{name: getattr(dtypes, name) for name in dir(dtypes) if name[0] != "_"}
)
fp4_utils = _submodule(
    "utility.fp4_utils",
    e8m0_shuffle,
    e8m0_to_f32,
    mxfp4_to_f32,
    dynamic_mxfp4_quant=aiter_quantizers.padded_mxfp4_quant,
)
# aiter's `fused_moe` is a module that holds a function of that name. Ours serves as either.
_submodule("fused_moe", aiter_moe.fused_moe)
fused_moe = vars(aiter_moe.fused_moe)["fused_moe"] = aiter_moe.fused_moe
__path__: list[str] = []

if not TYPE_CHECKING:  # a type checker should still reject names that do not exist
    __getattr__ = partial(_absent, __name__)
