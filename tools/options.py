"""Options that several commands share."""

from enum import Enum
from typing import TYPE_CHECKING, Annotated

import typer

from f4gemm.gpus import GPUS
from f4gemm.quant import constants

if TYPE_CHECKING:
    Arch = Enum
else:
    Arch = Enum("Arch", {arch: arch for arch in GPUS}, type=str)


class Operation(str, Enum):
    quant_gemm = "quant_gemm"
    gemm = "gemm"


class Precision(str, Enum):
    w4a4 = "w4a4"
    w4a8 = "w4a8"
    w4a16 = "w4a16"


class Backend(str, Enum):
    auto = "auto"
    hip = "hip"
    cuda = "cuda"
    emulator = "emulator"
    reference = "reference"


def precisions(given: list[Precision] | None) -> list[constants.Precision]:
    return list(dict.fromkeys(each.value for each in given or ()))


M_OPTION = typer.Option("-m", min=1, help="Rows of A: tokens.")
N_OPTION = typer.Option("-n", min=1, help="Rows of B: output features.")
K_OPTION = typer.Option("-k", min=1, help="Columns of both: input features, a multiple of 32.")

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Op = Annotated[
    Operation,
    typer.Option(help="quant_gemm quantizes float A first; gemm takes A already quantized."),
]
ChosenBackend = Annotated[
    Backend,
    typer.Option(
        envvar="F4GEMM_BACKEND",
        case_sensitive=False,
        help="auto takes a gfx950 or Hopper GPU, or else the emulator.",
    ),
]
