"""Checkpoints that Quark and llm-compressor wrote, made by scripts/export_test_models.py."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from f4gemm import ArgumentError, from_pretrained, load_checkpoint
from support.models import precisions

pytest.importorskip("transformers", "5.27")

EXPORTED = Path(__file__).with_name("exported")
REFUSED = {
    "llmcompressor/refused-nvfp4": "format is 'nvfp4-pack-quantized'",
    "llmcompressor/refused-online": "transform_config.R4.location is 'input'",
    "quark/refused-mxfp6": "input_tensors.dtype is 'fp6_e2m3'",
    "quark/refused-online": "algo_config.r4 is True",
}
CASES = sorted({str(path.relative_to(EXPORTED)) for path in EXPORTED.glob("*/*")} - REFUSED.keys())


def error(model, case):
    """Of the logits, for three tokens in four: one flipped rounding or route moves a token far."""
    inputs = load_file(EXPORTED / case / "expected.safetensors")
    expected = inputs.pop("logits").float()
    with torch.no_grad():
        errors = (model(**inputs).logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    return errors.quantile(0.75)


@pytest.mark.parametrize("case", CASES)
def test_the_logits_are_the_exporters_own_also_after_saving(case, tmp_path):
    # Quark's fp8 has one stored scale for a tensor, and ours one for each block, made on each call.
    bound = 0.15 if case.startswith("quark/w4a8") else 0.02
    model = from_pretrained(EXPORTED / case)
    declared = Path(case).name.partition("-")[0]
    assert set(precisions(model).values()) == {"mixed": {"w4a4", "w4a16"}}.get(declared, {declared})
    assert (loaded := error(model, case)) < bound
    model.save_pretrained(tmp_path)
    assert error(from_pretrained(tmp_path), case) == loaded
    if "vision" not in case:  # load_checkpoint builds only language models
        assert error(load_checkpoint(EXPORTED / case), case) == loaded


@pytest.mark.parametrize(
    ("case", "other"),
    [("llmcompressor/w4a8", "w4a16"), ("quark/w4a16-moe", "w4a8"), ("quark/w4a4-moe", "w4a8")],
)
def test_the_nearest_other_precision_would_be_noticed(case, other):
    assert error(from_pretrained(EXPORTED / case, precision=other), case) > 0.04


@pytest.mark.parametrize("load", [from_pretrained, load_checkpoint])
@pytest.mark.parametrize("case", REFUSED)
def test_what_we_lack_is_refused_by_its_setting(case, load):
    with pytest.raises(ArgumentError, match=REFUSED[case]):
        load(EXPORTED / case)
