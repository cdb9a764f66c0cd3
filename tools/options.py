"""Options that several commands share."""

from collections.abc import Collection
from typing import Annotated, Any, get_args

import typer

from f4gemm.gpus import GPUS, gpu_titles
from f4gemm.launcher.settings import BACKENDS
from f4gemm.plan.config import DenseOp, Op
from f4gemm.plan.experts import MAX_EXPERTS, MAX_TOP_K
from f4gemm.quant.constants import PRECISIONS
from f4gemm.tables.shapes import DEFAULT_OP

_DENSE_OPS = "quant_gemm takes float A, and gemm A as MXFP4."


def one_of(choices: Collection[str], about: str, **settings: Any) -> Any:
    """An option whose value is one of these strings. Typer's own choices would need an Enum."""

    def parse(given: str) -> str:
        if given.lower() not in choices:
            raise typer.BadParameter(f"{given!r} is not one of {', '.join(map(repr, choices))}.")
        return given.lower()

    return typer.Option(parser=parse, metavar=f"[{'|'.join(choices)}]", help=about, **settings)


def arch(about: str) -> Any:
    titled = [f"{gpu.arch} is {gpu.title}." for gpu in GPUS.values() if gpu.title != gpu.arch]
    return one_of(GPUS, " ".join([about, *titled]))


def dense_op(about: str) -> Any:
    return one_of(get_args(DenseOp), f"{_DENSE_OPS} {about}")


def op(about: str) -> Any:
    stacks = "experts is a whole expert layer, and grouped is grouped_linear."
    return one_of(get_args(Op), f"{_DENSE_OPS} {stacks} {about}")


def operation(op: Op | None, experts: int | None, top_k: int | None) -> tuple[Op, int, int]:
    """--op, --experts and --top-k, with their defaults."""
    return op or ("experts" if experts or top_k else DEFAULT_OP), experts or 0, top_k or 0


def precision(about: str) -> Any:
    return one_of(PRECISIONS, about)


M_OPTION = typer.Option("-m", min=1, help="Rows of A: tokens.")
N_OPTION = typer.Option("-n", min=1, help="Rows of B: output features.")
K_OPTION = typer.Option("-k", min=1, help="Columns of both: input features, a multiple of 32.")
EXPERTS_OPTION = typer.Option(
    min=1, max=MAX_EXPERTS, help="Experts. For a layer, N is the intermediate size, K the hidden."
)
TOP_K_OPTION = typer.Option(min=1, max=MAX_TOP_K, help="Experts for each token.")

COLD_MIB = 3072  # rotating over only six times L2 still flatters some kernels by 7%

Repeated = list[Any] | None  # of a Literal type, which Typer refuses inside a list
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Backend = Annotated[
    str,
    one_of(
        BACKENDS,
        f"auto takes a {gpu_titles(' or ')} GPU, or else the emulator.",
        envvar="F4GEMM_BACKEND",
    ),
]
