"""The parts of a checkpoint that belong to transformers, imported only to build a model."""

import importlib.util
import json
import re
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from f4gemm._errors import ArgumentError, MissingDependencyError
from f4gemm.serving.experts import Experts
from f4gemm.serving.folder import CONFIG, Stored, read_json
from f4gemm.serving.linear import Linear

GENERATION_CONFIG = "generation_config.json"
OTHER_FORMATS = ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".ot", ".tflite"
# The end of a packed tensor's name, and that of the float tensor which transformers' rules know.
_PACKED_ENDINGS = {
    re.compile(r"(?<=\.experts\.)(\d+\.\w+\.\w+|\w+_(blocks|scales|bias))$"): "down_proj",
    re.compile(r"(?<=\.)(weight_packed|weight_scale|weight_shape|input_scale)$"): "weight",
}


def imported(task: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise MissingDependencyError(
            f"{task} needs transformers: pip install transformers accelerate"
        ) from error
    return transformers


def model_class(config: Any) -> Any:
    """The class that saved the checkpoint, so that a vision-language model keeps its vision."""
    transformers = imported("building a model")
    name = next(iter(config.architectures or ()), "")
    named = getattr(transformers, name, None)
    fits = isinstance(config, getattr(named, "config_class", None) or ())
    return named if fits else transformers.AutoModelForCausalLM


def taken_quantization(config: Any) -> dict[str, Any] | None:
    """Removes it from `config`. Vision-language models may keep it with their language model."""
    parts = config, config.get_text_config(decoder=True)
    found = [vars(part).pop("quantization_config", None) for part in parts]
    return next((dict(each) for each in found if each), None)


def downloaded(name: str) -> Path:
    """The folder of a model on the Hub, without its subfolders or its weights in other formats."""
    imported("a model on the Hub")
    from huggingface_hub import snapshot_download

    try:
        unwanted = ["*/*", *(f"*{ending}" for ending in OTHER_FORMATS)]
        return Path(snapshot_download(name, ignore_patterns=unwanted))
    except (OSError, ValueError) as fault:
        raise ArgumentError(
            f"{name!r} is no folder, and cannot be fetched from the Hub: {summary(fault)}"
        ) from fault


def summary(fault: Exception) -> str:
    """Its first line. transformers meets a bad setting with any class of error, even KeyError."""
    if isinstance(fault, OSError | ValueError):
        return str(fault).partition("\n")[0]
    return " ".join(f"{type(fault).__name__}: {fault}".split())


def check_documents(folder: Path, *optional: str) -> None:
    """transformers misnames the faults of these files, and skips a faulty generation config."""
    present = [name for name in (GENERATION_CONFIG, *optional) if (folder / name).exists()]
    for path in (folder / name for name in (CONFIG, *present)):
        read_json(path)
        if json.detect_encoding(path.read_bytes()) != "utf-8":
            raise ArgumentError(
                f"{path} has a byte order mark or is not UTF-8, so transformers cannot read it; "
                "save it as UTF-8 without a BOM"
            )


def skeleton(folder: Path) -> Any:
    """The folder's model, all on the meta device: it only tells what the tensors are."""
    transformers = imported("reading config.json")
    check_documents(folder)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        kind = model_class(config)
        with torch.device("meta"):
            return getattr(kind, "from_config", kind)(config)
    except Exception as fault:
        reason = summary(fault)
        raise ArgumentError(f"transformers cannot build a model from {folder}: {reason}") from fault


def empty_model(folder: Path) -> nn.Module:
    """The folder's language model with its parameters on the meta device and its buffers real.

    Buffers such as rotary frequencies are computed, not stored, so `torch.device("meta")` won't do.
    """
    transformers = imported("building a model from config.json")
    check_documents(folder)
    builder = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        # Tying assigns a parameter that is already there, and it must stay the same object.
        if parameter.is_meta or threading.get_ident() != builder:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        taken_quantization(config)
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        if (folder / GENERATION_CONFIG).exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    except Exception as fault:
        reason = summary(fault)
        raise ArgumentError(
            f"transformers cannot build a language model from {folder} ({reason}); "
            "build it yourself and pass it as `model`"
        ) from fault
    finally:
        hook.remove()
    built: nn.Module = model.eval()
    return built


def renamed(model: nn.Module, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """The tensors under the model's names. transformers saves many models under older ones."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(model, transformers.PreTrainedModel):
        return dict(stored)
    if not importlib.util.find_spec("transformers.conversion_mapping"):  # before version 5
        return dict(stored)
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    known: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    known |= model.named_buffers(remove_duplicate=False)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Linear):
            known[f"{name}.weight"] = module.shuffled_weight
        elif isinstance(module, Experts):
            known[f"{name}.down_proj"] = module.get_buffer("shuffled_down")
    found: dict[str, Stored] = {}
    for key, tensor in stored.items():
        readings = [(end[0], like) for p, like in _PACKED_ENDINGS.items() if (end := p.search(key))]
        name = key
        for ending, like in (*readings, ("", "")):
            as_float = key.removesuffix(ending) + like
            new, _ = rename_source_key(as_float, rules, [], model.base_model_prefix, known)
            if as_float in known or new in known:
                name = key if as_float in known else new.removesuffix(like) + ending
                break
        found[key if name in stored or name in found else name] = tensor
    return found


def is_unused(model: nn.Module, name: str) -> bool:
    """Whether the model says that checkpoints may hold this extra, such as a draft layer."""
    unused = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, name) for pattern in unused)


def note_untied(model: Any, name: str) -> None:
    """Or transformers would tie the head to the embedding again, now or in a saved copy."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if head is not None and head is model.get_submodule(name.rpartition(".")[0]):
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False


def documents(model: Any) -> dict[str, dict[str, Any]]:
    """The JSON files that describe a transformers model; none for any other."""
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return {}
    described = {"architectures": [type(model).__name__], "dtype": str(model.dtype).split(".")[1]}
    found = {"config.json": json.loads(model.config.to_json_string()) | described}
    if getattr(model, "generation_config", None) is not None:
        found[GENERATION_CONFIG] = json.loads(model.generation_config.to_json_string())
    return found
