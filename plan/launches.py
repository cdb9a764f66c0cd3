"""A Plan: code, argument values and grids. Immutable, printable, and built without a GPU.

Two things are left to each call: its addresses, and its M.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from f4gemm.plan.config import Config

Dim3 = tuple[int, int, int]
OfM = Callable[[int], int]  # a number that follows the call's M
Grid = Callable[[int], Dim3]  # likewise. An M that gives no workgroups skips the launch.

M: OfM = operator.index  # the call's M itself


class Pointer(NamedTuple):
    """One of the Plan's buffers or scratch regions, plus bytes."""

    buffer: str
    offset: int = 0


Args = Mapping[str, int | float | Pointer | OfM]


class Rows(NamedTuple):
    """A matrix as a kernel takes it: its first byte, and the bytes from one row to the next."""

    pointer: Pointer
    stride: int

    def from_row(self, row: int) -> "Rows":
        buffer, offset = self.pointer
        return Rows(Pointer(buffer, offset + row * self.stride), self.stride)

    def named(self, name: str) -> Args:
        return {name: self.pointer, f"{name}_stride": self.stride}


class Field(NamedTuple):
    """One kernel argument; `code` is its `struct` format character."""

    name: str
    offset: int
    code: str


class ArgLayout(NamedTuple):
    """A kernel's argument block. Bytes of fields that a launch does not name are zero."""

    fields: tuple[Field, ...]
    size: int


class Kernel(Protocol):
    """Something loadable. Hashable, since drivers cache a module per kernel and device."""

    @property
    def symbol(self) -> str: ...

    def image(self) -> bytes:
        """The code object or cubin. May read a file or compile, so planning never calls it."""
        ...


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: Kernel
    layout: ArgLayout
    args: Args
    grid: Grid
    block: Dim3
    lds_bytes: int = 0  # dynamic only, as the launch call takes it
    starts_early: bool = False  # may begin before the previous kernel ends, and waits itself
    only_behind_ours: bool = False  # in a graph, `starts_early` only behind an f4gemm kernel
    cluster: int = 1  # blocks along x that run together and share their shared memory
    most_shared: bool = False  # prefers a multiprocessor divided for the most shared memory

    def args_at(self, m: int) -> dict[str, int | float | Pointer]:
        return {name: value(m) if callable(value) else value for name, value in self.args.items()}


class Buffer(NamedTuple):
    """Memory that the caller provides."""

    size: OfM  # from its first byte to its last
    writable: bool = False


class Region(NamedTuple):
    """A part of the scratch memory, which is uninitialized."""

    offset: int
    size: int


@dataclass(frozen=True, slots=True)
class Plan:
    """Launches in stream order, for any M in `batch`."""

    config: Config
    batch: range
    buffers: Mapping[str, Buffer]
    scratch: Mapping[str, Region]
    launches: tuple[Launch, ...]

    @property
    def scratch_bytes(self) -> int:
        return max(map(sum, self.scratch.values()), default=0)

    def outline(self) -> list[object]:
        """What runs, apart from sizes and addresses."""
        shape = operator.attrgetter("kernel", "block", "lds_bytes", "cluster", "most_shared")
        return [self.config, *map(shape, self.launches)]

    def size_of(self, name: str, m: int) -> int:
        """Of a buffer or a region."""
        return self.scratch[name].size if name in self.scratch else self.buffers[name].size(m)

    def launches_at(self, m: int) -> list[Launch]:
        return [launch for launch in self.launches if all(launch.grid(m))]
