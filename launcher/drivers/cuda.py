"""The CUDA driver: Hopper launches through cuda-bindings, in the context that torch uses."""

import ctypes
import threading
from typing import Any

import torch

from f4gemm._errors import LaunchError, MissingDependencyError
from f4gemm.launcher.drivers.protocol import Arguments, Enqueue, torch_gpu
from f4gemm.plan.config import Device
from f4gemm.plan.launches import Dim3, Kernel, Launch, Plan


class CudaDriver:
    def __init__(self, ordinal: int) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise MissingDependencyError(
                "Hopper needs cuda-bindings: pip install cuda-bindings (f4gemm's `cuda` extra)"
            ) from error
        self._cu = cu = driver
        self._call(cu.cuInit, 0)
        handle = self._call(cu.cuDeviceGet, ordinal)
        self._handle = int(handle)
        self._context = self._call(cu.cuDevicePrimaryCtxRetain, handle)
        attribute = cu.CUdevice_attribute
        major, minor, units, self._shared_limit = (
            self._call(cu.cuDeviceGetAttribute, which, handle)
            for which in (
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )
        )
        # cuda-bindings would convert the same arguments anew for each launch, at 0.4 µs.
        self._launch_kernel = ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx
        self.device = Device(f"sm{major}{minor}", units)
        self.torch_device = torch_gpu(ordinal)
        self._functions: dict[tuple[Kernel, bool], Any] = {}
        self._loading = threading.Lock()

    def prepare(self, plan: Plan, launch: Launch, arguments: Arguments) -> Enqueue:
        cu = self._cu
        # A thread that has made no CUDA runtime call yet has no context. One that has its own on
        # this device, such as a green context, keeps it.
        status, current = cu.cuCtxGetDevice()
        if status or int(current) != self._handle:
            self._call(cu.cuCtxSetCurrent, self._context)
        function, config = self._function(launch), self._config(launch)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(arguments))
        config_at, function_at, parameters_at = map(
            ctypes.c_void_p.from_param,
            (config.getPtr(), int(function), ctypes.addressof(parameters)),
        )
        launch_kernel, last_grid, last_stream = self._launch_kernel, (0, 0, 0), 0
        may_wait, waits = launch.starts_early and launch.only_behind_ours, False
        attributes, is_capturing = config.numAttrs, torch.cuda.is_current_stream_capturing

        def enqueue(
            _m: int, grid: Dim3, stream: int, _alive: object = (parameters, arguments)
        ) -> None:
            nonlocal last_grid, last_stream, waits
            # The default stream is never captured.
            if may_wait and (waits or (stream and is_capturing())):
                waits = is_capturing() and not self._follows_ours(stream)
                config.numAttrs = attributes - waits
            if grid is not last_grid:
                config.gridDimX, config.gridDimY, config.gridDimZ = grid
                last_grid = grid
            if stream != last_stream:
                config.hStream = last_stream = stream
            if status := launch_kernel(config_at, function_at, parameters_at, None):
                raise self._error(f"launching {launch.kernel.symbol}", cu.CUresult(status))

        return enqueue

    def _follows_ours(self, stream: int) -> bool:
        """Whether the graph that `stream` is capturing ends in a kernel of ours."""
        cu = self._cu
        status, _, _, _, nodes, *_ = cu.cuStreamGetCaptureInfo(stream)
        if status or len(nodes) != 1:
            return False
        status, kernel = cu.cuGraphKernelNodeGetParams(nodes[0])  # fails for a copy, say
        return not status and int(kernel.func) in map(int, tuple(self._functions.values()))

    def _config(self, launch: Launch) -> Any:
        """The early start is the last attribute, so that a shorter count leaves it out."""
        cu, attributes = self._cu, []
        if launch.cluster > 1:
            cluster = cu.CUlaunchAttribute()
            cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = cluster.value.clusterDim
            size.x, size.y, size.z = launch.cluster, 1, 1
            attributes.append(cluster)
        if launch.starts_early:
            early = cu.CUlaunchAttribute()
            early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            attributes.append(early)
        config = cu.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
        config.sharedMemBytes = launch.lds_bytes
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def _function(self, launch: Launch) -> Any:
        """Loaded once, and never unloaded: a captured graph may hold it for ever."""
        key = kernel, most_shared = launch.kernel, launch.most_shared
        if key not in self._functions:
            image = kernel.image()  # outside the lock, since it may compile
            with self._loading:
                if key not in self._functions:
                    # Into the primary context, which outlives the green ones that share it.
                    self._call(self._cu.cuCtxPushCurrent, self._context)
                    try:
                        self._functions[key] = self._load(image, kernel.symbol, most_shared)
                    finally:
                        self._cu.cuCtxPopCurrent()
        return self._functions[key]

    def _load(self, image: bytes, symbol: str, most_shared: bool) -> Any:
        cu, attribute = self._cu, self._cu.CUfunction_attribute
        module = self._call(cu.cuModuleLoadData, image)
        function = self._call(cu.cuModuleGetFunction, module, symbol.encode())
        static = self._call(
            cu.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
        )
        dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call(cu.cuFuncSetAttribute, function, dynamic, self._shared_limit - static)
        if most_shared:
            carveout = attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            self._call(cu.cuFuncSetAttribute, function, carveout, 100)
        return function

    def _call(self, function: Any, *arguments: object) -> Any:
        status, *results = function(*arguments)
        if status:
            raise self._error(function.__name__, status)
        return results[0] if results else None

    def _error(self, action: str, status: Any) -> LaunchError:
        text = self._cu.cuGetErrorString(status)[1] or b"no description"
        message = f"{action} failed with {status.name}: {text.decode()}"
        return LaunchError(message + (self._version_gap() if action == "cuModuleLoadData" else ""))

    def _version_gap(self) -> str:
        """A driver loads no code from a compiler of a later major version."""
        from cuda.bindings import nvrtc

        major, rest = divmod(self._cu.cuDriverGetVersion()[1], 1000)
        _, compiler, compiler_minor = nvrtc.nvrtcVersion()
        if compiler <= major:
            return ""
        package = "nvidia-cuda-nvrtc-cu12" if major == 12 else f"'nvidia-cuda-nvrtc=={major}.*'"
        return (
            f". The kernel is from NVRTC {compiler}.{compiler_minor}, but the driver supports only "
            f"CUDA {major}.{rest // 10}; update it, or: "
            f"pip install 'cuda-bindings=={major}.*' {package}"
        )
