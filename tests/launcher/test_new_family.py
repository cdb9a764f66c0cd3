"""The manual's kernel family needs only its file and its place in a GPU's list."""

import dataclasses

from release.installs import ROOT, examples

import f4gemm
from f4gemm.gpus import GFX950, GPUS


def test_the_manuals_family_is_ranked_and_planned(monkeypatch):
    names = {"__name__": __name__}
    exec(examples(ROOT / "docs/architecture.md")[0], names)
    family = names["NaiveFamily"]()

    families = (*GFX950.families, family)
    monkeypatch.setitem(GPUS, "gfx950", dataclasses.replace(GFX950, families=families))
    assert "naive" in f4gemm.explain(70, 128, 256, precision="w4a16")["ranking"]
    assert "naive" not in f4gemm.explain(70, 128, 256)["ranking"]

    monkeypatch.setitem(GPUS, "gfx950", dataclasses.replace(GFX950, families=(family,)))
    (launch,) = f4gemm.explain(70, 128, 256, precision="w4a16")["launches"]
    assert (launch["symbol"], launch["grid"], launch["args"]["m"]) == ("naive", [70, 2, 1], 70)
