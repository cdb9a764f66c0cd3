"""The process that owns the GPU while tuning.

A kernel that faults or hangs ruins its process, so trials run in a child. The child lives for the
whole run, and is replaced only after such a fault.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any

from f4gemm._errors import Error, LaunchError
from f4gemm.plan.config import Device
from f4gemm.tools.tune.messages import Outcome, Trial

if TYPE_CHECKING:
    from f4gemm.tools.tune.trial import Gpu

_START_SECONDS = 600  # importing torch from a cold network disk

OpenGpu = Callable[[], "Gpu"]  # runs in the child, so it must pickle


def real_gpu(ordinal: int) -> "Gpu":
    """An OpenGpu that can be named without importing torch, which only the child needs."""
    from f4gemm.tools.tune.trial import open_gpu

    return open_gpu(ordinal)


class Worker:
    """The parent's side."""

    def __init__(self, open_gpu: OpenGpu, timeout: float) -> None:
        self._open_gpu, self._timeout = open_gpu, timeout
        self._child: tuple[multiprocessing.process.BaseProcess, Connection] | None = None
        self.device, self.card = self._start()

    def run(self, trial: Trial) -> Outcome:
        if not self._child:
            self._start()
        try:
            outcome: Outcome
            outcome, healthy = self._ask(trial, self._timeout)
        except LaunchError as error:
            outcome, healthy = Outcome("failed", detail=str(error)), False
        if not healthy:
            self.close()
        return outcome

    def close(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            process.kill()
            process.join()
            pipe.close()

    def _start(self) -> tuple[Device, str]:
        context = multiprocessing.get_context("spawn")  # a GPU context does not survive fork
        pipe, far_end = context.Pipe()
        process = context.Process(target=_serve, args=(far_end, self._open_gpu), daemon=True)
        process.start()
        far_end.close()
        self._child = process, pipe
        try:
            hello: tuple[Device, str] | Error = self._ask(None, _START_SECONDS)
            if isinstance(hello, Error):
                raise hello
        except BaseException:
            self.close()
            raise
        return hello

    def _ask(self, trial: Trial | None, timeout: float) -> Any:
        assert self._child
        process, pipe = self._child
        try:
            if trial:
                pipe.send(trial)
            if not pipe.poll(timeout):
                raise LaunchError(f"no answer from the GPU in {timeout:g} s")
            return pipe.recv()
        except (EOFError, OSError):
            process.join(timeout=5)
            raise LaunchError(f"the GPU process ended with status {process.exitcode}") from None


def _serve(pipe: Connection, open_gpu: OpenGpu) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is no fault of the candidate's
    threading.Thread(target=_end_with_parent, daemon=True).start()
    from f4gemm.tools.tune.trial import Bench

    try:
        gpu = open_gpu()
        bench = Bench(gpu)
    except Error as error:
        pipe.send(error)
        return
    except RuntimeError as error:  # how torch reports a GPU that is full, busy or broken
        pipe.send(LaunchError(f"torch cannot use the GPU: {error}"))
        return
    pipe.send((gpu.driver.device, gpu.card))
    while True:
        try:
            trial = pipe.recv()
        except (EOFError, OSError):
            os._exit(0)
        outcome = bench.run(trial)
        pipe.send((outcome, outcome.status != "failed" or bench.is_healthy()))


def _end_with_parent() -> None:
    """Even from inside a kernel that hangs, which would otherwise hold the GPU for ever."""
    parent = multiprocessing.parent_process()
    assert parent
    wait([parent.sentinel])
    os._exit(0)
