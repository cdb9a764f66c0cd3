"""What a name on the command line refers to: a kernel of some family, or one of our objects."""

import difflib
import hashlib
import os
from pathlib import Path

from f4gemm._errors import ArgumentError
from f4gemm.gpus import GPUS, find_kernel
from f4gemm.hsaco.manifest import BuiltObject, built_objects
from f4gemm.hsaco.reader import read_image
from f4gemm.plan.family import Family
from f4gemm.plan.gpu import Gpu


def our_object(name: str) -> BuiltObject | None:
    """By short name, symbol, file name, or the path of a copy."""
    objects = built_objects().values()
    if os.path.isfile(name):
        digest = hashlib.sha256(read_image(Path(name))).hexdigest()
        return next((obj for obj in objects if obj.sha256 == digest), None)
    return next((obj for obj in objects if name in (obj.name, obj.symbol, obj.file_name)), None)


def find(name: str) -> tuple[Gpu, Family, str]:
    """As `find_kernel`, with a suggestion for a name that was probably mistyped."""
    try:
        return find_kernel(name)
    except ArgumentError as error:
        families = (family for gpu in GPUS.values() for family in gpu.families)
        listed = {str(kernel["name"]) for family in families for kernel in family.listing()}
        close = difflib.get_close_matches(name[:100], listed)
        if not close or name in close or os.path.exists(name):
            raise
        raise ArgumentError(f"{error}. Similar names: {', '.join(close)}") from None
