"""`f4gemm launch`. Whatever needs torch is imported once the arguments are known to be sound."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, get_args

import typer

from f4gemm._errors import ArgumentError
from f4gemm._files import check_apart, check_writable
from f4gemm.gpus import GPUS
from f4gemm.launcher.explanation import describe
from f4gemm.plan.config import DenseOp
from f4gemm.plan.gpu import Gpu
from f4gemm.quant.constants import Precision, Rounding
from f4gemm.tools import kernel_names, options, output
from f4gemm.tools.explain import print_choice

if TYPE_CHECKING:
    from f4gemm.launcher.drivers.protocol import Driver
    from f4gemm.tools.checked_gemm import Checked

_EMULATED_PRODUCTS_PER_SECOND = 1e9  # roughly, on one core
_WORTH_A_NOTE_SECONDS = 20


class Named(NamedTuple):
    kernel: str | None = None
    gpu: Gpu | None = None
    b_shuffled: bool = True
    precision: Precision = "w4a4"  # its first


def _file(name: str, what: str) -> Any:
    return typer.Option(name, metavar="FILE", help=what)


def command(
    name: Annotated[
        str | None,
        typer.Argument(help="A kernel from `f4gemm list`, or a .co file. Default: the selector's."),
    ] = None,
    m: Annotated[int | None, options.M_OPTION] = None,
    n: Annotated[int | None, options.N_OPTION] = None,
    k: Annotated[int | None, options.K_OPTION] = None,
    op: Annotated[
        DenseOp | None, options.dense_op("Default: quant_gemm, or gemm with --a-scale.")
    ] = None,
    precision: Annotated[
        Precision | None, options.precision("Default: the named kernel's, or else w4a4.")
    ] = None,
    split_k: Annotated[
        int | None,
        typer.Option(min=0, max=12, metavar="LOG2", help="Cut K into 2^LOG2 slices, as in aiter."),
    ] = None,
    splits: Annotated[
        int | None, typer.Option(min=1, max=4096, metavar="COUNT", help="Cut K into any count.")
    ] = None,
    backend: options.Backend = "auto",
    arch: Annotated[str | None, options.arch("The GPU to run on, or to emulate.")] = None,
    rounding: Annotated[
        Rounding, options.one_of(get_args(Rounding), "The rule for MXFP4 scales.")
    ] = "even",
    a: Annotated[str | None, _file("--a", "Float activations [M, K], or packed [M, K/2].")] = None,
    a_scale: Annotated[str | None, _file("--a-scale", "Scales [M, K/32] of packed --a.")] = None,
    b: Annotated[str | None, _file("--b", "Float weights [N, K], or packed [N, K/2].")] = None,
    b_scale: Annotated[str | None, _file("--b-scale", "Scales [N, K/32] of packed --b.")] = None,
    shuffled: Annotated[
        bool,
        typer.Option("--shuffled", help="Packed --b and the scales are as gemm_a4w4 takes them."),
    ] = False,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**32, help="For random operands. Default: 0.")
    ] = None,
    save: Annotated[Path | None, _file("--save", "Write the result here.")] = None,
    as_json: options.Json = False,
) -> None:
    """Run one GEMM, and check it against float64. With no fitting GPU, it runs on the emulator.

    Operands are random unless given. A FILE is .npy, .safetensors, or FILE.safetensors:TENSOR.

    \b
    Examples:
      f4gemm launch 32x128 -m 16 -n 2112 -k 7168
      f4gemm launch --a x.npy --b model.safetensors:lm_head.weight --save out.npy
    """
    if split_k is not None:
        if splits is not None:
            raise ArgumentError("--split-k and --splits say the same thing; pass one")
        splits = 1 << split_k
    if splits is not None and backend == "reference":
        raise ArgumentError("--backend reference does not split K; drop the split or the backend")
    if seed is not None and a is not None and b is not None:
        raise ArgumentError("--seed has no effect, as --a and --b leave nothing random; drop it")
    if shuffled and a_scale is None and b_scale is None:
        raise ArgumentError("--shuffled describes packed operands; pass --b-scale or --a-scale")
    if a_scale is not None and op == "quant_gemm":
        raise ArgumentError("--op quant_gemm takes float A; drop it or --a-scale")
    named = _resolve(name)
    if arch and named.gpu and named.gpu.arch != arch:
        raise ArgumentError(f"--arch is {arch}, but {named.kernel!r} is a {named.gpu.arch} kernel")
    op, precision = op or ("gemm" if a_scale else "quant_gemm"), precision or named.precision
    if rounding != "even" and b_scale is not None and (a_scale or precision != "w4a4"):
        raise ArgumentError("--rounding has no effect, as nothing is quantized to MXFP4; drop it")

    from f4gemm.launcher.options import Options
    from f4gemm.tools import checked_gemm, launch_inputs, targets, tensor_files

    if save is not None:
        _check_save(save, [spec for spec in (a, a_scale, b, b_scale) if spec is not None])
    target = targets.choose_target(backend, GPUS[arch] if arch else named.gpu)
    request = launch_inputs.Request(
        m, n, k, a, a_scale, b, b_scale, shuffled, op, precision, rounding, seed or 0
    )
    with target.entered() as driver:
        inputs = launch_inputs.make_inputs(request, target)
        shape = {"m": len(inputs.a), "n": len(inputs.b), "k": 2 * inputs.b.shape[1]}
        if target.backend == "emulator":
            _note_if_slow(**shape)
        rule = rounding if precision == "w4a4" else "even"  # A is not MXFP4 at the others
        chosen = Options(
            rule, named.kernel, splits, b_shuffled=named.b_shuffled, precision=precision
        )
        checked = checked_gemm.checked_gemm(inputs, chosen)
    if splits and checked.preview:
        slices = checked_gemm.slices_of_k(checked.preview)
        if slices < splits:
            output.note(f"K={shape['k']} fills only {slices} of the {splits} slices asked for.")
    if save is not None:
        tensor_files.save_tensor(save, "out", checked.out)

    report = {
        **shape,
        "op": op,
        "precision": precision,
        "backend": target.backend,
        "device": target.description,
        **_outcome(checked, driver, shape["m"]),
        "saved": save,
    }
    (output.print_json if as_json else _print)(report)
    if not checked.accuracy.passed:
        raise typer.Exit(1)


def _resolve(name: str | None) -> Named:
    if name is None:
        return Named()
    ours = kernel_names.our_object(name)
    try:
        gpu, family, kernel = kernel_names.find(ours.name if ours else name)
    except ArgumentError:
        if ours is None:
            raise
        raise ArgumentError(
            f"{ours.name!r} is a support kernel, which runs when a GEMM needs it; name a GEMM"
            " kernel, such as '32x128' or another from `f4gemm list`"
        ) from None
    if not set(family.ops) & set(get_args(DenseOp)):
        raise ArgumentError(
            f"{name!r} is a kernel for experts, and launch runs one dense GEMM; name one from"
            " `f4gemm list --op quant_gemm`, or test experts with `f4gemm doctor`"
        )
    return Named(kernel, gpu, family.reads_shuffled_b(kernel), family.precisions_of(kernel)[0])


def _check_save(save: Path, inputs: list[str]) -> None:
    from f4gemm.tools.tensor_files import check_suffix, split_spec

    check_suffix("--save", save)
    check_writable(save)
    check_apart("--save", save, (split_spec(spec)[0] for spec in inputs))


def _note_if_slow(m: int, n: int, k: int) -> None:
    seconds = max(m, 32) * n * k / _EMULATED_PRODUCTS_PER_SECOND
    if seconds > _WORTH_A_NOTE_SECONDS:
        output.note(f"Emulating this shape may take {seconds:,.0f} s; Ctrl-C stops it.")


def _outcome(checked: "Checked", driver: "Driver | None", m: int) -> dict[str, Any]:
    from f4gemm.launcher.drivers.emulator import EmulatorDriver

    found: dict[str, Any] = {"kernel": None, "launches": []}
    if planned := checked.preview:
        found = describe(planned, m)
        del found["ranking"], found["modelled"]
    if isinstance(driver, EmulatorDriver):
        for launch, (_, stats) in zip(found["launches"], driver.executed, strict=True):
            launch["emulated"] = vars(stats)
            for counts in (stats.bytes_read, stats.bytes_written):
                for region in found["scratch"].keys() & counts.keys():
                    counts["scratch"] = counts.get("scratch", 0) + counts.pop(region)
    return found | {"accuracy": checked.accuracy._asdict(), "passed": checked.accuracy.passed}


def _print(report: dict[str, Any]) -> None:
    if report["kernel"] is not None:
        print_choice(report)
    output.say(f"ran on   {report['device']}")
    if rows := [_launch_row(launch) for launch in report["launches"]]:
        output.say()
        output.print_table(list(rows[0]), (list(row.values()) for row in rows))
    accuracy, values = report["accuracy"], report["m"] * report["n"]
    output.say(
        f"\nAgainst float64: relative L2 error {accuracy['relative_l2']:.2e};"
        f" {accuracy['outside_1e_2']:,} of {values:,} values outside rtol = atol = 1e-2."
    )
    if accuracy["not_finite"]:
        output.say(f"{accuracy['not_finite']:,} values should be NaN or infinite with this input.")
    if report["saved"] is not None:
        output.say(f"Saved to {report['saved']}")
    if report["passed"]:
        output.say("PASS")
    elif accuracy["wrote_outside"]:
        output.say("FAIL: a kernel wrote outside the output")
    else:
        output.say(f"FAIL: {accuracy['wrong']:,} values differ by more than rounding explains")


def _launch_row(launch: dict[str, Any]) -> dict[str, object]:
    row = {"launch": launch["symbol"], "grid": "x".join(map(str, launch["grid"]))}
    if stats := launch.get("emulated"):
        row["instructions"] = stats["instructions"]
        row["bytes read"] = sum(stats["bytes_read"].values())
        row["bytes written"] = sum(stats["bytes_written"].values())
    return row
