"""The entry point that vLLM calls in each of its processes. Inert unless switched on.

`configs` replaces vLLM's quantization configs with subclasses. For each layer they read what the
checkpoint has `declared`, check the `limits`, and hand out the classes of `linear` and `experts`.
vLLM loads and shards the weights; `packing` then shuffles them. `declared`, `packing` and `report`
need no vLLM.
"""

import logging
import re

from f4gemm._errors import MissingDependencyError
from f4gemm.launcher import settings

_SERIES = "0.35"
_log = logging.getLogger("vllm.f4gemm")  # under vLLM's logger, which has the handlers


def register() -> None:
    if not settings.serves_vllm():
        return
    try:
        from vllm import __version__ as version
    except ImportError as error:
        raise MissingDependencyError(
            f"F4GEMM_VLLM is set, but vLLM cannot be imported ({error}); "
            f"pip install vllm=={_SERIES}.0, or unset the variable"
        ) from error
    # Weight layouts change between releases, and a mismatch would not always raise. A nightly
    # build, such as 0.35.1.dev9, may be anywhere on the way to the next series.
    if not re.fullmatch(rf"{re.escape(_SERIES)}\.\d+(\.post\d+)?(\+.*)?", version):
        _stay_off(f"it knows the releases of vLLM {_SERIES}, and this is {version}")
        return
    try:
        from f4gemm.serving.vllm_plugin import configs
    except ImportError as error:
        _stay_off(f"this build of vLLM {version} differs from the release ({error})")
        return
    configs.register()


def _stay_off(reason: str) -> None:
    _log.warning(
        "F4GEMM_VLLM is set, but f4gemm stays off: %s. vLLM runs on its own kernels; "
        "for f4gemm's, pip install vllm==%s.0",
        reason,
        _SERIES,
    )
