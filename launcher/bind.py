"""A Plan and a driver become a function of M and addresses: the end of the hot path."""

import ctypes
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial

import torch

from f4gemm.launcher.drivers.protocol import Arguments, Driver
from f4gemm.plan.launches import Buffer, Dim3, Launch, Plan, Pointer
from f4gemm.quant.constants import round_up

Run = Callable[[int, tuple[int, ...]], None]


def bind(plan: Plan, driver: Driver, names: Sequence[str] | None = None) -> Run:
    """Load the plan's kernels and pack their arguments, leaving only M and pointers to each call.

    The result takes an M of `plan.batch` and an address for each of `names`, which by default are
    the plan's buffers. It rewrites its argument bytes in place, so it belongs to one thread.
    """
    _, ordinal, _, current_stream, empty, activate = driver.torch_device
    places = {name: (position, 0) for position, name in enumerate(names or plan.buffers)}
    places |= {name: (-1, region.offset) for name, region in plan.scratch.items()}
    pointers, sizes, steps = [], [], []
    with activate(ordinal):
        packed = None
        for launch in plan.launches:
            # A launch copies its arguments, so equal ones share their bytes and their patches.
            if packed != (launch.layout, launch.args):
                packed = launch.layout, launch.args
                arguments = (ctypes.c_char * round_up(launch.layout.size, 8))()
                words = memoryview(arguments).cast("B").cast("Q")
                for name, offset, write in _writers(launch, arguments):
                    if isinstance(value := launch.args[name], Pointer):
                        position, start = places[value.buffer]
                        pointers.append((words, offset // 8, position, start + value.offset))
                    elif callable(value):
                        sizes.append((write, value))
                    else:
                        write(value)
            steps.append((launch.grid, driver.prepare(plan, launch, arguments)))
    grids: list[Dim3] = [(0, 0, 0)] * len(steps)
    enqueues = [(index, enqueue) for index, (_, enqueue) in enumerate(steps)]
    regrids = [(index, grid) for index, (grid, _) in enumerate(steps)]
    scratch_shape, uint8, last_m = (plan.scratch_bytes,) if plan.scratch else None, torch.uint8, 0

    def run(m: int, addresses: tuple[int, ...]) -> None:
        nonlocal last_m
        if m != last_m:
            last_m = 0  # until all is patched, in case of an interrupt
            for write, size in sizes:
                write(size(m))
            for index, grid_of in regrids:
                grids[index] = grid_of(m)
            last_m = m
        if scratch_shape:
            # Freed on return: torch hands it only to later work on the same stream.
            scratch = empty(scratch_shape, (1,), uint8)
            addresses += (scratch.data_ptr(),)
        for words, word, position, offset in pointers:
            words[word] = addresses[position] + offset
        stream = current_stream(ordinal)
        for index, enqueue in enqueues:
            if 0 not in (grid := grids[index]):
                enqueue(m, grid, stream)

    return run


def overlap_test(
    buffers: Mapping[str, Buffer], names: Sequence[str], written: str = "out"
) -> Callable[[int, Sequence[int]], bool]:
    """Whether `written` overlaps an input, from the arguments of a `Run` and without a tensor."""
    place = names.index(written)
    inputs = [(names.index(name), each.size) for name, each in buffers.items() if not each.writable]

    @lru_cache(maxsize=1)
    def sizes(m: int) -> tuple[int, list[tuple[int, int]]]:
        return buffers[written].size(m), [(position, size(m)) for position, size in inputs]

    def overlaps(m: int, addresses: Sequence[int]) -> bool:
        start, (length, read) = addresses[place], sizes(m)
        end = start + length
        for position, size in read:
            if (first := addresses[position]) < end and start < first + size:
                return True
        return False

    return overlaps


def _writers(
    launch: Launch, arguments: Arguments
) -> Iterator[tuple[str, int, Callable[[float], None]]]:
    """Each argument that the launch names: its offset, and what stores a value there."""
    fields = {field.name: field for field in launch.layout.fields}
    for name in launch.args:
        _, offset, code = fields[name]
        yield name, offset, partial(struct.Struct("<" + code).pack_into, arguments, offset)
