"""A Plan: code, argument values and grids. Immutable, printable, and built without a GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from f4gemm.plan.config import Config

Arch = Literal["gfx950", "sm90"]
Buffer = Literal["a", "a_scale", "b", "b_scale", "bias", "out", "out_scale", "scratch"]
Dim3 = tuple[int, int, int]


class Device(NamedTuple):
    """All that planning may know of a GPU."""

    arch: Arch
    compute_units: int


# What planning assumes when there is no GPU: MI350X and MI355X; H100 SXM and H200.
DEVICES: dict[Arch, Device] = {"gfx950": Device("gfx950", 256), "sm90": Device("sm90", 132)}


class Pointer(NamedTuple):
    """An address that is known only at the call: one of its buffers, plus bytes."""

    buffer: Buffer
    offset: int = 0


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
    args: Mapping[str, int | float | Pointer]
    grid: Dim3
    block: Dim3
    lds_bytes: int = 0  # dynamic only, as the launch call takes it
    starts_early: bool = False  # sm90: may begin before the previous kernel ends, and waits itself
    cluster: int = 1  # sm90: blocks along x that run together and share their shared memory


@dataclass(frozen=True, slots=True)
class Plan:
    """Launches in stream order. Scratch starts as garbage and is aligned to 256 bytes."""

    arch: Arch
    config: Config
    launches: tuple[Launch, ...]
    scratch_bytes: int = 0
