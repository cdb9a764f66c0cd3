"""Find aiter's data files without importing aiter, which would start a compiler and the GPU."""

import json
import os
import warnings
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlparse

from f4gemm._errors import F4gemmWarning

INSTALL_COMMAND = "pip install --no-deps 'amd-aiter>=0.1.7.post2.dev18'"
VARIABLES = ("F4GEMM_HSACO_DIR", "AITER_ASM_DIR")

# AITER_ASM_DIR has meant both hsa/ and hsa/gfx950/; a checkout's or a wheel's root works too.
_SUBFOLDERS = ("", "f4gemm", "gfx950/f4gemm", "hsa/gfx950/f4gemm", "aiter_meta/hsa/gfx950/f4gemm")
_OBJECTS = "f4gemm_*.co"


@cache
def aiter_root() -> Path | None:
    """The folder that holds amd-aiter's `aiter` package: site-packages, or an editable checkout."""
    from importlib import metadata

    for name in ("amd-aiter", "aiter"):  # the second is its name in older ROCm images
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue
        roots = [Path(str(distribution.locate_file("")))]
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            roots.insert(0, Path(unquote(urlparse(origin["url"]).path)))
        for root in roots:
            if (root / "aiter" / "configs").is_dir():
                return root
    return None


def object_files() -> dict[str, Path]:
    """Every f4gemm object by file name, each from the first place in the search order with it."""
    roots = [(variable, os.environ.get(variable)) for variable in VARIABLES]
    found: dict[str, Path] = {}
    for origin, root in [*roots, ("amd-aiter", aiter_root())]:
        if not root:
            continue
        paths = [path for sub in _SUBFOLDERS for path in sorted(Path(root, sub).glob(_OBJECTS))]
        if not paths and origin in VARIABLES:
            warnings.warn(
                f"{origin}={root!r} holds no {_OBJECTS} file for gfx950, so it is skipped",
                F4gemmWarning,
                stacklevel=2,
            )
        for path in paths:
            found.setdefault(path.name, path.absolute())
    return found
