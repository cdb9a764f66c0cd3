"""A float checkpoint to an MXFP4 one in Quark's format, a matrix at a time, with no model loaded.

Tensors keep the names that they have, which are those that servers expect of the model.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from f4gemm._errors import ArgumentError, warn
from f4gemm.quant import format
from f4gemm.quant.constants import BLOCK, Precision
from f4gemm.serving import checkpoint, convert, folder, hugging_face, patterns, schemes
from f4gemm.serving.expert_stacks import PROJECTIONS
from f4gemm.serving.experts import Experts
from f4gemm.serving.folder import Stored
from f4gemm.serving.stored_layers import FLOAT_NAMES, expert_naming, stacked_naming

SHARD_BYTES = 10**9  # gathering one among the temporaries can take three times its size
_WEIGHT_FILES = ".safetensors", ".index.json", *hugging_face.OTHER_FORMATS


class _Piece(NamedTuple):
    """A float matrix or bias, whose rows are shared equally among the layers named."""

    stored: Stored
    names: Sequence[str]
    transposed: bool = False


@dataclass
class ConvertedLayer:
    name: str
    precision: Precision
    pieces: list[_Piece]
    stored_as: str
    weights: int = 0
    squares: float = 0
    squared_error: float = 0

    @property
    def error(self) -> float:
        """Of the rounded weights, relative and in norm."""
        return math.sqrt(self.squared_error / (self.squares or 1))


def convert_folder(
    source: Path,
    target: Path,
    precision: patterns.Precisions,
    exclude: Sequence[str],
    device: torch.device,
    progress: Callable[[int, int], None],
) -> list[ConvertedLayer]:
    """`progress` gets the values done and those in all. The output head is never converted."""
    described = folder.read_json(source / folder.CONFIG)
    model = hugging_face.skeleton(source)
    if hugging_face.taken_quantization(model.config):
        raise ArgumentError(f"{source} has a quantization_config; pass a float checkpoint")
    with folder.opened(folder.weight_files(source)) as files:
        stored = hugging_face.renamed(model, files)
        layers = _planned(model, stored, precision, exclude)
        converted = {piece.stored.name for layer in layers for piece in layer.pieces}
        kept = [tensor for name, tensor in files.items() if name not in converted]
        _check_extras(model, layers, [k for k in stored if stored[k].name not in converted])
        described["quantization_config"] = _quark_config(model, layers, kept)
        total, done = sum(math.prod(tensor.shape) for tensor in files.values()), 0

        def read(stored: Stored) -> Tensor:
            nonlocal done
            progress(done, total)
            done += (tensor := stored.read()).numel()
            return tensor

        def tensors() -> Iterator[tuple[str, Tensor]]:
            yield from ((stored.name, read(stored)) for stored in kept)
            for layer in layers:
                for piece in layer.pieces:
                    yield from _packed(layer, piece, read(piece.stored).to(device))
            progress(done, total)

        folder.write(
            target, tensors(), {folder.CONFIG: described}, _companions(source), SHARD_BYTES
        )
    return layers


def _planned(
    model: Any, stored: Mapping[str, Stored], precision: patterns.Precisions, exclude: Sequence[str]
) -> list[ConvertedLayer]:
    """Every layer to convert, once its tensors are seen to be there."""
    candidates = convert.chosen_layers(model, [*convert.head_names(model), *exclude])
    found = {}
    widths: Sequence[int]
    for name, *_ in candidates:
        module = model.get_submodule(name)
        empty = convert.empty_replacement(name, module)
        if isinstance(empty, Experts):
            widths = empty.hidden_size, empty.intermediate_size
        else:
            widths = [empty.in_features]
        if any(width % BLOCK for width in widths):
            warn(f"{name} stays in floats: other readers need its inputs in whole blocks of 32")
        elif isinstance(empty, Experts):
            found[name] = _expert_pieces(name, module, empty, stored)
        else:
            weight = _floats(stored, f"{name}.weight", module.weight.shape)
            if is_conv1d := not isinstance(module, nn.Linear):
                warn("Quark does not quantize Conv1D layers, so only f4gemm reads the result")
            found[name] = weight.owner, [_Piece(weight, [weight.owner], is_conv1d)]
    if not found:
        raise ArgumentError("the model has no linear layer or experts left to quantize")
    chosen = patterns.precisions(precision, [[name] for name in found])
    return [
        ConvertedLayer(name, chosen.get(name, "w4a16"), pieces, stored_as)
        for name, (stored_as, pieces) in found.items()
    ]


def _check_extras(model: Any, layers: list[ConvertedLayer], kept: list[str]) -> None:
    """An extra tensor in a converted layer would change its result. Others may be for a server."""
    known = model.state_dict()
    extras = [name for name in kept if name not in known]
    inside = tuple(f"{layer.name}." for layer in layers)
    checkpoint.check_surplus(model, [name for name in extras if name.startswith(inside)])
    try:  # transformers joins the tensors of experts that stay in floats
        checkpoint.check_surplus(model, [name for name in extras if ".experts." not in name])
    except ArgumentError as fault:
        warn(f"all tensors are copied, but f4gemm's own loaders will refuse the result: {fault}")


def _expert_pieces(
    name: str, module: Any, empty: Experts, stored: Mapping[str, Stored]
) -> tuple[str, list[_Piece]]:
    """What the checkpoint calls the layer, and its tensors. Quark stores experts one by one."""
    pieces, experts = [], range(empty.num_experts)
    if (stack := stored.get(f"{name}.down_proj")) is None:
        for projection, parts in zip(PROJECTIONS, expert_naming(name, stored), strict=True):
            _, n, k = empty._shape(projection)
            for key in (f"{name}.{expert}.{part}.weight" for expert in experts for part in parts):
                weight = _floats(stored, key, (n // len(parts), k))
                pieces.append(_Piece(weight, [weight.owner]))
        return weight.owner.rsplit(".", 2)[0], pieces

    stored_as = stack.owner if stack.owner.endswith(".experts") else name
    # Qwen3-VL stores its stacks transposed. At most one of the two is square.
    keys = [f"{projection}_proj" for projection in PROJECTIONS]
    shapes = [getattr(stored.get(f"{name}.{key}"), "shape", None) for key in keys]
    flipped = shapes == [getattr(module, key).mT.shape for key in keys]
    for key, parts in zip(keys, stacked_naming(empty), strict=True):
        held = getattr(module, key)
        stacks = [_floats(stored, f"{name}.{key}", (held.mT if flipped else held).shape)]
        if module.has_bias:
            stacks += [_floats(stored, f"{name}.{key}_bias", getattr(module, f"{key}_bias").shape)]
        for expert in experts:
            names = [f"{stored_as}.{expert}.{part}" for part in parts]
            transposed = module.is_transposed != flipped
            pieces += [_Piece(each._replace(part=expert), names, transposed) for each in stacks]
    return stored_as, pieces


def _floats(stored: Mapping[str, Stored], name: str, shape: Sequence[int]) -> Stored:
    if name not in stored:
        raise ArgumentError(
            f"the checkpoint lacks {name}. If transformers makes it from other tensors, exclude "
            "that layer, or use f4gemm.from_pretrained and save_pretrained"
        )
    return folder.checked(stored, name, dict.fromkeys(FLOAT_NAMES, tuple(shape)))


def _packed(layer: ConvertedLayer, piece: _Piece, floats: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The piece's tensors in the new checkpoint. Adds its error to the layer's."""
    tensors = {"bias": floats}
    if floats.dim() == 2:
        floats = floats.T if piece.transposed else floats
        if not floats.isfinite().all():
            raise ArgumentError(f"{piece.stored.name} holds NaN or infinity")
        values, scales = format.quantize(floats)
        tensors = {"weight": values, "weight_scale": scales}
        layer.weights += floats.numel()
        layer.squares += _sum_of_squares(floats)
        layer.squared_error += _sum_of_squares(format.dequantize(values, scales).sub_(floats))
    for key, tensor in tensors.items():
        for name, rows in zip(piece.names, tensor.chunk(len(piece.names)), strict=True):
            yield f"{name}.{key}", rows.to("cpu", copy=True)


def _sum_of_squares(matrix: Tensor) -> float:
    return float(
        torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32).double().square().sum()
    )


def _quark_config(model: Any, layers: list[ConvertedLayer], kept: list[Stored]) -> dict[str, Any]:
    """Readers match their own model's names or the checkpoint's, so it holds both."""
    activations = {}
    for layer in layers:
        ending = "*" if len(layer.pieces) > 1 else ""  # each expert's projections
        for name in (layer.name, layer.stored_as):
            activations[name + ending] = schemes.Activations(layer.precision)
    exclude = checkpoint.float_modules(model) + [each.owner for each in kept if each.shape[1:]]
    converted = {"", *(layer.name for layer in layers)}
    return schemes.quark_config(activations, sorted(set(exclude) - converted))


def _companions(source: Path) -> list[Path]:
    """The tokenizer, the licence and whatever else is not weights."""
    files = (path for path in sorted(source.iterdir()) if path.is_file())
    others = (path for path in files if not path.name.endswith(_WEIGHT_FILES))
    return [path for path in others if path.name != folder.CONFIG and path.name[0] != "."]
