"""Whatever is public can never be withdrawn, so changing it has to be deliberate."""

import inspect
import os
import subprocess
import sys

import pytest

import f4gemm

FUNCTIONS = {
    "quantize": "(x, *, shuffle=False, rounding='even')",
    "dequantize": "(packed, scales, dtype=torch.float32)",
    "shuffle_weight": "(w, layout=(16, 16))",
    "unshuffle_weight": "(w)",
    "shuffle_scales": "(s)",
    "unshuffle_scales": "(s, rows, cols)",
    "quant_gemm": "(a, b, b_scale, bias=None, *, out=None, rounding='even', kernel=None)",
    "gemm_a4w4": (
        "(A, B, A_scale, B_scale, bias=None, dtype=torch.bfloat16, alpha=1.0, beta=0.0, "
        "bpreshuffle=True)"
    ),
    "gemm_a4w4_asm": (
        "(A, B, A_scale, B_scale, out, kernelName='', bias=None, alpha=1.0, beta=0.0, "
        "bpreshuffle=True, log2_k_split=None)"
    ),
    "use_backend": "(name, arch=None)",
    "explain": (
        "(m, n, k, *, op='quant_gemm', arch='gfx950', tables=None, precision='w4a4', "
        "experts=0, top_k=0)"
    ),
    "Linear": (
        "(in_features, out_features, bias=True, device=None, dtype=None, *, precision='w4a4', "
        "rounding='even', batch_invariant=False)"
    ),
    "grouped_linear": "(a, w, offsets, bias=None, *, precision='w4a4', out=None)",
    "Activation": "(name, alpha=None, beta=None, linear_beta=None)",
    "Experts": (
        "(num_experts, hidden_size, intermediate_size, bias=False, device=None, dtype=None, *, "
        "activation='silu', limit=None, interleaved=False, precision='w4a4', expert_map=None, "
        "rounding='even', batch_invariant=False)"
    ),
    "pack": "(weight, *, rounding='even')",
    "linear": "(a, w, bias=None, *, precision='w4a4', out=None, rounding='even', kernel=None)",
    "rms_norm_quantize": (
        "(x, weight, eps=1e-06, *, residual=None, weight_offset=0.0, precision='w4a4')"
    ),
    "silu_mul_quantize": "(gate_up, *, limit=None, precision='w4a4')",
    "quantize_model": (
        "(model, exclude=None, *, precision='w4a4', rounding='even', batch_invariant=False)"
    ),
    "load_checkpoint": (
        "(path, model=None, *, device=None, precision=None, allow_weight_only=False, "
        "batch_invariant=False)"
    ),
    "from_pretrained": "(name_or_path, *, precision=None, exclude=None, **transformers_options)",
    "save_checkpoint": "(model, path)",
    "warmup": "(model, batch_sizes=None, *, dtype=None, precision=None, top_k=None)",
}
ERRORS = {"Error", "ArgumentError", "LaunchError", "MissingDependencyError", "F4gemmWarning"}


def test_the_public_names():
    assert set(f4gemm.__all__) == {*FUNCTIONS, *ERRORS, "PackedWeight", "QuantizedInput", "aiter"}
    assert set(f4gemm.__all__) <= set(dir(f4gemm))
    for name in f4gemm.__all__:
        assert getattr(f4gemm, name).__doc__, name
    with pytest.raises(AttributeError, match="no attribute 'matmul'"):
        _ = f4gemm.matmul


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signature(name):
    parameters = inspect.signature(getattr(f4gemm, name)).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    assert str(inspect.Signature(bare)) == FUNCTIONS[name]


def test_the_keys_that_explain_promises():
    explained = f4gemm.explain(64, 4096, 4096)
    assert {"kernel", "split_k", "origin", "ranking", "launches"} <= set(explained)
    assert {"symbol", "grid", "block", "lds_bytes", "args"} <= set(explained["launches"][0])


def test_errors_have_one_base():
    for error in (f4gemm.ArgumentError, f4gemm.LaunchError, f4gemm.MissingDependencyError):
        assert issubclass(error, f4gemm.Error)
    assert issubclass(f4gemm.ArgumentError, ValueError)


def test_importing_loads_no_runtime_and_writes_nothing(tmp_path):
    code = """
import sys, f4gemm, f4gemm.tables.lookup
assert "torch" not in sys.modules
import torch
def runtimes():
    paths = open("/proc/self/maps").read().split()
    return {path for path in paths if "libamdhip" in path or "libcuda." in path}
before, mapped = set(sys.modules), runtimes()
for name in f4gemm.__all__:
    getattr(f4gemm, name)
added = {name.split(".")[0] for name in set(sys.modules) - before}
assert not added & {"hip", "rocm", "cuda", "elftools", "triton", "aiter", "pandas"}, added
assert runtimes() == mapped and not torch.cuda.is_initialized()
"""
    subprocess.run(
        [sys.executable, "-c", code],
        check=True,
        cwd=tmp_path,
        env={**os.environ, "HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)},
    )
    assert not list(tmp_path.iterdir())
