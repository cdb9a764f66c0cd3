"""The HIP driver without a GPU: real hip-python, hip_runtime.c, and the emulator behind it.

    with hip_runtime.use() as runtime:      # or the `hip` fixture
        f4gemm.quant_gemm(...)              # on CPU tensors
        runtime.launches, runtime.loads

Devices 0 and 1 are gfx950s with 256 and 128 compute units; 2 is a gfx942, and 3 a gfx90a.
"""

import atexit
import ctypes
import importlib.util
import shutil
import struct
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from f4gemm import emulator
from f4gemm.launcher.backends import use_driver
from f4gemm.launcher.drivers.emulator import poisoned
from f4gemm.launcher.drivers.hip import HipDriver
from f4gemm.launcher.drivers.hip_runtime import mapped_runtimes
from f4gemm.launcher.drivers.protocol import torch_cpu

LAUNCH_FAILURE = 719  # hipErrorLaunchFailure

_ON_LOAD = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int)
_ON_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int,
    *(ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_size_t),
    *(ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.c_size_t),
)


class Received(NamedTuple):
    """A launch, as it reached the runtime."""

    path: str
    symbol: str
    device: int
    stream: int
    grid: tuple
    block: tuple
    lds_bytes: int
    arguments: bytes


def unavailable():
    """Why the test runtime cannot be used here, or None."""
    if importlib.util.find_spec("hip") is None:
        return "hip-python is not installed"
    if shutil.which("cc") is None:
        return "the test HIP runtime needs a C compiler"
    if mapped_runtimes() and not library.cache_info().currsize:
        return "a real HIP runtime is loaded"
    return None


def build(folder, name="libamdhip64.so.7"):
    path = Path(folder, name)
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-Wall", "-shared", "-fPIC", source, "-o", path], check=True)
    return path


@cache
def library():
    """Mapped as a ROCm wheel of torch maps its own copy: where no search by name would look."""
    folder = tempfile.mkdtemp(prefix="f4gemm-hip-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return ctypes.CDLL(str(build(folder)))


class Runtime:
    """Receives loads and launches. Set `on_load` or `on_launch` to return a HIP error code."""

    def __init__(self):
        self.loads, self.launches = [], []
        self.on_load = lambda path, device: 0
        self.on_launch = self.execute
        self.fault = None  # the emulator's error behind the latest LAUNCH_FAILURE
        self._thread = threading.local()
        self._callbacks = _ON_LOAD(self._loaded), _ON_LAUNCH(self._launched)

    def driver(self, ordinal=0):
        """A new driver, with no modules loaded. Host memory stands in for the device's."""
        torch_device = torch_cpu()._replace(
            ordinal=ordinal,
            current=self.current_device,
            stream=self._current_stream,
            empty=poisoned,
            activate=self.device,
        )
        return HipDriver(torch_device)

    def current_device(self):
        device = ctypes.c_int()
        library().hipGetDevice(ctypes.byref(device))
        return device.value

    @contextmanager
    def device(self, ordinal):
        previous = self.current_device()
        library().hipSetDevice(ordinal)
        try:
            yield
        finally:
            library().hipSetDevice(previous)

    @contextmanager
    def stream(self, number):
        """Makes stream `number` current on every device, for this thread."""
        previous, self._thread.stream = getattr(self._thread, "stream", 0), number
        try:
            yield
        finally:
            self._thread.stream = previous

    @contextmanager
    def capture(self):
        """Yields a list that collects launches in place of running them; `execute` replays one."""
        graph, previous = [], self.on_launch
        self.on_launch = lambda launch: graph.append(launch) or 0
        try:
            yield graph
        finally:
            self.on_launch = previous

    def execute(self, launch):
        """Runs the file on the bytes received. As on a GPU, any mapped memory is within reach."""
        image = Path(launch.path).read_bytes()
        memory = _memory_behind(launch.arguments)
        geometry = launch.grid, launch.block, launch.lds_bytes
        emulator.run(image, launch.symbol, launch.arguments, *geometry, memory)
        return 0

    def _current_stream(self, ordinal):
        number = getattr(self._thread, "stream", 0)
        return number and ordinal << 16 | number

    def _loaded(self, path, device):
        self.loads.append((Path(path.decode()).name, device))
        return self.on_load(path.decode(), device)

    def _launched(self, path, symbol, device, stream, geometry, arguments, size):
        launch = Received(
            *(path.decode(), symbol.decode(), device, stream),
            *(tuple(geometry[:3]), tuple(geometry[3:6]), geometry[6]),
            ctypes.string_at(arguments, size),
        )
        self.launches.append(launch)
        try:
            return self.on_launch(launch)
        except Exception as fault:  # it cannot cross the C frames
            self.fault = fault
            return LAUNCH_FAILURE


@contextmanager
def use():
    """Sends this thread's calls on CPU tensors through the HIP driver, on device 0."""
    runtime = Runtime()
    library().testSetCallbacks(*runtime._callbacks)
    try:
        with use_driver(runtime.driver()):
            yield runtime
    finally:
        library().testSetCallbacks(None, None)


def do_nothing_driver(**changes):
    """A HIP driver whose launches return from C at once. Not for use inside `use`."""
    library()
    return HipDriver(torch_cpu()._replace(**changes))


def _memory_behind(arguments):
    """The writable regions of this process that any 8-byte word of the arguments points into."""
    words = [word for (word,) in struct.iter_unpack("<Q", arguments[: len(arguments) // 8 * 8])]
    regions = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, _ = line.split(b" ", 2)
        if permissions.startswith(b"rw"):
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            if regions and regions[-1][1] == start:
                start = regions.pop()[0]
            regions.append((start, end))
    return [
        emulator.Buffer(
            f"memory at {start:#x}",
            start,
            np.frombuffer((ctypes.c_uint8 * (end - start)).from_address(start), np.uint8),
        )
        for start, end in regions
        if any(start <= word < end for word in words)
    ]
