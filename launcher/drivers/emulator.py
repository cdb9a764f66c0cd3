"""AMD Plans on the CPU: the same argument bytes, run by the emulator on host memory."""

import ctypes
import mmap
import struct
from collections import deque
from typing import NamedTuple

import numpy as np
import torch

from f4gemm import emulator
from f4gemm._errors import ArgumentError, LaunchError
from f4gemm.emulator.memory import POISON_BYTE
from f4gemm.emulator.program import load_program
from f4gemm.gpus import DEFAULT_ARCH, GPUS
from f4gemm.launcher.drivers.protocol import Arguments, Enqueue, torch_cpu
from f4gemm.plan.launches import Dim3, Kernel, Launch, Plan, Pointer

_REGION_SPACING = 1 << 36
_LIBC = ctypes.CDLL(None)


class Executed(NamedTuple):
    launch: Launch
    stats: emulator.Stats


class EmulatorDriver:
    """Stricter than a GPU: inputs are read-only, and all memory ends at its last byte."""

    def __init__(self, arch: str = DEFAULT_ARCH) -> None:
        self.device = GPUS[arch].device
        self.torch_device = torch_cpu()._replace(empty=poisoned)
        self.executed: deque[Executed] = deque(maxlen=64)  # the latest launches
        self.seed: int | None = None  # for a random order of workgroups and waves
        self._images: dict[Kernel, bytes] = {}

    def prepare(self, plan: Plan, launch: Launch, arguments: Arguments) -> Enqueue:
        kernel = launch.kernel
        if kernel not in self._images:
            self._images[kernel] = self._load(kernel)
        image = self._images[kernel]

        def enqueue(m: int, grid: Dim3, _stream: int) -> None:
            kernarg, buffers = _mapped(plan, m, launch, bytearray(arguments)[: launch.layout.size])
            shape = grid, launch.block, launch.lds_bytes
            stats = emulator.run(image, kernel.symbol, kernarg, *shape, buffers, seed=self.seed)
            self.executed.append(Executed(launch, stats))

        return enqueue

    def _load(self, kernel: Kernel) -> bytes:
        code_object, _ = load_program(image := kernel.image())
        if code_object.target != self.device.arch:
            raise LaunchError(
                f"{kernel.symbol} is built for {code_object.target}, and the emulator is a "
                f"{self.device.arch}"
            )
        return image


def poisoned(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Fresh host memory is often zero, which would hide a byte that no kernel writes."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    ctypes.memset(tensor.data_ptr(), POISON_BYTE, tensor.nbytes)
    return tensor


def _mapped(
    plan: Plan, m: int, launch: Launch, kernarg: bytearray
) -> tuple[bytes, list[emulator.Buffer]]:
    """The memory that this launch points into, found from the pointers themselves.

    Scratch regions are mapped far apart, so that no overrun of one can land in the next.
    """
    buffers = {}
    for field in launch.layout.fields:
        if isinstance(pointer := launch.args.get(field.name), Pointer):
            name, offset = pointer
            host = address = struct.unpack_from("<Q", kernarg, field.offset)[0] - offset
            _check_mapped(name, host)
            memory = (ctypes.c_uint8 * plan.size_of(name, m)).from_address(host)
            data = np.frombuffer(memoryview(memory), np.uint8)
            if name in plan.scratch:
                address = (1 + list(plan.scratch).index(name)) * _REGION_SPACING
                struct.pack_into("<Q", kernarg, field.offset, address + offset)
            else:
                data.flags.writeable = plan.buffers[name].writable
            buffers[name] = emulator.Buffer(name, address, data)
    return bytes(kernarg), list(buffers.values())


def _check_mapped(name: str, address: int) -> None:
    """A view of a meta or released tensor has its offset as an address. Reading it would crash."""
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    if _LIBC.msync(page, ctypes.c_size_t(1), 0):
        raise ArgumentError(f"{name} has no memory at {address:#x}; pass a tensor with data")
