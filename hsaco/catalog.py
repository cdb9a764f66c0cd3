"""aiter's f4gemm code objects: the 35 that we know by SHA-256, and what is on this machine."""

import csv
import hashlib
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

from f4gemm._errors import ArgumentError, F4gemmWarning, MissingDependencyError
from f4gemm.hsaco import search
from f4gemm.hsaco.families import FAMILIES, THREADS, Family, unknown_family
from f4gemm.hsaco.reader import KernelInfo, read_code_object, read_image

_PREFIX = "f4gemm_bf16_per1x32Fp4_"
_NAME = re.compile(
    rf"(?:_ZN5aiter\d+)?(?:{_PREFIX})?(?:(?P<plain>no)?BpreShuffle_)?"
    r"(?P<m>[1-9]\d{0,3})x(?P<n>[1-9]\d{0,3})(?:E|\.co)?"
)
# `_layout_digest` of the known objects: with log2_k_split, and without it.
_KNOWN_LAYOUTS = frozenset({"ffb4b360a45a83e8", "98f0e9e1e0c20602"})


@dataclass(frozen=True, slots=True)
class AiterObject:
    """One code object. It serves as a Launch's kernel: hashable, and read only by `image`."""

    name: str  # "32x128" or "noBpreShuffle_256x256"; the path, if it was named by one
    tile_m: int
    tile_n: int
    family: Family
    symbol: str
    sha256: str
    path: Path | None = None  # None: wherever the search finds these bytes

    @property
    def file_name(self) -> str:
        return self.path.name if self.path else f"{_stem(self.name)}.co"

    def stores_within(self, n: int) -> bool:
        """Whether it writes only its own `n` columns, for `n` a multiple of 32."""
        return self.family.guards_columns or n % self.tile_n == 0

    def image(self) -> bytes:
        path = self.path or _files().get(self.file_name)
        if path is None:
            raise not_installed(f"aiter's {self.name} object")
        image = read_image(path)
        if hashlib.sha256(image).hexdigest() != self.sha256:
            raise ArgumentError(
                f"{str(path)!r} does not hold the bytes that the launch was planned for;"
                f" restart if it was replaced, or restore it: {search.INSTALL_COMMAND}"
            )
        return image


@lru_cache(maxsize=256)  # a table repeats a few names
def short_name(name: str) -> str | None:
    """The short name for a short name, file name or symbol of aiter's form. Reads no file."""
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    return f"{'noBpreShuffle_' if match['plain'] else ''}{match['m']}x{match['n']}"


def symbol_of(name: str) -> str:
    """The mangled symbol for a short name."""
    stem = _stem(name)
    return f"_ZN5aiter{len(stem)}{stem}E"


@cache
def known() -> Mapping[str, AiterObject]:
    """The 35 by short name, installed or not."""
    with Path(__file__).with_name("aiter_objects.csv").open(newline="") as file:
        return {
            row["name"]: AiterObject(
                row["name"],
                *_tile(row["name"]),
                FAMILIES[row["family"]],
                symbol_of(row["name"]),
                row["sha256"],
            )
            for row in csv.DictReader(file)
        }


def installed() -> Mapping[str, AiterObject]:
    """The known objects that the search finds unchanged: the only ones that are used by default."""
    return _installed(_search_key())


def unverified() -> dict[str, Path]:
    """Files that the search finds and `installed` leaves out, by the name that resolves them."""
    paths = {short_name(file_name) or str(path): path for file_name, path in _files().items()}
    return {name: path for name, path in paths.items() if name not in installed()}


def resolve(name: str | os.PathLike[str]) -> AiterObject:
    """The object with this short name, file name, symbol or path.

    A known object resolves even if it is not installed, so that planning works anywhere; its
    `image` then gives the install command. An unknown or changed one is checked, with a warning.
    """
    name = os.fspath(name)
    short = short_name(name)
    if short is not None:
        path = _files().get(f"{_stem(short)}.co")
        if path is not None:
            return installed().get(short) or _inspect(short, path)
    if os.path.exists(name) and (short is None or name.endswith(".co")):
        path = Path(name).absolute()
        return _inspect(str(path), path)
    if short and short in known():
        return known()[short]
    if os.sep in name:
        raise ArgumentError(f"kernel={name!r}: there is no such file")
    raise ArgumentError(
        f"kernel={name!r} is not known; give a short name such as '32x128' (`f4gemm list` shows"
        " them all), a file name, a mangled symbol or the path of a .co file"
    )


def not_installed(what: str) -> MissingDependencyError:
    return MissingDependencyError(
        f"{what} was not found in {', '.join(search.VARIABLES)} or an installed amd-aiter."
        f" Only its data is needed: {search.INSTALL_COMMAND}"
    )


def _stem(name: str) -> str:
    return _PREFIX + (name if name.startswith("no") else f"BpreShuffle_{name}")


def _tile(name: str) -> tuple[int, int]:
    tile_m, tile_n = name.rpartition("_")[2].split("x")
    return int(tile_m), int(tile_n)


def _search_key() -> tuple[object, ...]:
    """All that a search depends on, so that its result can be kept."""
    return (*(os.environ.get(variable) for variable in search.VARIABLES), search.aiter_root())


def _files() -> Mapping[str, Path]:
    return _searched_files(_search_key())


@lru_cache(maxsize=4)
def _searched_files(_key: tuple[object, ...]) -> Mapping[str, Path]:
    return search.object_files()


@lru_cache(maxsize=4)
def _installed(key: tuple[object, ...]) -> Mapping[str, AiterObject]:
    files = _searched_files(key)
    found, changed = {}, []
    for name, entry in known().items():
        if entry.file_name not in files:
            continue
        located = replace(entry, path=files[entry.file_name])
        try:
            located.image()
        except ArgumentError:
            changed.append(str(located.path))
        else:
            found[name] = located
    if changed:
        warnings.warn(
            f"{len(changed)} of aiter's objects, such as {changed[0]!r}, differ from those that"
            " f4gemm knows, and will be used only when asked for by name",
            F4gemmWarning,
            stacklevel=2,
        )
    return found


def _layout_digest(kernel: KernelInfo) -> str:
    fields = [tuple(argument) for argument in kernel.arguments if argument.name != "pad"]
    return hashlib.sha256(repr(fields).encode()).hexdigest()[:16]


def _inspect(name: str, path: Path) -> AiterObject:
    return _inspect_image(name, path, read_image(path))


@lru_cache(maxsize=16)  # also keeps the warning to one for each file
def _inspect_image(name: str, path: Path, image: bytes) -> AiterObject:
    sha256 = hashlib.sha256(image).hexdigest()
    for entry in known().values():
        if entry.sha256 == sha256:
            return replace(entry, name=name, path=path)
    label = repr(str(path))
    code_object = read_code_object(image, label)
    if code_object.target != "gfx950":
        raise ArgumentError(f"{label} is built for {code_object.target}; f4gemm needs gfx950")
    kernel = code_object.kernels[0]
    short = short_name(kernel.symbol)
    if short is None or len(code_object.kernels) > 1:
        raise ArgumentError(
            f"{label} holds {kernel.symbol!r}; it should hold one kernel, whose symbol gives its"
            f" tile as {symbol_of('32x128')!r} does"
        )
    if _layout_digest(kernel) not in _KNOWN_LAYOUTS or kernel.max_block_size != THREADS:
        raise ArgumentError(
            f"{label} does not take the arguments and {THREADS} threads that aiter's f4gemm"
            " objects do; compare its `f4gemm dump` with that of 32x128"
        )
    same_tile = known().get(short)
    family = (
        same_tile.family if same_tile else unknown_family(b_shuffled=not short.startswith("no"))
    )
    assumed = f"the limits of the known {short}" if same_tile else "the strictest limits"
    warnings.warn(
        f"{label} is not an object that f4gemm knows. Its metadata fits, so it runs under"
        f" {assumed}; check it with `f4gemm launch`",
        F4gemmWarning,
        stacklevel=2,
    )
    return AiterObject(name, *_tile(short), family, kernel.symbol, sha256, path)
