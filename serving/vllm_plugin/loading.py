"""What dense layers and experts share while vLLM loads them."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.utils import replace_parameter

log = init_logger("vllm.f4gemm")


def as_bytes(loader: Callable[..., Any]) -> Callable[..., Any]:
    """Checkpoints also hold MXFP4 as int8, fp4 pairs and e8m0, which a copy would convert."""

    @wraps(loader)
    def load(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        if loaded_weight.itemsize > 1 and loaded_weight.is_floating_point():
            loaded_weight = loaded_weight.to(torch.float8_e8m0fnu)  # scales, as powers of two
        return loader(param, loaded_weight.view(torch.uint8), *args, **kwargs)

    return load


def replace_parameters(layer: Any, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        replace_parameter(layer, name, tensor)
