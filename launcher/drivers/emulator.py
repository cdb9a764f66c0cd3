"""gfx950 Plans on the CPU: the same argument bytes, run by the emulator on host memory."""

import ctypes
import mmap
import struct
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from f4gemm import emulator
from f4gemm._errors import ArgumentError
from f4gemm.emulator.memory import POISON_BYTE
from f4gemm.launcher.drivers.protocol import Arguments, Enqueue, torch_cpu
from f4gemm.plan.launches import DEVICES, Buffer, Kernel, Launch, Pointer

_WRITABLE = ("out", "out_scale", "scratch")
_LIBC = ctypes.CDLL(None)


class Executed(NamedTuple):
    launch: Launch
    stats: emulator.Stats


class EmulatorDriver:
    """Stricter than a GPU: buffers end at their last byte, and inputs are read-only."""

    def __init__(self) -> None:
        self.device = DEVICES["gfx950"]
        self.torch_device = torch_cpu()._replace(empty=poisoned)
        self.executed: deque[Executed] = deque(maxlen=64)  # the latest launches
        self._images: dict[Kernel, bytes] = {}

    def prepare(
        self, launch: Launch, arguments: Arguments, extents: Mapping[Buffer, int]
    ) -> Enqueue:
        kernel = launch.kernel
        if kernel not in self._images:
            self._images[kernel] = kernel.image()
        image = self._images[kernel]

        def enqueue(_stream: int) -> None:
            kernarg = arguments.raw[: launch.layout.size]
            buffers = _buffers(launch, kernarg, extents)
            stats = emulator.run(
                image, kernel.symbol, kernarg, launch.grid, launch.block, launch.lds_bytes, buffers
            )
            self.executed.append(Executed(launch, stats))

        return enqueue


def poisoned(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Fresh host memory is often zero, which would hide a byte that no kernel writes."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    ctypes.memset(tensor.data_ptr(), POISON_BYTE, tensor.nbytes)
    return tensor


def _buffers(
    launch: Launch, kernarg: bytes, extents: Mapping[Buffer, int]
) -> list[emulator.Buffer]:
    """The call's buffers that this launch points into, found from the pointers themselves."""
    buffers = {}
    for field in launch.layout.fields:
        if isinstance(pointer := launch.args.get(field.name), Pointer):
            address = struct.unpack_from("<Q", kernarg, field.offset)[0] - pointer.offset
            _check_mapped(pointer.buffer, address)
            memory = (ctypes.c_uint8 * extents[pointer.buffer]).from_address(address)
            data = np.frombuffer(memoryview(memory), np.uint8)
            data.flags.writeable = pointer.buffer in _WRITABLE
            buffers[pointer.buffer] = emulator.Buffer(pointer.buffer, address, data)
    return list(buffers.values())


def _check_mapped(name: Buffer, address: int) -> None:
    """A view of a meta or released tensor has its offset as an address. Reading it would crash."""
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    if _LIBC.msync(page, ctypes.c_size_t(1), 0):
        raise ArgumentError(f"{name} has no memory at {address:#x}; pass a tensor with data")
