"""The code objects that f4gemm ships in built/, as their manifest describes them.

Needs neither Triton nor pyelftools. `python -m f4gemm.gpus.cdna.source.build` writes the folder.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from f4gemm._errors import LaunchError

BUILT = Path(__file__).with_name("built")
MANIFEST = "manifest.json"
_REPAIR = "reinstall f4gemm, or in a checkout run: python -m f4gemm.gpus.cdna.source.build"


class Parameter(NamedTuple):
    """A kernel argument, at the offset that the object's own metadata gives."""

    name: str
    offset: int
    code: str  # its `struct` format character
    multiple_of: int  # what the compiler was promised of its value


@dataclass(frozen=True, slots=True)
class BuiltObject:
    name: str
    arch: str
    symbol: str
    sha256: str
    threads: int
    lds_bytes: int  # dynamic: the launch must ask for it, and the object does not say so
    kernarg_bytes: int
    arguments: tuple[Parameter, ...] = field(compare=False, repr=False)
    report: Mapping[str, int] = field(compare=False, repr=False)  # registers, instruction counts

    @property
    def file_name(self) -> str:
        return f"{self.symbol}.co"

    @property
    def path(self) -> Path:
        return BUILT / self.file_name

    def image(self) -> bytes:
        image = _read(self.path)
        if hashlib.sha256(image).hexdigest() != self.sha256:
            raise LaunchError(f"{self.path} is not the file that its manifest describes; {_REPAIR}")
        return image


@cache
def built_objects() -> Mapping[str, BuiltObject]:
    """Every shipped object, by its short name."""
    try:
        entries = json.loads(_read(BUILT / MANIFEST))["objects"]
        for entry in entries:
            entry["arguments"] = tuple(Parameter(*values) for values in entry["arguments"])
        return MappingProxyType({entry["name"]: BuiltObject(**entry) for entry in entries})
    except (ValueError, KeyError, TypeError) as error:
        raise LaunchError(f"{BUILT / MANIFEST} is damaged ({error}); {_REPAIR}") from None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}; {_REPAIR}") from None
