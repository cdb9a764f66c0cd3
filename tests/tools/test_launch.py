"""`launch` and `doctor`, which must also fail when a kernel is wrong."""

import re
from functools import partial

import numpy as np
import pytest
import torch

from f4gemm import LaunchError
from f4gemm.hsaco import search
from f4gemm.hsaco.disassembly import disassemble
from f4gemm.hsaco.reader import read_code_object
from f4gemm.launcher import calls
from f4gemm.quant import reference
from f4gemm.quant.format import dequantize, quantize
from f4gemm.quant.layouts import shuffle_scales, shuffle_weight
from support.aiter_files import need_aiter

from .cli import f4gemm
from .scripted_gpu import QUICK

SMALL = "-m 5 -n 128 -k 512"


@pytest.fixture
def objects():
    return need_aiter()


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.fixture
def files(tmp_path, monkeypatch, no_gpu):
    """Operands in the working folder. Returns their product."""
    save_file = pytest.importorskip("safetensors.torch").save_file
    monkeypatch.chdir(tmp_path)
    generator = torch.Generator().manual_seed(0)
    a, weight = torch.randn(3, 96, generator=generator), torch.randn(21, 96, generator=generator)
    packed, scales = quantize(weight)
    np.save("a.npy", np.asfortranarray(a.numpy().astype(">f8")))
    save_file({"w": weight, "packed": packed, "scales": scales}, "model.safetensors")
    np.save("pickle.npy", np.array([{}], object))
    np.save("vector.npy", np.zeros(96))
    np.save("text.npy", np.array([["a"]]))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:200])
    (tmp_path / "empty.npy").touch()
    (tmp_path / "junk.safetensors").write_bytes(b"\xff" * 64)
    return reference.quant_gemm(a, packed, scales, dtype=torch.float64)


def test_launch_says_what_it_could_not_do_or_check(files, objects):
    np.save("nan.npy", np.full((2, 64), np.nan))
    ran = f4gemm("launch 128x512 --a nan.npy -n 32 --split-k 2")
    assert ran.status == 0
    assert "64 values should be NaN" in ran.out
    assert "only 1 of the 4 slices" in ran.err


def test_the_main_job(objects, no_gpu):
    ran = f4gemm("launch 32x128 -m 16 -n 2112 -k 7168")
    assert ran.status == 0
    for expected in ("emulator", "sees no gfx950 GPU", "f4gemm_quantize_bf16", "17x1x1", "PASS"):
        assert expected in ran.out
    assert "0 of 33,792 values outside" in ran.out


@pytest.mark.parametrize(
    ("line", "kernel", "splits"),
    [
        (f"128x512 {SMALL} --split-k 1 --op gemm", "128x512", 2),
        (f"noBpreShuffle_256x256 {SMALL}", "noBpreShuffle_256x256", 1),
        ("f4gemm_fused_16x32.co -m 1 -n 7 -k 3072 --splits 3 --rounding up", "fused_16x32", 3),
    ],
)
def test_named_kernels(objects, line, kernel, splits):
    found = f4gemm(f"launch {line} --backend emulator --json").json
    assert (found["kernel"], found["splits"], found["passed"]) == (kernel, splits, True)
    assert 0 < found["accuracy"]["relative_l2"] < 4e-3
    assert all(launch["emulated"]["instructions"] for launch in found["launches"])


@pytest.mark.parametrize("precision", ["w4a8", "w4a16"])
def test_a_named_kernel_runs_at_its_own_precision(objects, precision):
    kernel = f4gemm(f"explain {SMALL} --precision {precision} --json").json["kernel"]
    found = f4gemm(f"launch {kernel} {SMALL} --backend emulator --json").json
    assert (found["kernel"], found["precision"], found["passed"]) == (kernel, precision, True)


@pytest.mark.hopper
def test_on_hopper():
    found = f4gemm("launch -m 16 -n 2112 -k 7168 --json").json
    assert (found["backend"], found["passed"]) == ("cuda", True)
    ran = f4gemm("doctor")
    assert ran.status == 0, ran.out
    assert "graph replay" in ran.out


def test_a_damaged_object_given_by_path_fails(objects, tmp_path):
    image = bytearray(objects["32x128"].image())
    code_object = read_code_object(bytes(image))
    shift = image.index(code_object.text) - code_object.text_address
    for address, size, text, _ in disassemble(code_object):
        if text.startswith("v_permlane16_swap"):
            image[address + shift : address + shift + size] = b"\x00\x00\x80\xbf"  # s_nop
    (tmp_path / "mine.co").write_bytes(image)
    ran = f4gemm(f"launch {SMALL} --backend emulator", tmp_path / "mine.co")
    assert ran.status == 1
    assert "FAIL" in ran.out
    assert ran.err.startswith("warning: ")


@pytest.mark.parametrize("fault", ["off by 3%", "nan", "overrun"])
def test_one_bad_value_is_enough_to_fail(monkeypatch, fault):
    gemm = calls.gemm

    def faulty(*arguments):
        values = gemm(*arguments).view(-1)
        if fault == "overrun":
            values.as_strided((len(values) + 1,), (1,))[-1] = 0
        else:
            values[values.abs().argmax()] *= float("nan") if fault == "nan" else 1.03

    monkeypatch.setattr(calls, "gemm", faulty)
    ran = f4gemm(f"launch {SMALL} --backend reference --json")
    assert (ran.status, ran.json["passed"]) == (1, False)
    assert ran.json["accuracy"]["wrong"] == (fault != "overrun")


@pytest.mark.parametrize(
    "weights",
    ["model.safetensors:w", "model.safetensors:packed --b-scale model.safetensors:scales"],
)
def test_operands_from_files_and_saved_results(objects, files, weights):
    from safetensors.torch import load_file

    for name in ("c.npy", "c.safetensors"):
        assert f4gemm(f"launch --a a.npy --b {weights} --save {name}").status == 0
    assert torch.equal(load_file("c.safetensors")["out"], files.bfloat16())
    np.testing.assert_array_equal(np.load("c.npy"), files.bfloat16().float().numpy())


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_servers_packed_tensors(objects, files, shuffled):
    from safetensors.torch import load_file, save_file

    model = load_file("model.safetensors")
    a, a_scale = quantize(torch.from_numpy(np.load("a.npy").astype("f4", order="C")))
    b, b_scale = model["packed"][:16], model["scales"][:16]
    if shuffled:  # vLLM pads a weight's scales to 32 rows only
        a_scale, b, b_scale = (
            shuffle_scales(a_scale),
            shuffle_weight(b),
            shuffle_scales(b_scale)[:32],
        )
    save_file({"a": a, "a_scale": a_scale, "b": b, "b_scale": b_scale}, "s.safetensors")
    line = "".join(f" --{name} s.safetensors" for name in ("a", "a-scale", "b", "b-scale"))
    found = f4gemm(f"launch {line} --save c.npy --json", *["--shuffled"] * shuffled).json
    assert (found["op"], found["passed"]) == ("gemm", True)
    np.testing.assert_array_equal(np.load("c.npy"), files[:, :16].bfloat16().float().numpy())
    mistaken = f4gemm(f"launch {line}", *["--shuffled"] * (not shuffled))
    assert (mistaken.status, "shuffle" in mistaken.err) == (2, True)


@pytest.mark.parametrize(("precision", "error"), [("w4a4", 0.1), ("w4a8", 0.03), ("w4a16", 0.002)])
@pytest.mark.parametrize("backend", ["reference", "emulator"])
def test_each_precision_has_its_own_error(objects, files, backend, precision, error):
    from safetensors.torch import load_file

    line = f"--a a.npy --b model.safetensors:w --precision {precision} --backend {backend}"
    found = f4gemm(f"launch {line} --save c.npy --json").json
    assert (found["precision"], found["passed"]) == (precision, True)
    exact = np.load("a.npy") @ dequantize(*quantize(load_file("model.safetensors")["w"])).numpy().T
    assert error / 2 < np.linalg.norm(np.load("c.npy") - exact) / np.linalg.norm(exact) < error * 2


def test_nan_input_gives_a_nan_row_and_passes(objects, files):
    a = np.load("a.npy")
    a[1, 40] = np.nan
    np.save("a.npy", a)
    assert f4gemm("launch --a a.npy -n 16 --save c.npy --json").json["passed"]
    assert np.isnan(np.load("c.npy")).sum(axis=1).tolist() == [0, 16, 0]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("-m 1 -n 1", 2, "-k is missing"),
        ("-m 1 -n 1 -k 48", 2, "multiple of 32"),
        ("-m 16000000 -n 4000000 -k 32", 2, "GiB"),
        (f"quantize_bf16 {SMALL}", 2, "support kernel"),
        (f"32x128 {SMALL} --split-k 1", 2, "cannot run"),
        (f"{SMALL} --split-k 1 --splits 2", 2, "pass one"),
        (f"{SMALL} --splits 2 --backend reference", 2, "does not split"),
        (f"32x128 {SMALL} --backend reference", 2, "cannot run a gfx950 kernel"),
        (f"wgmma_128x256_k1_d3 {SMALL}", 1, "sees no Hopper GPU"),
        (f"sorted8_64x192_k1_d4 {SMALL}", 2, "a kernel for experts"),
        (f"experts_1x64_gfx942_fp16 {SMALL}", 2, "a kernel for experts"),
        (f"fused_16x32 {SMALL} --arch gfx942", 2, "is a gfx950 kernel"),
        (f"{SMALL} --backend hip", 1, "sees no gfx950 GPU"),
        (f"{SMALL} --save out.txt", 2, ".safetensors or .npy"),
        (f"{SMALL} --save absent/out.npy", 2, "folder does not exist"),
        ("--a a.npy -n 8 --save ./a.npy", 2, "also an input"),
        ("--a a.npy -n 8 -k 64", 2, "64 from -k but 96 from --a"),
        ("--a a.npy --b a.npy --seed 0", 2, "--seed has no effect"),
        ("--a absent.npy", 2, "no such file"),
        ("--a vector.npy", 2, "pass a matrix"),
        ("--a pickle.npy", 2, "cannot read"),
        ("--a text.npy", 2, "cannot read"),
        ("--a cut.npy", 2, "cannot read"),
        ("--a empty.npy", 2, "cannot read"),
        ("--a junk.safetensors", 2, "cannot read"),
        ("--b model.safetensors", 2, "'packed', 'scales', 'w'"),
        ("--b model.safetensors:packed", 2, "add --b-scale"),
        ("--b model.safetensors:packed --b-scale model.safetensors:packed", 2, "unshuffled"),
        ("--b-scale model.safetensors:scales", 2, "without --b"),
        (f"{SMALL} --shuffled", 2, "describes packed operands"),
        ("--a a.npy --a-scale a.npy --op quant_gemm", 2, "takes float A"),
        (f"{SMALL} --op gemm --precision w4a8", 2, "takes A as MXFP4"),
        (f"32x128 {SMALL} --precision w4a16", 2, "runs only w4a4"),
        ("--b a.npy --b-scale a.npy --precision w4a8 --rounding up", 2, "--rounding has no effect"),
    ],
)
def test_bad_input(objects, files, line, status, message):
    ran = f4gemm(f"launch {line}")
    assert (ran.status, ran.out) == (status, "")
    assert message in ran.err


def test_arch_chooses_the_gpu_to_emulate():
    report = f4gemm(f"launch {SMALL} --arch gfx942 --backend emulator --json").json
    assert report["passed"] and report["kernel"].endswith("_gfx942")


def test_doctor_tells_bad_options_from_a_bad_machine():
    ran = f4gemm("doctor --arch gfx942 --backend cuda")
    assert ran.status == 2 and "cannot run a gfx942 kernel" in ran.err


def test_doctor_passes(objects, no_gpu):
    ran = f4gemm("doctor --json")
    assert (ran.status, ran.json["passed"]) == (0, True)
    assert ran.json["timings"] == [] and "ok    quantizer" in ran.err
    assert ran.json["found"]["aiter's objects"].startswith("35 of 35")
    names = {check["name"] for check in ran.json["checks"]}
    assert {"quantizer", "32x128", "128x512, K split"} <= names
    assert {f"selected kernel, 37x200x1056, {each}" for each in ("w4a8", "w4a16")} <= names


def test_doctor_catches_a_conversion_that_rounds_ties_wrongly(objects, no_gpu, monkeypatch):
    from f4gemm.emulator import formats

    monkeypatch.setattr(search, "aiter_root", lambda: None)
    monkeypatch.setattr(formats, "_FP4", formats._FP4 * (1 + 2**-40))  # every tie goes down
    ran = f4gemm("doctor --precision w4a4")
    assert ran.status == 1
    assert "FAIL  quantizer" in ran.out
    assert "ok    extreme scales" in ran.out


def test_doctor_catches_a_wrong_fused_activation(emulated, monkeypatch):
    from f4gemm.tools import self_test, targets

    checks = dict(self_test.checks(targets.choose_target("emulator"), False, ["w4a8"]))
    check = checks["fused norm and activation, w4a8"]
    assert check().startswith("relative L2 error")
    clamping = partial(self_test.silu_mul_quantize, limit=1.0)
    monkeypatch.setattr(self_test, "silu_mul_quantize", clamping)
    with pytest.raises(LaunchError, match="relative L2 error"):
        check()


def test_doctor_checks_each_precision_and_can_be_held_to_one(monkeypatch):
    gemm = calls.gemm

    def as_w4a4(*arguments):
        *tensors, options = arguments
        return gemm(*tensors, options._replace(precision="w4a4"))

    assert f4gemm("doctor --backend reference --precision w4a8").status == 0
    monkeypatch.setattr(calls, "gemm", as_w4a4)
    checks = f4gemm("doctor --backend reference --json").json["checks"]
    failed = [check["name"].rpartition(" ")[2] for check in checks if not check["passed"]]
    assert failed == ["w4a8"] * 4 + ["w4a16"] * 4
    assert f4gemm("doctor --backend reference --precision w4a4").status == 0


@pytest.mark.parametrize("scale", [0, 255])
def test_doctor_catches_weights_that_vanish_at_an_extreme_scale(
    objects, no_gpu, monkeypatch, scale
):
    from f4gemm.emulator.isa import conversions

    faulty = conversions._BF16_PAIRS.copy()
    faulty.reshape(256, 256)[scale] = 0
    monkeypatch.setattr(conversions, "_BF16_PAIRS", faulty)
    ran = f4gemm("doctor --precision w4a16")
    assert (ran.status, ran.out.count("FAIL")) == (1, 1)
    assert "FAIL  extreme scales, w4a16" in ran.out


@pytest.mark.parametrize(
    ("backend", "arch", "every"), [("hip", "gfx950", True), ("cuda", "sm90", False)]
)
def test_doctor_samples_kernels_that_must_be_compiled(monkeypatch, backend, arch, every):
    from f4gemm.tools import self_test, targets

    asked, target = [], targets.Target(backend, torch.device("cuda", 0), "test")
    monkeypatch.setattr(targets, "choose_target", lambda *_: target)
    monkeypatch.setattr(targets, "architecture", lambda _: arch)
    monkeypatch.setattr(targets, "driver_for", lambda _: None)
    monkeypatch.setattr(self_test, "checks", lambda _, every, precisions: asked.append(every) or ())
    assert [f4gemm(f"doctor --precision w4a8 {flag}").status for flag in ("", "--full")] == [0, 0]
    assert asked == [every, True]


def test_doctor_times_ours_beside_aiters(objects, hip, monkeypatch):
    """On the test HIP runtime, with a made-up clock and one kernel that stores nothing."""
    from f4gemm.tools import self_test, side_by_side, targets
    from f4gemm.tools.tune import trial

    def clock(*_):
        symbol = hip.launches[-1].symbol
        return {"f4gemm_packed_16x64": 3.0, objects["64x128"].symbol: 4.0}.get(symbol, 9.0)

    hip.on_launch = lambda launch: 0 if "fused_16x64" in launch.symbol else hip.execute(launch)
    target = targets.Target("hip", torch.device("cpu"), "test")
    monkeypatch.setattr(targets, "choose_target", lambda *_: target)
    monkeypatch.setattr(targets, "driver_for", lambda _: None)
    monkeypatch.setattr(self_test, "checks", lambda *_: ())
    monkeypatch.setattr(trial, "open_gpu", lambda _: trial.Gpu(hip.driver(), "Test card", clock))
    monkeypatch.setattr(side_by_side, "SHAPES", [(4, 128, 512)])
    monkeypatch.setattr(side_by_side, "_KERNELS_A_SOURCE", 4)
    monkeypatch.setattr(side_by_side, "_AS_TUNE", QUICK)
    ran = f4gemm("doctor --json")
    rows = [(t["source"], t["kernel"], t["selected"], t["us"]) for t in ran.json["timings"]]
    assert sorted(rows) == [
        ("aiter", "64x128", False, 4.0),
        ("f4gemm", "fused_16x32", True, 9.0),
        ("f4gemm", "fused_16x64", False, None),
        ("f4gemm", "packed_16x64", False, 3.0),
    ]
    assert (ran.status, ran.json["checks"][-1]["passed"]) == (1, False)
    assert re.search(r"4 +128 +512 +aiter +64x128 +1 +no +4.00\n", f4gemm("doctor").out)


def test_doctor_reports_an_absent_gpu(no_gpu):
    ran = f4gemm("doctor --backend hip")
    assert ran.status == 1
    assert "sees no gfx950 GPU" in ran.out


def test_the_self_test_through_the_hip_driver(objects, hip):
    from f4gemm.tools import self_test, targets

    checks = dict(self_test.checks(targets.Target("hip", torch.device("cpu"), "test"), False))
    assert "relative L2" in checks["32x128"]()
    assert len(hip.launches) >= 2
