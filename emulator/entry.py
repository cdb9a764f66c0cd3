"""The registers that a wave starts with, as its kernel descriptor asks (LLVM's AMDGPU guide)."""

import math

import numpy as np

from f4gemm.emulator.formats import Array
from f4gemm.emulator.memory import Buffer, GlobalMemory, LocalMemory
from f4gemm.emulator.races import MAX_WAVES
from f4gemm.emulator.waves import EXEC, LANE_IDS, LANES, VGPR0, Waves, pack_lanes
from f4gemm.hsaco.reader import KernelInfo

Dim3 = tuple[int, int, int]

# Scalar registers taken by each optional item that precedes the kernarg pointer, and each that
# follows it, by bit of `code_properties`. They stay poison, so a kernel that needs one fails.
_BEFORE_KERNARG = {0: 4, 1: 2, 2: 2}  # scratch descriptor, dispatch packet, queue
_AFTER_KERNARG = {4: 2, 5: 2, 6: 1}  # dispatch id, flat scratch, scratch size
_KERNARG_BIT = 3
_WORKGROUP_ID_X_BIT = 7  # of rsrc2; y and z follow
_F32_DENORMAL_MODE_BIT = 16  # of rsrc1
_PRELOAD_PROLOGUE_BYTES = 256  # firmware that preloads skips the code that does it by hand


def waves_per_workgroup(block: Dim3) -> int:
    return -(-math.prod(block) // LANES)


def start_waves(
    kernel: KernelInfo,
    kernarg: Buffer,
    batch: Array,
    grid: Dim3,
    block: Dim3,
    memory: GlobalMemory,
    lds: LocalMemory,
) -> Waves:
    """All waves of the workgroups in `batch`, which numbers them with x fastest."""
    descriptor = kernel.descriptor
    per_workgroup = waves_per_workgroup(block)
    index = np.arange(batch.size * per_workgroup)[:, None]
    waves = Waves(
        memory,
        lds,
        workgroups=index // per_workgroup,
        numbers=(batch[index // per_workgroup] * MAX_WAVES + index % per_workgroup)[:, 0],
        flushes_f32=descriptor.rsrc1 >> _F32_DENORMAL_MODE_BIT & 3 == 0,
        pc=kernel.entry + (_PRELOAD_PROLOGUE_BYTES if descriptor.preloaded_dwords else 0),
    )
    _set_user_registers(waves, kernel, kernarg)
    register = descriptor.user_sgprs
    for axis, ids in enumerate(np.unravel_index(batch, grid, order="F")):
        if descriptor.rsrc2 >> (_WORKGROUP_ID_X_BIT + axis) & 1:
            waves.write(register, ids[waves.workgroups].astype(np.uint32))
            register += 1
    thread = index % per_workgroup * LANES + LANE_IDS
    x, y, z = thread % block[0], thread // block[0] % block[1], thread // (block[0] * block[1])
    waves.write(VGPR0, (x | y << 10 | z << 20).astype(np.uint32))
    waves.write_pair(EXEC, pack_lanes(thread < math.prod(block)))
    return waves


def _set_user_registers(waves: Waves, kernel: KernelInfo, kernarg: Buffer) -> None:
    descriptor = kernel.descriptor

    def taken(items: dict[int, int]) -> int:
        return sum(count for bit, count in items.items() if descriptor.code_properties >> bit & 1)

    register = taken(_BEFORE_KERNARG)
    if descriptor.code_properties >> _KERNARG_BIT & 1:
        waves.write_pair(register, np.array([[kernarg.address]], np.uint64))
        register += 2
    register += taken(_AFTER_KERNARG)
    first_word = descriptor.kernarg_preload >> 7
    words = kernarg.data.view(np.uint32)[first_word : first_word + descriptor.preloaded_dwords]
    for offset, word in enumerate(words):
        waves.write(register + offset, np.array([[word]]))
