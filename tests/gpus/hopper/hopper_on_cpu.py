"""A driver that runs sm90 Plans without a GPU: g++ compiles the kernels against hopper_on_cpu.h."""

import ctypes
import platform
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from f4gemm._errors import LaunchError
from f4gemm.launcher.drivers.emulator import poisoned
from f4gemm.launcher.drivers.protocol import torch_cpu
from f4gemm.plan.config import Device
from f4gemm.plan.launches import Pointer

_MAIN = """
#include "{source}.cu"
static Args given;
extern "C" __attribute__((visibility("default")))
const char* launch(const Args* args, const unsigned* shape, const u64* ranges) {{
  given = *args, buffers = ranges, body = [] {{ {symbol}(given); }};
  return run_grid({{shape[0], shape[1]}}, shape[2], shape[3], shape[4]);
}}
"""
_FLAGS = (
    "-std=c++17 -O1 -w -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -U_FORTIFY_SOURCE"
)


def unavailable():
    """Why the kernels cannot be run on this CPU, or None."""
    if platform.system() != "Linux" or shutil.which("g++") is None:
        return "running the Hopper kernels on a CPU needs Linux and g++"
    version = subprocess.run(["g++", "-dumpversion"], capture_output=True, text=True).stdout
    return None if int(version.split(".")[0]) >= 12 else "_Float16 needs g++ 12"


class Driver:
    """Has few multiprocessors, so that small shapes make blocks take several tiles."""

    device = Device("sm90", 4)
    torch_device = torch_cpu()._replace(empty=poisoned)

    def prepare(self, plan, launch, arguments):
        function = _compiled(launch.kernel)
        offsets = {field.name: field.offset for field in launch.layout.fields}
        pointers = {name: p for name, p in launch.args.items() if isinstance(p, Pointer)}

        def enqueue(m, grid, stream):
            geometry = (*grid[:2], launch.block[0], launch.lds_bytes, launch.cluster)
            ranges = []
            for name, pointer in pointers.items():
                start = ctypes.c_uint64.from_buffer(arguments, offsets[name]).value - pointer.offset
                ranges += start, start + plan.size_of(pointer.buffer, m)
            bounds = (ctypes.c_uint64 * (len(ranges) + 1))(*ranges)
            if fault := function(arguments, (ctypes.c_uint * 5)(*geometry), bounds):
                raise LaunchError(f"{launch.kernel.symbol}: {fault.decode()}")

        return enqueue


@cache
def _compiled(program):
    files = program.files() | {
        "ptx.cuh": Path(__file__).with_suffix(".h").read_text(),
        "async.cuh": "",
        "wgmma_instruction.cuh": "",
    }
    files["main.cpp"] = _MAIN.format(source=program.source, symbol=program.symbol)
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            text = re.sub(r"extern __shared__ .* shared\[\]", "u8* shared = dynamic_shared()", text)
            Path(folder, name).write_text(text)
        subprocess.run(["g++", *_FLAGS.split(), "main.cpp", "-o", "k.so"], cwd=folder, check=True)
        function = ctypes.CDLL(f"{folder}/k.so").launch
    function.restype = ctypes.c_char_p
    return function
