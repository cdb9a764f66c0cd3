"""hip-python 7.x and 10 behind one face, bound to the HIP runtime that torch has loaded."""

import importlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from f4gemm._errors import LaunchError, MissingDependencyError

# A build from source ends in its commit: libamdhip64.so.7.2.53150-aee46ad448.
_RUNTIME_FILE = re.compile(r"\s(/.*/libamdhip64[^/\s]*\.so[^/\s]*)$", re.MULTILINE)


class Runtime:
    """The binding, and the few places where its versions differ."""

    def __init__(self, hip: ModuleType) -> None:
        self.hip: Any = hip
        # `rocm.bindings` may be installed beside a 7.x, so ask the module that was imported.
        self._package = hip.__name__.rpartition(".")[0]
        self._is_v7 = self._package == "hip"
        # Wrapping these once saves 1 µs of conversions on every launch.
        self.wrap_extra = self._module("_hip_helpers").HipModuleLaunchKernel_extra
        types = self._module("_util.types" if self._is_v7 else "util.types")
        self.no_params = (types.Pointer if self._is_v7 else types.ListOfPointer)(None)
        self.wrap_stream = lru_cache(maxsize=256)(hip.hipStream_t.fromObj)

    def call(self, name: str, *args: object, doing: str) -> Any:
        """The function's output, if it has one. Outputs are undefined after a failure."""
        try:
            error, *outputs = getattr(self.hip, name)(*args)
        except ValueError as unknown_code:
            self.fail(name, unknown_code, doing)
        if error:
            self.fail(name, error, doing)
        return outputs[0] if outputs else None

    def fail(self, name: str, error: Any, doing: str) -> NoReturn:
        """`error` is a hipError_t, or the ValueError raised for a code newer than the binding."""
        with suppress(ValueError):
            self.hip.hipGetLastError()  # or torch would report this error as its own
        cause = error if isinstance(error, ValueError) else f"{error.name} ({error.value})"
        raise LaunchError(f"{name} failed while {doing}: {cause}; `f4gemm doctor` may say why")

    def identify(self, ordinal: int) -> tuple[str, int]:
        """A device's architecture, without feature flags, and its compute units."""
        doing = f"identifying device {ordinal}"
        if self._is_v7:
            properties = self.hip.hipDeviceProp_t()
            self.call("hipGetDeviceProperties", properties, ordinal, doing=doing)
        else:
            properties = self.call("hipGetDeviceProperties", ordinal, doing=doing)
        return os.fsdecode(properties.gcnArchName).split(":")[0], properties.multiProcessorCount

    def open_library(self, path: str | None) -> None:
        """Make the binding's first call, which is when it opens a runtime: `path`, if given."""
        if path is None:
            self.hip.hipGetDeviceCount()
        elif self._is_v7:
            self._module("chip").DLL = os.fsencode(path)
            self.hip.hipGetDeviceCount()
        else:
            paths = self._module("util.paths")
            search: Callable[..., bytes] = paths.get_library_path
            paths.get_library_path = lambda name, *args, **kwargs: (
                os.fsencode(path) if name == "amdhip64" else search(name, *args, **kwargs)
            )
            try:
                self.hip.hipGetDeviceCount()
            finally:
                paths.get_library_path = search

    def _module(self, name: str) -> Any:
        return importlib.import_module(f"{self._package}.{name}")


@cache
def runtime() -> Runtime:
    """Left to itself, hip-python may open the system's runtime beside the one in torch's wheel.

    Streams and memory of one mean nothing to the other, so it is pinned to the copy already mapped.
    """
    try:
        from hip import hip
    except ImportError as error:
        raise MissingDependencyError(
            f"the hip backend needs hip-python ({error}): pip install 'hip-python>=7.0,<11'"
        ) from None
    binding = Runtime(hip)
    try:
        binding.open_library(next(iter(mapped_runtimes()), None))
    except RuntimeError as error:
        raise MissingDependencyError(
            f"no HIP runtime could be loaded ({error}); install a ROCm 7 build of torch, with the "
            "command that PyTorch's Get Started page gives for ROCm"
        ) from None
    if len(mapped := mapped_runtimes()) > 1:
        raise LaunchError(
            f"this process has loaded {len(mapped)} HIP runtimes ({', '.join(mapped)}), and they "
            "cannot share streams; call f4gemm before any other user of hip-python, or point "
            "ROCM_PATH at the ROCm that torch uses"
        )
    return binding


def mapped_runtimes() -> list[str]:
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    return list(dict.fromkeys(_RUNTIME_FILE.findall(maps)))
