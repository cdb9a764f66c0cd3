"""Makes an environment in which vLLM's wheel from PyPI, which is built for CUDA, runs on a CPU.

Run it with that environment's Python. vLLM's own pins would bring several GB of CUDA packages.
"""

import argparse
import re
import subprocess
import sys
from importlib import invalidate_caches, metadata
from pathlib import Path

VLLM = "vllm==0.35.0", "triton==3.7.0"
NEEDS_CUDA = re.compile(
    r"torch|nvidia-|nvtx|pynvvideocodec|flashinfer|tilelang|instanttensor|quack|tokenspeed|humming",
    re.IGNORECASE,
)


def pip_install(*arguments):
    quiet = "--quiet", "--disable-pip-version-check", "--no-warn-conflicts"
    subprocess.run([sys.executable, "-m", "pip", "install", *quiet, *arguments], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", required=True)
    torch = parser.parse_args().torch
    pip_install("--no-deps", *VLLM)
    invalidate_caches()
    wanted = [line for line in metadata.requires("vllm") if "extra ==" not in line]
    wanted = [line for line in wanted if not NEEDS_CUDA.match(line)]
    pip_install(torch, "pytest", "--editable", f"{Path(__file__).parents[2]}[emulator]", *wanted)
