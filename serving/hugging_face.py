"""The parts of a checkpoint that belong to transformers, imported only to build a model."""

import json
import threading
from pathlib import Path
from typing import Any

from torch import nn

from f4gemm._errors import ArgumentError, MissingDependencyError


def empty_model(folder: Path) -> nn.Module:
    """The folder's language model with its parameters on the meta device and its buffers real.

    Buffers such as rotary frequencies are computed, not stored, so `torch.device("meta")` won't do.
    """
    try:
        import transformers
    except ImportError as error:
        raise MissingDependencyError(
            "building a model from config.json needs transformers: pip install transformers; "
            "or build it yourself and pass it as `model`"
        ) from error
    builder = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        # Tying assigns a parameter that is already there, and it must stay the same object.
        if parameter.is_meta or threading.get_ident() != builder:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        if (folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    except (OSError, ValueError) as fault:
        reason = str(fault).partition("\n")[0]
        raise ArgumentError(
            f"transformers cannot build a language model from {folder} ({reason}); "
            "build it yourself and pass it as `model`"
        ) from fault
    finally:
        hook.remove()
    built: nn.Module = model.eval()
    return built


def documents(model: Any) -> dict[str, dict[str, Any]]:
    """The JSON files that describe a transformers model; none for any other."""
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return {}
    described = {"architectures": [type(model).__name__], "dtype": str(model.dtype).split(".")[1]}
    found = {"config.json": json.loads(model.config.to_json_string()) | described}
    if getattr(model, "generation_config", None) is not None:
        found["generation_config.json"] = json.loads(model.generation_config.to_json_string())
    return found
