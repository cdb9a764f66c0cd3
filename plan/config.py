"""What a table row or a cost model decides, and the device that it decides for."""

from typing import Literal, NamedTuple, get_args

DenseOp = Literal["quant_gemm", "gemm"]
StackOp = Literal["experts", "grouped"]  # these have a number of experts and a top-k
Op = Literal[DenseOp, StackOp]
STACK_OPS: tuple[Op, ...] = get_args(StackOp)


class Config(NamedTuple):
    """A kernel, by its short name, and the number of slices that K is cut into."""

    kernel: str
    splits: int = 1

    def __str__(self) -> str:
        return self.kernel + (f" in {self.splits} splits" if self.splits > 1 else "")

    @property
    def log2_splits(self) -> int:
        """aiter's `splitK`: the power of two that holds `splits`."""
        return (self.splits - 1).bit_length()


class Device(NamedTuple):
    """All that planning may know of a GPU."""

    arch: str
    compute_units: int
