"""How a layer of experts holds its weights, and how they go to and from a state dict."""

from collections.abc import Container, Iterable, Mapping

import torch
from torch import Tensor

from f4gemm._errors import ArgumentError
from f4gemm.launcher.validate import bad_shape
from f4gemm.quant.checks import FLOAT_DTYPES, PACKED_DTYPES, check_tensor, scale_bytes
from f4gemm.quant.constants import BLOCK, BLOCK_BYTES, WEIGHT_TILE_ROWS, ceil_div, round_up
from f4gemm.serving import weights
from f4gemm.serving.layer import PackedLayer
from f4gemm.serving.weights import PackedWeight

PROJECTIONS = "gate_up", "down"


class ExpertStacks(PackedLayer):
    """A shuffled stack and a bias for each projection."""

    _STATE_DICT_ONLY = "gate_up", "gate_up_scale", "down", "down_scale", "gate_up_bias"
    num_experts: int
    hidden_size: int
    intermediate_size: int
    interleaved: bool
    shuffled_gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def _shape(self, name: str) -> tuple[int, int, int]:
        """Of a projection's float weights."""
        experts, hidden, size = self.num_experts, self.hidden_size, self.intermediate_size
        return (experts, hidden, size) if name == "down" else (experts, 2 * size, hidden)

    def _padded_shape(self, name: str) -> tuple[int, int, int]:
        """gate_up's results are down's input, so they fill whole blocks."""
        experts, n, k = self._shape(name)
        return experts, n if name == "down" else round_up(n, 2 * BLOCK), k

    def _gate_up_rows(self) -> tuple[Tensor, Tensor]:
        """For each row of a checkpoint's gate_up, the row that we hold it in, and its channel.

        We alternate a tile of the gate with one of the up projection, so that a kernel has both
        of a channel's sums at hand.
        """
        row, size = torch.arange(2 * self.intermediate_size, device="cpu"), self.intermediate_size
        is_up, channel = (row % 2, row // 2) if self.interleaved else (row // size, row % size)
        return channel + (channel // WEIGHT_TILE_ROWS + is_up) * WEIGHT_TILE_ROWS, channel

    def _allocate(self, device: torch.device | str | None) -> torch.device:
        for name in PROJECTIONS:
            weight = weights.zeros(self._padded_shape(name), device)
            self.register_buffer(f"shuffled_{name}", weight._values, persistent=False)
            self.register_buffer(f"shuffled_{name}_scale", weight._scales, persistent=False)
        return weight.device

    def _add_bias(self, name: str, dtype: torch.dtype | None) -> None:
        shape = self._padded_shape(name)[:2]
        zeros = None if dtype is None else torch.zeros(shape, dtype=dtype, device=self._device)
        plain = name == "down"
        self.register_buffer("down_bias" if plain else "shuffled_gate_up_bias", zeros, plain)

    def _bias(self, name: str) -> Tensor | None:
        return self.down_bias if name == "down" else self.shuffled_gate_up_bias

    def _weight(self, name: str) -> PackedWeight:
        values, scales = (self.get_buffer(f"shuffled_{name}{end}") for end in ("", "_scale"))
        return PackedWeight(_values=values, _scales=scales, _shape=self._padded_shape(name))

    def _check(self, given: Mapping[str, Tensor], shapes: Mapping[str, Iterable[int]]) -> None:
        biases = {f"{name}_bias": self._shape(name)[:2] for name in PROJECTIONS}
        for key, tensor in given.items():
            if key in biases:
                check_tensor(key, tensor, FLOAT_DTYPES)
            if list(tensor.shape) != (expected := list({**shapes, **biases}[key])):
                sizes = "E = {}, H = {} and I = {}".format(*self._shape("down"))
                bad_shape(key, tensor, f"for {sizes} it must be {expected}")
            if tensor.is_meta and self._device.type != "meta":
                raise ArgumentError(f"{key} is on the meta device; load its weights first")

    def _store(self, expert: int, tensors: Mapping[str, Tensor]) -> None:
        """Write one expert's part of each entry of a state dict."""
        held = {key: tensor.detach().to(self._device) for key, tensor in tensors.items()}
        rows, height = self._gate_up_rows()[0].to(self._device), self._padded_shape("gate_up")[1]
        for key in [key for key in held if key.startswith("gate_up")]:
            padded = held[key].new_zeros(height, *held[key].shape[1:])
            held[key] = padded.index_copy_(0, rows, held[key])
        for name in PROJECTIONS:
            # Only gate_up can take the fp8 tensor cores, and one uneven expert rules them out.
            examine = name == "gate_up" and not self._uneven
            one = weights.shuffled(held[name], held[f"{name}_scale"], examine=examine)
            stack = self._weight(name)
            stack._values[expert], stack._scales[expert] = one._values, one._scales
            self._note_scales(self._uneven or one._uneven)
            if (bias := self._bias(name)) is not None and f"{name}_bias" in held:
                bias[expert] = held[f"{name}_bias"]

    def _unpacked(self) -> dict[str, Tensor]:
        rows = self._gate_up_rows()[0]
        state = [tensor[:, rows] for tensor in self._weight("gate_up").unpack()]
        state += self._weight("down").unpack()
        if self.shuffled_gate_up_bias is not None:
            state.append(self.shuffled_gate_up_bias[:, rows])
        return dict(zip(self._keys(()), state, strict=True))

    def _keys(self, given: Container[str]) -> list[str]:
        has_bias = self.shuffled_gate_up_bias is not None
        return [key for key in self._STATE_DICT_ONLY if key != "gate_up_bias" or has_bias]

    def _load(self, tensors: dict[str, Tensor], assign: bool) -> None:
        tensors, shapes = as_bytes(tensors), {}
        for name in PROJECTIONS:
            experts, n, k = self._shape(name)
            shapes[name] = experts, n, ceil_div(k, BLOCK) * BLOCK_BYTES
            shapes[f"{name}_scale"] = experts, n, ceil_div(k, BLOCK)
        self._check(tensors, shapes)
        if assign:
            self._allocate(tensors["gate_up"].device)
            self._add_bias("gate_up", getattr(tensors.get("gate_up_bias"), "dtype", None))
        self._note_scales(False)
        for expert in range(self.num_experts):
            self._store(expert, {key: tensor[expert] for key, tensor in tensors.items()})


def as_bytes(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Values and scales in one form, from those that checkpoints use."""
    result = dict(tensors)
    for name in PROJECTIONS:
        values = check_tensor(name, tensors[name], (*PACKED_DTYPES, torch.int8)).view(torch.uint8)
        result[name] = values.flatten(2) if values.shape[3:] == (BLOCK_BYTES,) else values
        result[f"{name}_scale"] = scale_bytes(f"{name}_scale", tensors[f"{name}_scale"])
    return result
