"""What the launcher needs of a driver, and what a driver needs of torch."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol, TypeAlias

import torch

from f4gemm.plan.config import Device
from f4gemm.plan.launches import Dim3, Launch, Plan

Arguments: TypeAlias = "ctypes.Array[ctypes.c_char]"
Enqueue = Callable[[int, Dim3, int], None]  # takes M, its grid and a raw stream
Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


class TorchDevice(NamedTuple):
    """torch's side of a device. These run on every call, so they are torch's own C functions."""

    device: torch.device
    ordinal: int
    current: Callable[[], int]  # the ordinal of this thread's current device
    stream: Callable[[int], int]  # the current raw stream of an ordinal
    empty: Allocate  # (shape, strides, dtype), on the current device
    activate: Callable[[int], AbstractContextManager[object]]  # makes an ordinal current


def torch_gpu(ordinal: int) -> TorchDevice:
    """A CUDA or ROCm device, through the entry points that Inductor's generated code calls.

    Their public forms cost 2 to 4 µs more each, as much as a launch.
    """
    return TorchDevice(
        torch.device("cuda", ordinal),
        ordinal,
        torch._C._cuda_getDevice,
        torch._C._cuda_getCurrentRawStream,
        torch._C._dynamo.guards._empty_strided_cuda,  # type: ignore[attr-defined]
        torch.cuda.device,
    )


def torch_cpu() -> TorchDevice:
    """Host memory: one device, whose only stream is 0."""
    empty = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
    return TorchDevice(torch.device("cpu"), 0, int, int, empty, nullcontext)


class Driver(Protocol):
    """One GPU. A driver identifies it, loads kernels onto it and launches them."""

    @property
    def device(self) -> Device: ...

    @property
    def torch_device(self) -> TorchDevice: ...

    def prepare(self, plan: Plan, launch: Launch, arguments: Arguments) -> Enqueue:
        """Load the kernel, once per device, and prebuild everything about its launch.

        Runs with the device current, on the only thread that will call the result. `arguments`
        holds `launch.layout` at a fixed address, and is rewritten before each call; the result
        keeps it alive. `plan` has the buffers' sizes, for a driver that can check them.
        """
        ...
