"""AMD GPUs through hip-python: hipModuleLoad, hipModuleGetFunction, hipModuleLaunchKernel."""

import ctypes
import os
import threading
from pathlib import Path
from typing import Any, Protocol, cast

from f4gemm._errors import ArgumentError, LaunchError
from f4gemm.gpus import GPUS, gpu_titles
from f4gemm.launcher.drivers.hip_runtime import runtime
from f4gemm.launcher.drivers.protocol import Arguments, Enqueue, TorchDevice
from f4gemm.plan.config import Device
from f4gemm.plan.launches import Dim3, Kernel, Launch, Plan

_MAX_GRID_YZ = 65535


class _File(Kernel, Protocol):
    """Every AMD kernel is a file, aiter's or ours."""

    @property
    def path(self) -> Path: ...


class _Extra(ctypes.Structure):
    """hipModuleLaunchKernel's `extra` array, followed by the size that it points to."""

    _fields_ = (("words", ctypes.c_void_p * 5), ("size", ctypes.c_size_t))

    def __init__(self, arguments: Arguments, size: int) -> None:
        super().__init__(size=size)
        self.arguments = arguments  # kept alive, since only its address is stored
        size_at = ctypes.addressof(self) + _Extra.size.offset
        # HIP_LAUNCH_PARAM_BUFFER_POINTER, _BUFFER_SIZE and _END, which must come in this order.
        self.words[:] = 1, ctypes.addressof(arguments), 2, size_at, 3


class HipDriver:
    def __init__(self, torch_device: TorchDevice) -> None:
        self.torch_device = torch_device
        self._runtime = runtime()
        arch, compute_units = self._runtime.identify(torch_device.ordinal)
        if arch not in GPUS:
            raise ArgumentError(
                f"device {torch_device.ordinal} is a {arch}, and the hip backend needs a "
                f"{gpu_titles(' or ', 'hip')}; use the backend 'reference'"
            )
        self.device = Device(arch, compute_units)
        # Modules belong to one device, and are never unloaded: graphs may still refer to them.
        self._functions: dict[Kernel, Any] = {}
        self._loading = threading.Lock()

    def prepare(self, plan: Plan, launch: Launch, arguments: Arguments) -> Enqueue:
        largest, (bx, by, bz) = launch.grid(plan.batch[-1]), launch.block
        symbol, lds_bytes = launch.kernel.symbol, launch.lds_bytes
        # HIP multiplies grid by block in 32 bits, and under capture it checks no limit at all.
        if largest[0] * bx >= 1 << 32 or max(largest[1:]) > _MAX_GRID_YZ:
            raise LaunchError(f"{symbol} needs a grid of {largest}, past HIP's limits")
        function = self._function(launch.kernel)
        storage = _Extra(arguments, launch.layout.size)
        extra = self._runtime.wrap_extra(ctypes.addressof(storage))
        launch_kernel, no_params = self._runtime.hip.hipModuleLaunchKernel, self._runtime.no_params
        wrap_stream, fail = self._runtime.wrap_stream, self._runtime.fail

        def enqueue(_m: int, grid: Dim3, stream: int, _alive: object = storage) -> None:
            x, y, z = grid
            try:
                (error,) = launch_kernel(
                    function, x, y, z, bx, by, bz, lds_bytes, wrap_stream(stream), no_params, extra
                )
            except ValueError as unknown_code:
                error = unknown_code
            if error:
                fail("hipModuleLaunchKernel", error, f"launching {symbol}")

        return enqueue

    def _function(self, kernel: Kernel) -> Any:
        with self._loading:
            if kernel not in self._functions:
                kernel.image()  # the file exists, and holds the bytes that were planned for
                path = cast(_File, kernel).path
                call, doing = self._runtime.call, f"loading {str(path)!r}"
                module = call("hipModuleLoad", os.fsencode(path), doing=doing)
                symbol = kernel.symbol.encode()
                self._functions[kernel] = call("hipModuleGetFunction", module, symbol, doing=doing)
            return self._functions[kernel]
