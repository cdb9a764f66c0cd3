"""Makes one of each kind of file that f4gemm stores, and records what that version does with them.

`stored/` came from this script and commit 0bdfdf2. Later versions must keep opening it, so never
make it again; give a new release a new folder.

    git worktree add ../release 0bdfdf2
    PYTHONPATH=../release/src python tests/release/make_stored_files.py FOLDER
"""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import f4gemm


def main(folder):
    torch.manual_seed(0)
    plain = f4gemm.Linear.from_float(nn.Linear(64, 32, dtype=torch.bfloat16))
    ragged = f4gemm.Linear.from_float(
        nn.Linear(50, 25, bias=False), rounding="floor", batch_invariant=True
    )
    model = f4gemm.quantize_model(nn.Sequential(nn.Linear(50, 64), nn.ReLU(), nn.Linear(64, 20)))
    model[2].rounding = "up"

    f4gemm.save_checkpoint(model, folder / "checkpoint")
    torch.save(plain.state_dict(), folder / "state_dict.pt")
    torch.save(plain, folder / "linear.pt")
    (folder / "ragged_linear.pickle").write_bytes(pickle.dumps(ragged))

    x = torch.randn(5, 64, dtype=torch.bfloat16)
    results = {"plain": plain(x), "ragged": ragged(x[:, :50]), "model": model(x[:, :50])}
    save_file({"x": x, **results}, folder / "results.safetensors")

    table, choices = folder / "table.csv", []
    for arch in ("gfx950", "sm90"):
        tune = f"tune --modelled {arch} -m 16,256 -n 1280 -k 2560 -o".split()
        subprocess.run([sys.executable, "-m", "f4gemm", *tune, table], check=True)
        for m in (12, 16, 256):
            choice = f4gemm.explain(m, 1280, 2560, arch=arch, tables=[table])
            kept = {key: choice[key] for key in ("kernel", "splits", "origin")}
            choices.append({"arch": arch, "shape": [m, 1280, 2560], "choice": kept})

    names = "linear", "gemm", "gemm_into", "quantize"
    operators = {name: str(getattr(torch.ops.f4gemm, name).default._schema) for name in names}
    recorded = {"choices": choices, "operators": operators}
    (folder / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
