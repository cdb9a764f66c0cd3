"""One launch: check it as the runtime would, then run its workgroups a batch at a time."""

import math
from collections.abc import Sequence

import numpy as np

from f4gemm._errors import ArgumentError
from f4gemm.emulator.architectures import architecture
from f4gemm.emulator.entry import Dim3, start_waves, waves_per_workgroup
from f4gemm.emulator.faults import EmulationError
from f4gemm.emulator.memory import POISON_BYTE, Buffer, GlobalMemory, LocalMemory, Stats
from f4gemm.emulator.program import load_program
from f4gemm.emulator.scheduler import RandomScheduler, Scheduler
from f4gemm.hsaco.reader import KernelInfo

MAX_LOOPS = 20_000  # a GEMM at K = 2**20 takes about 4,096

_WAVES_PER_BATCH = 128  # more amortise Python better, fewer stay in the CPU's cache
_KERNARG_ADDRESS = 0xF4 << 40  # above any address that Linux gives a process
_KERNARG_ALIGNMENT = 64  # compilers widen the last scalar load within the segment's alignment


def run(
    image: bytes,
    symbol: str,
    kernarg: bytes,
    grid: Dim3,
    block: Dim3,
    lds_bytes: int,
    buffers: Sequence[Buffer],
    *,
    max_loops: int = MAX_LOOPS,
    seed: int | None = None,
) -> Stats:
    """Runs a kernel to its end. `grid` counts workgroups; `lds_bytes` adds to the static LDS.

    With a `seed`, workgroups and waves run in a random order, which is slower.
    """
    code_object, program = load_program(image)
    kernel = code_object.kernel(symbol)
    lds_bytes += kernel.descriptor.lds_bytes
    _check_launch(code_object.target, kernel, grid, block, lds_bytes)
    for buffer in buffers:
        _check_buffer(buffer)

    stats = Stats(workgroups=math.prod(grid))
    arguments = _kernarg_segment(kernel, kernarg)
    memory = GlobalMemory([*buffers, arguments], stats)
    order = np.arange(stats.workgroups)
    if seed is None:
        scheduler = Scheduler(program, symbol, stats, max_loops)
    else:
        rng = np.random.default_rng(seed)
        rng.shuffle(order)
        scheduler = RandomScheduler(program, symbol, stats, max_loops, rng)
    per_batch = _WAVES_PER_BATCH // waves_per_workgroup(block)
    with np.errstate(all="ignore"):  # overflow and NaN are ordinary results here
        for first in range(0, stats.workgroups, per_batch):
            batch = order[first : first + per_batch]
            lds = LocalMemory(batch.size, lds_bytes)
            scheduler.run(start_waves(kernel, arguments, batch, grid, block, memory, lds))
    scheduler.check_global_races(memory)
    del stats.bytes_read[arguments.name], stats.bytes_written[arguments.name]
    return stats


def _check_launch(target: str, kernel: KernelInfo, grid: Dim3, block: Dim3, lds_bytes: int) -> None:
    if min(grid) < 1:
        raise ArgumentError(f"grid={grid} is empty; every dimension must be at least 1")
    most_threads = min(kernel.max_block_size, 1024)
    if min(block) < 1 or math.prod(block) > most_threads:
        raise ArgumentError(
            f"block={block} does not fit: the kernel takes 1 to {most_threads} threads"
        )
    most_lds = architecture(target).lds_bytes
    if not 0 <= lds_bytes <= most_lds:
        raise ArgumentError(f"lds_bytes brings LDS to {lds_bytes} bytes; {target} has {most_lds}")
    if kernel.descriptor.scratch_bytes:
        raise EmulationError(f"{kernel.symbol} spills to scratch memory, which is not modelled")


def _check_buffer(buffer: Buffer) -> None:
    data = buffer.data
    if data.dtype != np.uint8 or data.ndim != 1 or not data.flags.c_contiguous:
        raise ArgumentError(
            f"buffer {buffer.name!r} is {data.dtype} with shape {data.shape} and strides "
            f"{data.strides}; pass a contiguous one-dimensional uint8 array"
        )


def _kernarg_segment(kernel: KernelInfo, kernarg: bytes) -> Buffer:
    """As in HIP, surplus bytes are dropped and missing ones are zero."""
    size = kernel.kernarg_bytes
    segment = bytes(kernarg)[:size].ljust(size, b"\0")
    padding = bytes([POISON_BYTE]) * (-size % _KERNARG_ALIGNMENT)
    return Buffer("kernel arguments", _KERNARG_ADDRESS, np.frombuffer(segment + padding, np.uint8))
