"""Real AMD code objects from a few lines of assembly, through the LLVM inside Triton."""

import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest

from f4gemm import emulator

_OBJECT = """
.amdgcn_target "amdgcn-amd-amdhsa--{arch}"
.text
.globl probe
.p2align 8
.type probe,@function
probe:
{body}
s_endpgm
.rodata
.p2align 6
.amdhsa_kernel probe
.amdhsa_user_sgpr_kernarg_segment_ptr 1
.amdhsa_system_sgpr_workgroup_id_y 1
.amdhsa_system_sgpr_workgroup_id_z 1
.amdhsa_system_vgpr_workitem_id 2
.amdhsa_next_free_vgpr 128
.amdhsa_next_free_sgpr 64
.amdhsa_accum_offset 64
.amdhsa_float_denorm_mode_32 {denormals}
.amdhsa_private_segment_fixed_size {scratch}
.end_amdhsa_kernel
.amdgpu_metadata
---
amdhsa.version: [1, 2]
amdhsa.kernels:
  - {{.name: probe, .symbol: probe.kd, .kernarg_segment_size: 16, .kernarg_segment_align: 8,
     .group_segment_fixed_size: 0, .private_segment_fixed_size: 0, .wavefront_size: 64,
     .sgpr_count: 64, .vgpr_count: 128, .max_flat_workgroup_size: 512}}
...
.end_amdgpu_metadata
"""
INPUT_ADDRESS, OUTPUT_ADDRESS = 0x10_FFFF_FF00, 0x20_0000_0000


def assemble(body, *, arch="gfx950", denormals=3, scratch=0):
    """`body` has one instruction per line, or per `;`."""
    pytest.importorskip("rocm.llvm")
    pytest.importorskip("triton")
    from triton._C.libtriton import amd, llvm

    llvm.init_targets()
    lines = body.replace(";", "\n")
    source = _OBJECT.format(body=lines, arch=arch, denormals=denormals, scratch=scratch)
    with tempfile.TemporaryDirectory() as folder:
        relocatable, linked = Path(folder, "probe.o"), Path(folder, "probe.co")
        relocatable.write_bytes(amd.assemble_amdgcn(source, arch, ""))
        amd.link_hsaco(str(relocatable), str(linked))
        return linked.read_bytes()


def launch(body, inputs, outputs, *, grid=(1, 1, 1), block=(64, 1, 1), lds=0, **options):
    """Runs `body` with the address of `inputs` in s[8:9] and of `outputs` in s[10:11]."""
    limits = {name: options.pop(name) for name in ("max_loops", "seed") if name in options}
    image = assemble(f"s_load_dwordx4 s[8:11], s[0:1], 0; s_waitcnt lgkmcnt(0); {body}", **options)
    buffers = [
        emulator.Buffer("inputs", INPUT_ADDRESS, inputs.view(np.uint8).ravel()),
        emulator.Buffer("outputs", OUTPUT_ADDRESS, outputs.view(np.uint8).ravel()),
    ]
    kernarg = struct.pack("<QQ", INPUT_ADDRESS, OUTPUT_ADDRESS)
    return emulator.run(image, "probe", kernarg, grid, block, lds, buffers, **limits)


def lanewise(body, *columns, **options):
    """Runs `body` on 32-bit `columns` in v10, v11, ..., a wave per 64 rows; returns v20 to v23."""
    inputs = np.zeros((len(columns[0]), 4), np.uint32)
    for index, column in enumerate(columns):
        inputs[:, index] = column.view(np.uint32)
    outputs = np.zeros_like(inputs)
    program = f"""
        v_lshl_add_u32 v1, s2, 6, v0; v_lshlrev_b32 v1, 4, v1
        global_load_dwordx4 v[10:13], v1, s[8:9]; s_waitcnt vmcnt(0)
        {body}
        s_mov_b64 exec, -1; global_store_dwordx4 v1, v[20:23], s[10:11]
    """
    launch(program, inputs, outputs, grid=(len(inputs) // 64, 1, 1), **options)
    return outputs.T.copy()
