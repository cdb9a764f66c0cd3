"""A GPU for the tuner's worker: the test HIP runtime, with a made-up clock and scripted faults."""

import ctypes
import os
import signal
import struct
import time
from pathlib import Path
from typing import NamedTuple

from f4gemm.hsaco.catalog import short_name
from f4gemm.tools.tune import search
from f4gemm.tools.tune.messages import Effort

QUICK = search.Settings(Effort(warmup=0, iters=2, replays=5, cold_bytes=1 << 16), max_candidates=2)


def tune_all(*arguments):
    return list(search.tune(*arguments))


class ScriptedGpu(NamedTuple):
    """An OpenGpu. `script` maps one of aiter's objects to its time, or to how it misbehaves."""

    log: Path  # gets a line for each start and each timing
    script: dict

    def __call__(self):
        from f4gemm.tools.tune.trial import Gpu
        from support import hip_runtime

        _entered.append(hip_runtime.use())
        runtime = _entered[-1].__enter__()
        runtime.on_launch = lambda launch: self._launch(runtime, launch)
        self._note("start")

        def clock(call, copies, min_calls, replays):
            with runtime.capture() as graph:
                for copy in range(copies):
                    call(copy)
            kernel = short_name(graph[-1].symbol)
            if self.script.get(kernel) == "fail in capture":
                raise RuntimeError("operation failed due to a previous error during capture")
            assert len({launch.arguments for launch in graph}) >= copies >= 2, "warm weights"
            self._note(f"{kernel}:{replays}")
            return float(self.script.get(kernel, 50))

        return Gpu(runtime.driver(), "=Test card", clock)

    def _note(self, line):
        with self.log.open("a") as file:
            print(line, file=file)

    def _launch(self, runtime, launch):
        action = self.script.get(short_name(launch.symbol))
        if action == "error":
            return 719
        if action == "kill the tuner":
            os.kill(os.getppid(), signal.SIGKILL)
        if action == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if action in ("hang", "kill the tuner"):
            time.sleep(600)
        if action == "store nothing":
            return 0
        if action == "overwrite B":
            (b,) = struct.unpack_from("<Q", launch.arguments, 0x30)
            ctypes.memset(b, 0x77, 4096)
        return runtime.execute(launch)


_entered = []  # keeps the runtime's callbacks alive
