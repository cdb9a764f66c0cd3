"""Our gfx950 main loops beside those of aiter's objects and Triton kernels. Nothing is timed.

aiter's Triton kernels are compiled with its own MI350X configs, and with the hints that Triton's
JIT would take from contiguous tensors. Needs no GPU: `make main-loops`.
"""

import importlib
import sys
import types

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
HEADER = (
    *("M", "precision", "kernel", "registers", "spills", "waves/CU"),
    *("MFMAs", "other VALU", "LDS", "barriers", "loads", "of 16 B", "KiB in flight/CU", "hazards"),
)


def aiter_module(name):
    """Imports Triton sources without their packages' `__init__`, which needs ROCm."""
    for package in ("aiter", "aiter.ops", "aiter.ops.triton"):
        stub = sys.modules.setdefault(package, types.ModuleType(package))
        stub.__path__ = [str(search.aiter_root().joinpath(*package.split(".")))]
    module = importlib.import_module(f"aiter.ops.triton._triton_kernels.{name}")
    module.arch_info.get_device = lambda: "MI350X"
    return module


def compiled(module_name, kernel_name, a_type, m):
    module = aiter_module(module_name)
    kernel = getattr(module, kernel_name).fn
    shuffled = [True] * ("preshuffled" in kernel_name)
    config = dict(module._get_config(m, N, K if "fp8" in a_type else K // 2, *shuffled))
    tile = config["BLOCK_SIZE_M"], config["BLOCK_SIZE_N"]
    known = {
        **config,
        **dict.fromkeys(UNIT_STRIDES, 1),
        "SPLITK_BLOCK_SIZE": K // config["NUM_KSPLIT"],
        "EVEN_K": True,
        "GRID_MN": triton.cdiv(m, tile[0]) * triton.cdiv(N, tile[1]),
        "RAW_MASKED_LOADS": True,
    }
    pointers = {"a_ptr": a_type, "c_ptr": "*fp32" if config["NUM_KSPLIT"] > 1 else "*bf16"}
    if "fp8" in a_type:
        pointers["a_scales_ptr"] = "*fp32"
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
    name = f"aiter {module_name} {tile[0]}x{tile[1]}x{config['BLOCK_SIZE_K']}"
    return name, built.asm["hsaco"], built.metadata.shared


def kernels(m, precision):
    """Each one's name, image and dynamic LDS."""
    chosen = f4gemm.explain(m, N, K, precision=precision)["kernel"]
    ours = built_objects().get(chosen) or built_objects()["tiled_128x256"]
    yield ours.name, ours.image(), ours.lds_bytes
    if precision == "w4a4":
        name = "32x128" if m <= 32 else "256x256"
        yield f"aiter {name}", catalog.resolve(name).image(), 0
    for entry in TRITON_KERNELS[precision]:
        yield compiled(*entry, m)


def counts(image, dynamic_lds):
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
    output.say(f"N = K = {K}. Modelled from the code, for one trip of one wave's main loop.")
    output.print_table(
        HEADER,
        [
            (m, precision, name, *counts(image, lds))
            for m in BATCHES
            for precision in TRITON_KERNELS
            for name, image, lds in kernels(m, precision)
        ],
    )
