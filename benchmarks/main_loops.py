"""Our gfx950 main loops beside those of aiter's objects and Triton kernels. Nothing is timed.

aiter's Triton kernels are compiled with its own MI350X configs, and with the hints that Triton's
JIT would take from contiguous tensors. Needs no GPU: `make main-loops`.
"""

import importlib
import json
import sys
import types
from collections.abc import Iterator
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import f4gemm
from f4gemm.emulator import analysis
from f4gemm.hsaco import catalog, search
from f4gemm.hsaco.manifest import built_objects
from f4gemm.hsaco.reader import read_code_object
from f4gemm.tools import output

N = K = 8192
EXPERT_SHAPE, EXPERTS, TOP_K = (768, 2048), 128, 8  # Qwen3-30B-A3B
BATCHES = (16, 4096)
# By precision: the module, its kernel, and the type of A.
TRITON_KERNELS = {
    "w4a4": [
        ("gemm_afp4wfp4", "_gemm_afp4_wfp4_kernel_preshuffled_weight_scales", "*u8"),
        ("gemm_afp4wfp4_pre_quant_atomic", "_gemm_afp4_wfp4_pre_quant_kernel", "*bf16"),
    ],
    "w4a8": [("gemm_a8wfp4", "_gemm_a8wfp4_kernel", "*fp8e4nv")],
    "w4a16": [],
}
UNIT_STRIDES = ("stride_ak", "stride_bk", "stride_cn", "stride_ask", "stride_bsk")
UNIT_STRIDES += ("stride_amxk", "stride_bmxk")
HEADER = (
    *("M", "precision", "kernel", "registers", "spills", "waves/CU"),
    *("MFMAs", "other VALU", "LDS", "barriers", "loads", "of 16 B", "KiB in flight/CU", "hazards"),
)

Built = tuple[str, bytes, int]  # a kernel's name, image and dynamic LDS


def aiter_module(name: str) -> types.ModuleType:
    """Imports Triton sources without their packages' `__init__`, which needs ROCm."""
    for package in ("aiter", "aiter.ops", "aiter.ops.triton"):
        stub = sys.modules.setdefault(package, types.ModuleType(package))
        stub.__path__ = [str(search.aiter_root().joinpath(*package.split(".")))]
    return importlib.import_module(f"aiter.ops.triton._triton_kernels.{name}")


def dense_kernel(module_name: str, kernel_name: str, a_type: str, m: int) -> Built:
    module = aiter_module(module_name)
    module.arch_info.get_device = lambda: "MI350X"
    shuffled = [True] * ("preshuffled" in kernel_name)
    config = dict(module._get_config(m, N, K if "fp8" in a_type else K // 2, *shuffled))
    known = {
        "SPLITK_BLOCK_SIZE": K // config["NUM_KSPLIT"],
        "GRID_MN": triton.cdiv(m, config["BLOCK_SIZE_M"]) * triton.cdiv(N, config["BLOCK_SIZE_N"]),
        "RAW_MASKED_LOADS": True,
    }
    pointers = {"a_ptr": a_type, "c_ptr": "*fp32" if config["NUM_KSPLIT"] > 1 else "*bf16"}
    if "fp8" in a_type:
        pointers["a_scales_ptr"] = "*fp32"
    return compiled(module_name, getattr(module, kernel_name).fn, config, known, pointers)


def experts_kernel(precision: str, m: int) -> Built:
    kernel = aiter_module("moe_op_mxfp4")._fused_moe_kernel_mxfp4.fn
    configs = search.aiter_root() / "aiter/ops/triton/configs/moe/MI350X-MOE-MX_FP4.json"
    config = json.loads(configs.read_text())["small_M" if m < 256 else "large_M"]
    known = {
        "A_DTYPE_FORMAT": "e2m1" if precision == "w4a4" else "bf16",
        "B_DTYPE_FORMAT": "e2m1",
        **dict.fromkeys(("MUL_ROUTED_WEIGHT", "SWIZZLE_MX_A", "SWIZZLE_MX_B"), False),
        "top_k": TOP_K,
        "compute_type": triton.language.bfloat16,
        "NUM_XCDS": 8,
    }
    pointers = {
        **dict.fromkeys(("a_scale_ptr", "b_scale_ptr", "topk_weights_ptr"), "*fp32"),
        **dict.fromkeys(("sorted_token_ids_ptr", "expert_ids_ptr"), "*i32"),
        "num_tokens_post_padded_ptr": "*i32",
        "c_ptr": "*bf16",
    }
    if precision == "w4a16":
        pointers["a_ptr"] = "*bf16"
        known |= dict.fromkeys(("a_mx_scale_ptr", "stride_amxm", "stride_amxk"))
    return compiled("moe_op_mxfp4", kernel, config, known, pointers)


def compiled(
    module_name: str,
    kernel: triton.JITFunction,
    config: dict[str, Any],
    known: dict[str, Any],
    pointers: dict[str, str],
) -> Built:
    known = {**config, **dict.fromkeys(UNIT_STRIDES, 1), "EVEN_K": True, **known}
    signature, hints = {}, {}
    for index, name in enumerate(kernel.arg_names):
        if name in known:
            signature[name] = "constexpr"
        elif name.endswith("_ptr"):
            signature[name] = pointers.get(name, "*u8")
            hints[index,] = [["tt.divisibility", 16], ["tt.pointer_range", 32]]
        else:
            signature[name], hints[index,] = "i32", [["tt.divisibility", 16]]
    constants = {name: value for name, value in known.items() if name in signature}
    options = {name: value for name, value in config.items() if name not in signature}
    source = ASTSource(kernel, signature, constants, hints)
    built = triton.compile(source, GPUTarget("hip", "gfx950", 64), options)
    tile = "x".join(str(config[f"BLOCK_SIZE_{axis}"]) for axis in "MNK")
    return f"aiter {module_name} {tile}", built.asm["hsaco"], built.metadata.shared


def ours(name: str) -> Built:
    return name, built_objects()[name].image(), built_objects()[name].lds_bytes


def kernels(m: int, precision: str) -> Iterator[Built]:
    chosen = f4gemm.explain(m, N, K, precision=precision)["kernel"]
    yield ours(chosen if chosen in built_objects() else "tiled_128x256")
    if precision == "w4a4":
        name = "32x128" if m <= 32 else "256x256"
        yield f"aiter {name}", catalog.resolve(name).image(), 0
    for entry in TRITON_KERNELS[precision]:
        yield dense_kernel(*entry, m)
    if precision != "w4a8":
        layer = {"op": "experts", "experts": EXPERTS, "top_k": TOP_K, "precision": precision}
        yield ours(f4gemm.explain(m, *EXPERT_SHAPE, **layer)["kernel"])
        yield experts_kernel(precision, m)


def counts(image: bytes, dynamic_lds: int) -> tuple[int, ...]:
    code_object = read_code_object(image)
    (kernel,) = code_object.kernels
    flow = analysis.Flow(code_object, kernel)
    loop = analysis.main_loop(flow)
    workgroups = analysis.occupancy(code_object.target, kernel, dynamic_lds).workgroups_per_cu
    waves = workgroups * kernel.max_block_size // 64
    return (
        kernel.descriptor.vector_registers,
        kernel.metadata.get(".vgpr_spill_count", 0),
        waves,
        *(loop.instructions.get(kind, 0) for kind in ("mfma", "valu", "lds", "s_barrier")),
        sum(loop.loads.values()),
        loop.loads.get(16, 0),
        waves * loop.bytes_in_flight >> 10,
        len(analysis.find_hazards(flow)),
    )


if __name__ == "__main__":
    output.say(f"Dense: N = K = {K}. Modelled from the code, for one trip of one wave's main loop.")
    output.print_table(
        HEADER,
        [
            (m, precision, name, *counts(image, lds))
            for m in BATCHES
            for precision in TRITON_KERNELS
            for name, image, lds in kernels(m, precision)
        ],
    )
