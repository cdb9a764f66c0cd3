"""What this machine offers: packages, GPUs, code objects and settings."""

import os
import platform
from collections.abc import Callable
from importlib import metadata
from typing import Any

from f4gemm._errors import Error
from f4gemm.gpus import GPUS
from f4gemm.hsaco import catalog, search
from f4gemm.hsaco.manifest import built_objects
from f4gemm.tables.lookup import default_tables

_PACKAGES = {
    "f4gemm": None,
    "torch": None,
    "hip-python": "AMD GPUs need it",
    "amd-aiter": f"for AMD's objects: {search.INSTALL_COMMAND}",
    "rocm-llvm-python": "for the emulator and `dump --asm`: the extra 'emulator'",
    "cuda-bindings": "for Hopper GPUs: the extra 'cuda'",
}
_VARIABLES = (
    *("AITER_ASM_DIR", "AITER_CONFIG_GEMM_A4W4", "ROCM_PATH"),
    *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
)


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def survey() -> tuple[dict[str, str], list[str]]:
    """Findings by name, and the problems among them. One broken part does not hide the rest."""
    found = {"python": f"{platform.python_version()} on {platform.platform()}"}
    for package, purpose in _PACKAGES.items():
        found[package] = version_of(package) or "not installed" + (
            f"; {purpose}" if purpose else ""
        )
    problems = []
    parts: dict[str, Callable[[], dict[str, str]]] = {
        "GPU": _gpus,
        "HIP runtime": _hip_runtime,
        "aiter's objects": _aiter_objects,
        "our objects": _our_objects,
        "tables": _tables,
    }
    for name, look in parts.items():
        try:
            found |= look()
        except (Error, RuntimeError) as error:
            problems.append(f"{name}: {error}")
    settings = [name for name in os.environ if name.startswith("F4GEMM_") or name in _VARIABLES]
    return found | {name: os.environ[name] for name in sorted(settings)}, problems


def _gpus() -> dict[str, str]:
    import torch

    from f4gemm.launcher.backends import architecture, native_backend

    found = {}
    for index in range(torch.cuda.device_count()):
        gpu: Any = torch.cuda.get_device_properties(index)
        device = torch.device("cuda", index)
        arch, backend = architecture(device), native_backend(device)
        found[f"GPU {index}"] = (
            f"{gpu.name}, {arch}, {gpu.multi_processor_count} compute units: backend {backend}"
        )
    return found or {"GPU": "none that torch can use"}


def _hip_runtime() -> dict[str, str]:
    import torch

    from f4gemm.launcher.drivers.hip_runtime import mapped_runtimes, runtime

    if not torch.version.hip:
        return {}
    runtime()
    return {"HIP runtime": f"{torch.version.hip} from {', '.join(mapped_runtimes())}"}


def _aiter_objects() -> dict[str, str]:
    installed, unverified = catalog.installed(), catalog.unverified()
    text = f"{len(installed)} of {len(catalog.known())}"
    if folders := sorted({str(obj.path.parent) for obj in installed.values() if obj.path}):
        text += f", in {', '.join(folders)}"
    if unverified:
        text += f"; unknown or changed: {', '.join(unverified)}"
    return {"aiter's objects": text}


def _our_objects() -> dict[str, str]:
    images = [obj.image() for obj in built_objects().values()]
    return {"our objects": f"{len(images)}, each matching its checksum"}


def _tables() -> dict[str, str]:
    return {f"{arch} tables": ", ".join(map(str, default_tables(arch))) or "none" for arch in GPUS}
