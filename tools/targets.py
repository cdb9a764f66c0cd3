"""Where a command's kernels run: a GPU if there is a fitting one, or else the emulator."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from f4gemm._errors import ArgumentError, LaunchError
from f4gemm.gpus import DEFAULT_ARCH, GPUS
from f4gemm.launcher.backends import (
    architecture,
    driver_for,
    native_backend,
    use_backend,
    use_driver,
)
from f4gemm.launcher.drivers.protocol import Driver
from f4gemm.plan.gpu import Gpu

_CPU = torch.device("cpu")
_EMULATED = GPUS[DEFAULT_ARCH]


class Target(NamedTuple):
    backend: str
    device: torch.device
    description: str
    emulated: Gpu = _EMULATED  # what the CPU stands in for

    @property
    def gpu(self) -> Gpu | None:
        """Whose kernels run here. None is the reference backend."""
        if self.backend == "reference":
            return None
        return self.emulated if self.device == _CPU else GPUS[architecture(self.device)]

    def free_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    @contextmanager
    def entered(self) -> Iterator[Driver | None]:
        """Calls in the block run here. Yields the driver; None is the reference backend."""
        if self.backend == "emulator":
            from f4gemm.launcher.drivers.emulator import EmulatorDriver

            scope = use_driver(EmulatorDriver(self.emulated.arch))
        else:
            scope = use_backend(self.backend)
        try:
            with scope:
                yield driver_for(self.device)
        except RuntimeError as error:  # how torch reports a GPU fault or a failed allocation
            raise LaunchError(f"{self.description}: {str(error).strip()}") from error


def choose_target(backend: str, gpu: Gpu | None = None) -> Target:
    """`gpu` is one that the user named, itself or by a kernel's name."""
    if gpu and backend not in (able := ["auto", gpu.backend, *["emulator"] * gpu.emulated]):
        raise ArgumentError(
            f"--backend {backend} cannot run a {gpu.arch} kernel; pass one of {', '.join(able)}"
        )
    if backend == "reference":
        return Target(backend, _CPU, "plain torch on the CPU")
    emulated = gpu or _EMULATED
    emulator = f"{emulated.title} emulator on the CPU"
    if backend == "emulator":
        return Target(backend, _CPU, emulator, emulated)
    wanted = [
        each for each in ([gpu] if gpu else GPUS.values()) if backend in ("auto", each.backend)
    ]
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        if any(each.arch == architecture(device) for each in wanted):
            name = torch.cuda.get_device_name(device)
            return Target(native_backend(device), device, f"{name} ({device})")
    absent = " or ".join(f"{each.title} GPU" for each in wanted)
    if backend == "auto" and any(each.emulated for each in wanted):
        return Target("emulator", _CPU, f"{emulator}, as torch sees no {absent}", emulated)
    raise LaunchError(
        f"torch {torch.__version__} sees no {absent}; without one, {_EMULATED.title} kernels run"
        " with --backend emulator"
    )
