"""The gfx950 kernels' own sources as plain Triton, in its interpreter or on an NVIDIA GPU.

They run the same Plans as the built objects do, with none of the machine code or the emulator.
"""

import importlib
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

import f4gemm.gpus.cdna.source
from f4gemm.plan.launches import Pointer

PACKAGE = "portable_gfx950"
REWRITES = {
    "from triton.experimental import gluon": "import triton",
    "@gluon.": "@triton.",
    "from triton.experimental.gluon import language as gl": "import triton.language as tl",
    "gl.": "tl.",
    "f4gemm.gpus.cdna.source": PACKAGE,
}


class Job(NamedTuple):
    plan: object
    buffers: dict

    def steps(self):
        """The plan for its largest M, as plain data: scratch sizes, and each launch."""
        plan, m = self.plan, self.plan.batch[-1]
        launches = [(each.kernel.name, each.grid(m), each.args_at(m)) for each in plan.launches]
        return {name: region.size for name, region in plan.scratch.items()}, launches


def load_recipes(folder):
    """Copies the sources with Gluon's names changed to Triton's, and swaps hardware.py."""
    package = Path(folder, PACKAGE)
    package.mkdir()
    for source in Path(f4gemm.gpus.cdna.source.__file__).parent.glob("*.py"):
        text = source.read_text()
        for old, new in REWRITES.items():
            text = text.replace(old, new)
        (package / source.name).write_text(text)
    (package / "hardware.py").write_text(
        Path(__file__).with_name("portable_hardware.py").read_text()
    )
    sys.path.insert(0, str(folder))
    try:
        return {each.name: each for each in importlib.import_module(f"{PACKAGE}.recipes").recipes()}
    finally:
        sys.path.remove(str(folder))


def compile_for_hopper(recipe):
    import triton
    from triton.backends.compiler import GPUTarget

    aligned = {
        (recipe.source.arg_names.index(n),): [["tt.divisibility", 16]] for n in recipe.aligned
    }
    source = triton.compiler.ASTSource(recipe.source, recipe.signature(), recipe.constants, aligned)
    return triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 16, "num_stages": 1})


def run(steps, buffers, recipes, kernel_of):
    """`kernel_of(recipe)[grid](*arguments)` launches."""
    (regions, launches), device = steps, buffers["out"].device
    memory = {name: _bytes_from(tensor) for name, tensor in buffers.items()}
    for name, size in {**regions, "unset": 1}.items():
        memory[name] = torch.full((size,), 0xFF, dtype=torch.uint8, device=device)
    unset = {"*u8": memory["unset"], "fp32": 0.0}  # a pointer that is never followed needs one too
    for kernel, grid, args in launches:
        recipe = recipes[kernel]
        values = {name: unset.get(kind, 0) for name, kind in recipe.signature().items()}
        for name, value in {**args, **recipe.constants}.items():
            is_pointer = isinstance(value, Pointer)
            values[name] = memory[value.buffer][value.offset :] if is_pointer else value
        kernel_of(recipe)[grid](*values.values())


def interpret(jobs, folder):
    """Each job's buffers afterwards. The interpreter is chosen on import, so it gets a process."""
    exchange = Path(folder, "jobs.pt")
    torch.save([(job.steps(), job.buffers) for job in jobs], exchange)
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, exchange], env=environment, check=True)
    return torch.load(exchange)


def _bytes_from(tensor):
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return whole[tensor.storage_offset() * tensor.element_size() :]


def _interpret_here(exchange):
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    patch_language, patched = interpreter._patch_lang, set()

    def patch_once(function):
        """Triton patches its language anew at every call, which takes most of the time."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
            # Triton 3.6 takes a loop's bounds with int(array), which numpy 2.4 no longer allows.
            tl.tensor.__index__ = lambda self: self.handle.data.item()
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    recipes = load_recipes(exchange.parent)
    jobs = torch.load(exchange, weights_only=False)
    with np.errstate(all="ignore"):
        for steps, buffers in jobs:
            run(steps, buffers, recipes, lambda recipe: recipe.source)
    torch.save([buffers for _, buffers in jobs], exchange)


if __name__ == "__main__":
    _interpret_here(Path(sys.argv[1]))
