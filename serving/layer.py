"""What `Linear` and `Experts` share: checked settings, and a state dict that is not shuffled."""

from collections.abc import Container
from numbers import Integral
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from f4gemm._errors import ArgumentError
from f4gemm.quant.checks import FLOAT_DTYPES
from f4gemm.quant.constants import Precision, Rounding


def setting(name: str) -> Any:
    """An attribute that lives in the layer's prebuilt options, and is checked when it is set."""

    def assign(layer: "PackedLayer", value: Any) -> None:
        layer._configure(**layer._settings() | {name: value})

    return property(lambda layer: layer._settings()[name], assign)


class PackedLayer(nn.Module):
    """Holds its weights shuffled, as buffers that are not saved, so that torch moves them."""

    _STATE_DICT_ONLY: ClassVar[tuple[str, ...]]
    _uneven = False  # see quant/evenness.py
    precision: Precision = setting("precision")
    rounding: Rounding = setting("rounding")
    batch_invariant: bool = setting("batch_invariant")

    def __setattr__(self, name: str, value: Any) -> None:
        # torch would accept these: no call would read them, yet they would be saved.
        if name in self._STATE_DICT_ONLY:
            raise ArgumentError(
                f"{name} cannot be assigned, since this layer holds shuffled MXFP4; use "
                "load_state_dict, or exclude a layer that is tied to another from quantize_model"
            )
        super().__setattr__(name, value)

    @property
    def _device(self) -> torch.device:
        return next(self.buffers()).device

    def _settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def _configure(self, **settings: Any) -> None:
        raise NotImplementedError

    def _note_scales(self, uneven: bool) -> None:
        if uneven != self._uneven:
            self._uneven = uneven
            self._configure(**self._settings())

    def _unpacked(self) -> dict[str, Tensor]:
        """The state dict's entries that stand for the shuffled buffers."""
        raise NotImplementedError

    def _keys(self, given: Container[str]) -> list[str]:
        """The keys of those entries, as a state dict with the `given` keys spells them."""
        raise NotImplementedError

    def _load(self, tensors: dict[str, Tensor], assign: bool) -> None:
        """In place unless `assign`, so that captured graphs see the new weights."""
        raise NotImplementedError

    def _format_repr(self) -> str:
        rule = f", rounding={self.rounding!r}" if self.precision == "w4a4" else ""
        mode = ", batch_invariant=True" if self.batch_invariant else ""
        return f"format=mxfp4, precision={self.precision!r}{rule}{mode}"

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update({prefix + key: tensor for key, tensor in self._unpacked().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        unexpected: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected, error_msgs
        )
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        keys = self._keys(given)
        unexpected_keys += [key for key in unexpected if key.removeprefix(prefix) not in keys]
        missing = [prefix + key for key in keys if key not in given]
        missing_keys += missing
        if 0 < len(missing) < len(keys):
            error_msgs.append(
                f"{missing[0]} is missing, and MXFP4 values and scales load only together; "
                "to quantize float weights, load them first and then call quantize_model"
            )
        elif not missing:
            assign = local_metadata.get("assign_to_params_buffers", False)
            has_data = not getattr(given[keys[0]], "is_meta", True)
            try:
                if has_data and not assign and self._device.type == "meta":
                    raise ArgumentError(
                        f"{keys[0]} cannot be copied to the meta device; pass assign=True"
                    )
                self._load({key: given[key] for key in keys}, assign)
            except ArgumentError as fault:
                error_msgs.append(f"{prefix}{fault}")


def check_dtype(dtype: object) -> None:
    if dtype not in (None, *FLOAT_DTYPES):
        raise ArgumentError(f"dtype is {dtype!r}; pass torch.bfloat16, float16 or float32")


def whole_number(name: str, value: object, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise ArgumentError(f"{name} is {value!r}; pass a whole number from {least} to {most:,}")
    return int(value)
