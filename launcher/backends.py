"""Which driver runs a call, and the cache of bound calls that goes with that choice."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

from f4gemm._errors import ArgumentError
from f4gemm._once import warn_once
from f4gemm.gpus import DEFAULT_ARCH, GPUS, gpu_titles
from f4gemm.launcher import settings
from f4gemm.launcher.cache import CallCache
from f4gemm.launcher.drivers.protocol import Driver


class Scope(threading.local):
    """A backend, with this thread's calls bound to it.

    Bound calls rewrite their argument bytes in place, so threads never share them. That also
    leaves the cache without a lock.
    """

    def __init__(self, backend: str | Driver | None, arch: str = DEFAULT_ARCH) -> None:
        self.backend = backend  # None: F4GEMM_BACKEND decides
        self.arch = arch  # that the emulator is
        self.calls = CallCache()


_DEFAULT = Scope(None)
_EMULATED = tuple(arch for arch, gpu in GPUS.items() if gpu.emulated)
_NAMED = {(name, DEFAULT_ARCH): Scope(name) for name in settings.BACKENDS}
_NAMED |= {("emulator", arch): Scope("emulator", arch) for arch in _EMULATED}
_scope = ContextVar("f4gemm_scope", default=_DEFAULT)
current_scope = _scope.get


def use_backend(name: str, arch: str | None = None) -> AbstractContextManager[None]:
    """Run this thread's calls on `"hip"`, `"cuda"`, `"emulator"`, `"reference"` or `"auto"`.

    Outside the block, and in other threads, `F4GEMM_BACKEND` decides; its default is `"auto"`,
    which follows the tensors' device. `arch` is the emulator's GPU: `"gfx950"` or `"gfx942"`.
    """
    if name not in settings.BACKENDS:
        raise ArgumentError(f"backend is {name!r}; pass one of {', '.join(settings.BACKENDS)}")
    if arch is not None and name != "emulator":
        raise ArgumentError(f"arch is {arch!r}, but only the backend 'emulator' takes one")
    if arch is not None and arch not in _EMULATED:
        raise ArgumentError(f"arch is {arch!r}; pass {' or '.join(map(repr, _EMULATED))}")
    return _entered(_NAMED[name, arch or DEFAULT_ARCH])


def use_driver(driver: Driver) -> AbstractContextManager[None]:
    """Run this thread's calls on one driver, with an empty cache."""
    return _entered(Scope(driver))


def forget_calls() -> None:
    """Drop this thread's bound calls, so that changed tables and settings take effect."""
    for scope in (_DEFAULT, current_scope(), *_NAMED.values()):
        scope.calls.clear()


@contextmanager
def _entered(scope: Scope) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def driver_for(device: torch.device) -> Driver | None:
    """The driver for tensors on `device`; None stands for the reference backend."""
    backend = current_scope().backend or settings.default_backend()
    if backend == "auto":
        backend = native_backend(device)
        if backend == "reference" and device.type not in ("cpu", "meta"):
            warn_once(
                f"f4gemm has kernels for {gpu_titles(' and ')} GPUs, and {device} is none of them: "
                "using the reference backend, which is right but slow"
            )
    if backend == "reference":
        return None
    driver = _open(backend, device, current_scope().arch) if isinstance(backend, str) else backend
    if driver.torch_device.device != device:
        raise ArgumentError(
            f"the tensors are on {device}, but the backend in use runs on "
            f"{driver.torch_device.device}; move them there"
        )
    return driver


@cache
def native_backend(device: torch.device) -> str:
    """The backend that `"auto"` gives tensors on `device`."""
    gpu = GPUS.get(architecture(device))
    return gpu.backend if gpu else "reference"


def architecture(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    gpu: Any = torch.cuda.get_device_properties(device)
    return str(gpu.gcnArchName).split(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}"


_drivers: dict[tuple[str, torch.device, str], Driver] = {}
_opening = threading.Lock()


def _open(backend: str, device: torch.device, arch: str) -> Driver:
    """One driver for each device, since a driver owns the modules loaded there."""
    with _opening:
        if (key := (backend, device, arch)) not in _drivers:
            _drivers[key] = _new_driver(*key)
        return _drivers[key]


def _new_driver(backend: str, device: torch.device, emulated: str) -> Driver:
    if backend == "emulator":
        from f4gemm.launcher.drivers.emulator import EmulatorDriver

        return EmulatorDriver(emulated)
    if native_backend(device) != backend:
        gpu = gpu_titles(" or ", backend)
        raise ArgumentError(
            f"the backend is {backend!r}, which needs tensors on a {gpu} GPU, but they are on "
            f"{device}; move them, or use the backend 'auto', 'reference' or 'emulator'"
        )
    if backend == "hip":
        from f4gemm.launcher.drivers.hip import HipDriver
        from f4gemm.launcher.drivers.protocol import torch_gpu

        return HipDriver(torch_gpu(device.index))
    from f4gemm.launcher.drivers.cuda import CudaDriver

    return CudaDriver(device.index)
