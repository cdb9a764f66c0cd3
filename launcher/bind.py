"""A Plan and a driver become a function of addresses: the end of the hot path."""

import ctypes
import struct
from collections.abc import Callable, Mapping
from typing import get_args

import torch

from f4gemm.launcher.drivers.protocol import Arguments, Driver
from f4gemm.plan.launches import Buffer, Launch, Plan, Pointer
from f4gemm.quant.constants import round_up

# Takes the addresses of a, a_scale, b, b_scale, bias, out and out_scale; 0 for those unused.
Run = Callable[[int, int, int, int, int, int, int], None]

_POSITION = {buffer: position for position, buffer in enumerate(get_args(Buffer))}


def bind(plan: Plan, driver: Driver, extents: Mapping[Buffer, int]) -> Run:
    """Load the plan's kernels and pack their arguments, leaving only pointers to each call.

    The result rewrites its argument bytes in place, so it belongs to the calling thread.
    """
    _, ordinal, _, current_stream, empty, activate = driver.torch_device
    extents = {**extents, "scratch": plan.scratch_bytes}
    patches, enqueues = [], []
    with activate(ordinal):
        packed = None
        for launch in plan.launches:
            # A launch copies its arguments, so equal ones share their bytes and their patches.
            if packed != (launch.layout, launch.args):
                packed = launch.layout, launch.args
                arguments, pointers = _pack(launch)
                words = memoryview(arguments).cast("B").cast("Q")
                patches += [(words, word, _POSITION[p.buffer], p.offset) for word, p in pointers]
            enqueues.append(driver.prepare(launch, arguments, extents))
    scratch_shape = (plan.scratch_bytes,) if plan.scratch_bytes else None
    uint8 = torch.uint8

    def run(
        a: int, a_scale: int, b: int, b_scale: int, bias: int, out: int, out_scale: int
    ) -> None:
        if scratch_shape:
            # Freed on return: torch hands it only to later work on the same stream.
            scratch = empty(scratch_shape, (1,), uint8)
            addresses = (a, a_scale, b, b_scale, bias, out, out_scale, scratch.data_ptr())
        else:
            addresses = (a, a_scale, b, b_scale, bias, out, out_scale, 0)
        for words, word, position, offset in patches:
            words[word] = addresses[position] + offset
        stream = current_stream(ordinal)
        for enqueue in enqueues:
            enqueue(stream)

    return run


def _pack(launch: Launch) -> tuple[Arguments, list[tuple[int, Pointer]]]:
    """The argument bytes, in whole 8-byte words, and the word that each pointer goes to."""
    arguments = (ctypes.c_char * round_up(launch.layout.size, 8))()
    fields = {field.name: field for field in launch.layout.fields}
    pointers = []
    for name, value in launch.args.items():
        _, offset, code = fields[name]
        if isinstance(value, Pointer):
            pointers.append((offset // 8, value))
        else:
            struct.pack_into("<" + code, arguments, offset, value)
    return arguments, pointers
