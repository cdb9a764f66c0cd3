"""A checkpoint folder: config.json and one or more safetensors files."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from f4gemm._errors import ArgumentError
from f4gemm._files import warn_of_drafts

CONFIG = "config.json"
SHARD_BYTES = 5 * 10**9
_MAX_JSON_BYTES = 256 << 20  # the index of a trillion-parameter model is 60 MB
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Stored(NamedTuple):
    """A tensor in an open file. `dtype` is safetensors' name for it."""

    file: Any
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> Tensor:
        tensor: Tensor = self.file.get_tensor(self.name)
        return tensor


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {_MAX_JSON_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError) as fault:
        raise ArgumentError(f"cannot read {path}: {fault}") from None
    return content


@contextmanager
def opened(folder: Path) -> Iterator[dict[str, Stored]]:
    """Every tensor of the checkpoint, by name. Only headers are read until `Stored.read`."""
    with ExitStack() as files:
        tensors: dict[str, Stored] = {}
        for path in _files(folder):
            try:
                file = files.enter_context(safe_open(path, "pt"))
            except (OSError, SafetensorError) as fault:
                raise ArgumentError(f"cannot read {path}: {fault}; download it again") from None
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if name in tensors:
                    raise ArgumentError(f"{name!r} is in two files of {folder}; remove stale ones")
                header = file.get_slice(name)
                tensors[name] = Stored(file, name, tuple(header.get_shape()), header.get_dtype())
        yield tensors


def write(folder: Path, tensors: Mapping[str, Tensor], documents: Mapping[str, Any]) -> None:
    """Write the tensors and JSON documents. Until all are written, `folder` is no checkpoint."""
    # An existing folder is filled and not replaced: it may be a mount point, or someone's cwd.
    existed = os.path.exists(folder)
    draft = (folder if existed else folder.parent) / f".{folder.name}.{uuid.uuid4().hex}.tmp"
    try:
        for place in (folder.parent, folder):
            warn_of_drafts(place, folder.name)
        if existed and (not folder.is_dir() or any(folder.iterdir())):
            raise ArgumentError(
                f"path is {str(folder)!r}, which exists; pass a new or empty folder"
            )
        draft.mkdir(parents=True)
        shards = _shards(tensors)
        for file, names in shards.items():
            on_cpu = {name: tensors[name].cpu().contiguous() for name in names}
            save_file(on_cpu, draft / file, metadata={"format": "pt"})
        if len(shards) > 1:
            index = {
                "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
                "weight_map": {name: file for file, names in shards.items() for name in names},
            }
            documents = {**documents, _INDEX: index}
        for file, document in documents.items():
            (draft / file).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        for file in shards:  # safetensors makes them private, and a server may be another user
            shutil.copymode(draft / CONFIG, draft / file)
        if existed:
            for path in sorted(draft.iterdir(), key=lambda path: path.name == CONFIG):
                path.replace(folder / path.name)
        else:
            draft.replace(folder)
    except (OSError, SafetensorError) as fault:
        raise ArgumentError(f"cannot write {folder}: {fault}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _files(folder: Path) -> list[Path]:
    if (folder / _INDEX).exists():
        listed = read_json(folder / _INDEX).get("weight_map")
        if not isinstance(listed, dict) or not all(map(_is_file_name, listed.values())):
            raise ArgumentError(f"{folder / _INDEX} needs a weight_map of files in its own folder")
        return [folder / name for name in sorted(set(listed.values()))]
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if found := sorted(folder.glob("*.safetensors")):
        return found
    raise ArgumentError(f"path is {str(folder)!r}, which holds no .safetensors file")


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


def _shards(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    groups: list[list[str]] = [[]]
    size = 0
    for name, tensor in tensors.items():
        if groups[-1] and size + tensor.nbytes > SHARD_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += tensor.nbytes
    if len(groups) == 1:
        return {_SINGLE: groups[0]}
    return {
        f"model-{number:05}-of-{len(groups):05}.safetensors": names
        for number, names in enumerate(groups, 1)
    }
