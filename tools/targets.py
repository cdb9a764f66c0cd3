"""Where a command's kernels run: a GPU if there is a fitting one, or else the emulator."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from f4gemm._errors import ArgumentError, LaunchError
from f4gemm.launcher.backends import driver_for, native_backend, use_backend, use_driver
from f4gemm.launcher.drivers.protocol import Driver
from f4gemm.plan.launches import Arch

_GPU_BACKENDS: dict[Arch, str] = {"gfx950": "hip", "sm90": "cuda"}
_GPU_NAMES = {"hip": "gfx950 GPU", "cuda": "Hopper GPU"}
_CPU = torch.device("cpu")


class Target(NamedTuple):
    backend: str
    device: torch.device
    description: str

    def free_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    @contextmanager
    def entered(self) -> Iterator[Driver | None]:
        """Calls in the block run here. Yields the driver; None is the reference backend."""
        if self.backend == "emulator":
            from f4gemm.launcher.drivers.emulator import EmulatorDriver

            scope = use_driver(EmulatorDriver())
        else:
            scope = use_backend(self.backend)
        try:
            with scope:
                yield driver_for(self.device)
        except RuntimeError as error:  # how torch reports a GPU fault or a failed allocation
            raise LaunchError(f"{self.description}: {str(error).strip()}") from error


def choose_target(backend: str, arch: Arch | None = None) -> Target:
    """`arch` is that of a kernel that the user named."""
    if arch is not None and backend not in _able_to_run(arch):
        raise ArgumentError(
            f"--backend {backend} cannot run a {arch} kernel; pass one of"
            f" {', '.join(_able_to_run(arch))}, or name no kernel"
        )
    if backend == "reference":
        return Target(backend, _CPU, "plain torch on the CPU")
    if backend == "emulator":
        return Target(backend, _CPU, "gfx950 emulator on the CPU")
    wanted = [backend] if backend != "auto" else [_GPU_BACKENDS[arch]] if arch else [*_GPU_NAMES]
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        if (native := native_backend(device)) in wanted:
            return Target(native, device, f"{torch.cuda.get_device_name(device)} ({device})")
    absent = " or ".join(_GPU_NAMES[name] for name in wanted)
    if backend == "auto" and arch != "sm90":
        return Target("emulator", _CPU, f"gfx950 emulator on the CPU, as torch sees no {absent}")
    raise LaunchError(
        f"torch {torch.__version__} sees no {absent}; without one, gfx950 kernels run with"
        " --backend emulator"
    )


def _able_to_run(arch: Arch) -> tuple[str, ...]:
    return ("auto", _GPU_BACKENDS[arch], *(["emulator"] if arch == "gfx950" else []))
