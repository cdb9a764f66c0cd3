"""One CUDA source file with its constants fixed: a kernel that a driver can load."""

import functools
import hashlib
from pathlib import Path
from typing import NamedTuple

from f4gemm.gpus.hopper import disk_cache, headers, nvrtc


class Program(NamedTuple):
    """`source`.cu defines the kernel `f4gemm_<source>`."""

    source: str
    constants: tuple[headers.Constant, ...] = ()

    @property
    def symbol(self) -> str:
        return f"f4gemm_{self.source}"

    def files(self) -> dict[str, str]:
        """Everything that the compiler may read, by name."""
        files = {name: text for name, text in _sources().items() if name.endswith(".cuh")}
        files[f"{self.source}.cu"] = _sources()[f"{self.source}.cu"]
        files["args.cuh"] = headers.args_header(self.constants)
        if self.source == "wgmma":
            named = dict(self.constants)
            tokens, token_type = int(named["TOKENS"]), str(named["TOKEN_TYPE"])
            widths = range(tokens, 0, -tokens // 4)[: int(named.get("WIDTHS", 1))]
            files["wgmma_instruction.cuh"] = headers.wgmma_header(widths, token_type)
        return files

    def image(self) -> bytes:
        """The cubin, compiled unless the disk cache has it."""
        files = self.files()
        digest = hashlib.sha256(repr((files, nvrtc.FLAGS, nvrtc.version())).encode()).hexdigest()
        return disk_cache.fetch(
            f"{self.source}-{digest[:32]}",
            lambda: nvrtc.compile_cubin(f"{self.source}.cu", files)[0],
        )


@functools.cache
def _sources() -> dict[str, str]:
    paths = sorted(Path(__file__).with_name("source").glob("*.cu*"))
    return {path.name: path.read_text(encoding="utf-8") for path in paths}
