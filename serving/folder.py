"""A checkpoint folder: config.json and one or more safetensors files."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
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
_SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Stored(NamedTuple):
    """A tensor in an open file. `dtype` is safetensors' name for it."""

    file: Any
    name: str
    shape: tuple[int, ...]
    dtype: str
    part: int | None = None  # stands for this entry of its first dimension

    @property
    def owner(self) -> str:
        return self.name.rpartition(".")[0]

    def read(self) -> Tensor:
        file, name, part = self.file, self.name, self.part
        tensor: Tensor = file.get_tensor(name) if part is None else file.get_slice(name)[part]
        return tensor


def checked(
    stored: Mapping[str, Stored], name: str, shapes: Mapping[str, tuple[int, ...]]
) -> Stored:
    """The tensor `name`, if it has one of these dtypes and the shape that goes with it."""
    if (found := stored.get(name)) is None:
        raise ArgumentError(f"the model needs {name}, which the checkpoint lacks")
    if shapes.get(found.dtype) != found.shape:
        usual = found.dtype if found.dtype in shapes else next(iter(shapes))
        raise ArgumentError(
            f"{name} is {found.dtype} {list(found.shape)} in the checkpoint, but the model takes "
            f"{usual} {list(shapes[usual])}"
        )
    return found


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
def opened(paths: Iterable[Path]) -> Iterator[dict[str, Stored]]:
    """Every tensor of the checkpoint, by name. Only headers are read until `Stored.read`."""
    with ExitStack() as files:
        tensors: dict[str, Stored] = {}
        for path in paths:
            try:
                file = files.enter_context(safe_open(path, "pt"))
            except (OSError, SafetensorError) as fault:
                raise ArgumentError(f"cannot read {path}: {fault}; download it again") from None
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if name in tensors:
                    raise ArgumentError(
                        f"{name!r} is in two files of {path.parent}; remove stale ones"
                    )
                header = file.get_slice(name)
                tensors[name] = Stored(file, name, tuple(header.get_shape()), header.get_dtype())
        yield tensors


def check_vacant(folder: Path) -> None:
    try:
        for place in (folder.parent, folder):
            warn_of_drafts(place, folder.name)
        taken = os.path.exists(folder) and (not folder.is_dir() or any(folder.iterdir()))
    except OSError as fault:
        raise ArgumentError(f"cannot write {folder}: {fault}") from None
    if taken:
        raise ArgumentError(f"path is {str(folder)!r}, which exists; pass a new or empty folder")


def write(
    folder: Path,
    tensors: Iterable[tuple[str, Tensor]],
    documents: Mapping[str, Any],
    copies: Iterable[Path] = (),
    shard_bytes: int | None = None,
) -> None:
    """Write tensors, JSON and copies of files. Until all are there, `folder` is no checkpoint."""
    check_vacant(folder)
    # An existing folder is filled and not replaced: it may be a mount point, or someone's cwd.
    existed = os.path.exists(folder)
    draft = (folder if existed else folder.parent) / f".{folder.name}.{uuid.uuid4().hex}.tmp"
    try:
        draft.mkdir(parents=True)
        for path in copies:
            shutil.copyfile(path, draft / path.name)
        shards, size = _write_shards(draft, tensors, shard_bytes or SHARD_BYTES)
        if len(shards) > 1:
            index = {
                "metadata": {"total_size": size},
                "weight_map": {name: file for file, names in shards.items() for name in names},
            }
            documents = {**documents, INDEX: index}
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


def weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX).exists():
        listed = read_json(folder / INDEX).get("weight_map")
        if not isinstance(listed, dict) or not all(map(_is_file_name, listed.values())):
            raise ArgumentError(f"{folder / INDEX} needs a weight_map of files in its own folder")
        return [folder / name for name in sorted(set(listed.values()))]
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if found := sorted(folder.glob("*.safetensors")):
        return found
    raise ArgumentError(f"path is {str(folder)!r}, which holds no .safetensors file")


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


def _write_shards(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], limit: int
) -> tuple[dict[str, list[str]], int]:
    """Holds one shard at a time. Returns the names in each file, and the bytes in all."""
    groups: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    total = start = 0

    def flush() -> None:
        save_file(shard, folder / str(len(groups)), metadata={"format": "pt"})
        groups.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and total - start + tensor.nbytes > limit:
            flush()
            start = total
        shard[name] = tensor.cpu().contiguous()
        total += tensor.nbytes
    flush()
    count = len(groups)
    files = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    shards = dict(zip(files if count > 1 else [_SINGLE], groups, strict=True))
    for number, file in enumerate(shards):
        (folder / str(number)).replace(folder / file)
    return shards, total
