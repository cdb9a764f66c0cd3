"""`from_pretrained`: a transformers model in MXFP4, from a packed or a float checkpoint."""

import copy
import os
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from f4gemm._errors import ArgumentError
from f4gemm.serving import checkpoint, folder, hugging_face, patterns, schemes
from f4gemm.serving.layer import PackedLayer
from f4gemm.serving.warmup import warmup_to_check

# transformers takes these for each file that it fetches, the configuration as well as the weights.
_DOWNLOAD_OPTIONS = (
    "cache_dir",
    "code_revision",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_SHARD_INSTEAD = "use device_map, or shard the layers yourself"
_REFUSED_OPTIONS = {
    "quantization_config": "use precision and exclude",
    "gguf_file": "pass a safetensors checkpoint",
    "distributed_config": _SHARD_INSTEAD,
    "tp_plan": _SHARD_INSTEAD,
    "tp_size": _SHARD_INSTEAD,
}


def from_pretrained(
    name_or_path: str | PathLike[str],
    *,
    precision: patterns.Precisions | None = None,
    exclude: Iterable[str] | str | None = None,
    **transformers_options: Any,
) -> Any:
    """A transformers model whose linear layers and experts are `Linear` and `Experts`.

    An MXFP4 checkpoint of gpt-oss, AMD Quark or compressed-tensors runs at the precision that it
    declares. A float one is quantized a layer at a time as it loads, except for `exclude`, and runs
    at `"w4a16"`. `precision` overrides both. The two arguments are as for `quantize_model`, and the
    other options, such as `device_map` and `dtype`, go to transformers.
    """
    if not isinstance(name_or_path, str | PathLike):
        kind = type(name_or_path).__name__
        raise ArgumentError(f"name_or_path is a {kind}; pass a folder, or a name on the Hub")
    for option, advice in _REFUSED_OPTIONS.items():
        if transformers_options.pop(option, None) is not None:
            raise ArgumentError(f"f4gemm.from_pretrained does not support {option}; {advice}")
    hugging_face.imported("from_pretrained")
    from f4gemm.serving.quantizer import LoadingConfig

    source = os.path.expanduser(name_or_path)
    if os.path.isfile(source):
        raise ArgumentError(f"{source!r} is a file; pass the folder that holds config.json")
    config, options = _config(source, transformers_options)
    declared = hugging_face.taken_quantization(config)
    if declared is None:
        excluded = None if exclude is None else patterns.checked("exclude", exclude)
        options["quantization_config"] = LoadingConfig(precision=precision, exclude=excluded)
    elif exclude is not None:
        raise ArgumentError("exclude is for float checkpoints, and this one is already quantized")
    else:
        schemes.read({"quantization_config": declared})  # refuses before any weight is downloaded
        # As an argument, transformers would reject it for differing from the checkpoint's method.
        config.quantization_config = LoadingConfig(precision=precision, declared=declared).to_dict()

    wants_report = options.get("output_loading_info", False)
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}  # for _check_loaded
    model_class = hugging_face.model_class(config)
    model, report = model_class.from_pretrained(source, config=config, **options)
    _check_loaded(report)
    surplus = report["unexpected_keys"]
    if declared is None:  # many have extras, such as a draft head, which transformers reports
        modules = model.named_modules(remove_duplicate=False)
        ours = tuple(f"{name}." for name, module in modules if isinstance(module, PackedLayer))
        surplus = [name for name in surplus if name.startswith(ours)]
    checkpoint.check_surplus(model, surplus)
    warmup_to_check(model)
    return (model, report) if wants_report else model


def _config(source: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's configuration, and the options that are not settings of it."""
    from transformers import AutoConfig, PreTrainedConfig

    given = options.pop("config", None) or source
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given), options
    if (local := Path(given, options.get("subfolder") or "")).is_dir():
        hugging_face.check_documents(local, folder.INDEX)
    download = {key: options[key] for key in _DOWNLOAD_OPTIONS if key in options}
    dtype = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
    try:
        config, rest = AutoConfig.from_pretrained(given, return_unused_kwargs=True, **options)
    except Exception as fault:
        reason = hugging_face.summary(fault)
        what = "describes no model" if local.is_dir() else "is no folder, nor a model on the Hub"
        raise ArgumentError(f"{given!r} {what} that transformers can load: {reason}") from fault
    return config, rest | download | dtype


def _check_loaded(report: Mapping[str, Any]) -> None:
    """transformers fills such weights with random values, and only logs it."""
    if mismatched := sorted(report["mismatched_keys"]):
        name, stored, wanted = mismatched[0]
        raise ArgumentError(
            f"{name} is {list(stored)} in the checkpoint, but the model takes {list(wanted)}"
        )
    if missing := sorted(report["missing_keys"]):
        others = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise ArgumentError(f"the model needs {missing[0]}{others}, which the checkpoint lacks")
