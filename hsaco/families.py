"""What each family of aiter's objects really does at the edges; see docs/code-objects.md.

Common to all: bias and beta are ignored, the output is bf16, both scale arrays are shuffled, N must
be a multiple of 32, and K is walked in whole steps of 256 with no mask.
"""

from dataclasses import dataclass

K_STEP = 256
N_MULTIPLE = 32
THREADS = 256


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    applies_alpha: bool = False
    splits_k: bool = False  # by bf16 atomics, into an output that must start as zeros
    b_shuffled: bool = True
    guards_rows: bool = True  # else whole tiles of output rows are written, and of A scales read
    guards_columns: bool = True  # else a ragged tile's overhang is stored over the next row
    addresses_per_tile: bool = True  # a tile's rows of A, B and D must be under 4 GiB; else all
    prefetches_blindly: bool = False  # reads past its operands when the last K slice is short

    @property
    def notes(self) -> str:
        """What sets it apart from the general family."""
        traits = {
            "alpha": self.applies_alpha,
            "split-K in bf16": self.splits_k,
            "plain B": not self.b_shuffled,
            "whole tiles of M": not self.guards_rows,
            "whole tiles of N": not self.guards_columns,
            "operands under 4 GiB": not self.addresses_per_tile,
        }
        return ", ".join(trait for trait, holds in traits.items() if holds)


FAMILIES = {
    family.name: family
    for family in (
        Family("general"),
        Family("wide", guards_columns=False),
        Family("split", applies_alpha=True, splits_k=True, guards_columns=False),
        Family(
            "square",
            applies_alpha=True,
            splits_k=True,
            guards_columns=False,
            addresses_per_tile=False,
            prefetches_blindly=True,
        ),
        Family(
            "plain",
            applies_alpha=True,
            b_shuffled=False,
            guards_rows=False,
            guards_columns=False,
            addresses_per_tile=False,
            prefetches_blindly=True,
        ),
    )
}


def unknown_family(*, b_shuffled: bool) -> Family:
    """For a tile that we have never run: every limit of every family. Launch it with alpha 1."""
    return Family(
        "unknown",
        b_shuffled=b_shuffled,
        guards_rows=False,
        guards_columns=False,
        addresses_per_tile=False,
        prefetches_blindly=True,
    )
