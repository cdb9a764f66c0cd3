"""CUDA source to a Hopper cubin, through NVRTC."""

import functools
from collections.abc import Mapping
from typing import Any

from f4gemm._errors import LaunchError, MissingDependencyError

FLAGS = ("--gpu-architecture=sm_90a", "--std=c++17", "-default-device")


@functools.cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except ImportError as error:
        raise MissingDependencyError(
            "Hopper needs cuda-bindings: pip install cuda-bindings (f4gemm's `cuda` extra)"
        ) from error
    except RuntimeError as error:
        raise MissingDependencyError(
            f"libnvrtc did not load ({error}). torch's CUDA wheels bring it; "
            "otherwise pip install nvidia-cuda-nvrtc-cu12 for a CUDA 12 driver, or "
            "nvidia-cuda-nvrtc for CUDA 13, with cuda-bindings of the same major version"
        ) from error
    return nvrtc


def version() -> str:
    _, major, minor = _bindings().nvrtcVersion()
    return f"{major}.{minor}"


def compile_cubin(
    name: str, files: Mapping[str, str], flags: tuple[str, ...] = FLAGS
) -> tuple[bytes, str]:
    """The cubin of `files[name]`, which may include the other files, and the compiler's log."""
    nvrtc = _bindings()
    texts, names = [text.encode() for text in files.values()], [key.encode() for key in files]
    status, program = nvrtc.nvrtcCreateProgram(
        files[name].encode(), name.encode(), len(files), texts, names
    )
    if status:
        raise LaunchError(f"NVRTC could not take {name}: {status.name}")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        raw_log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, raw_log)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise LaunchError(f"NVRTC {version()} failed on {name}: {status.name}\n{log}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
