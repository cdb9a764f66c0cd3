"""`PackedWeight`: MXFP4 weights in the layout that the kernels read."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import register_dataclass

from f4gemm._errors import ArgumentError
from f4gemm.launcher.tracing import is_traced
from f4gemm.quant import format, layouts
from f4gemm.quant.checks import FLOAT_DTYPES, check_tensor, packed_bytes, scale_bytes
from f4gemm.quant.constants import (
    BLOCK,
    BLOCK_BYTES,
    SCALE_TILE_BLOCKS,
    SCALE_TILE_ROWS,
    WEIGHT_TILE_ROWS,
    Rounding,
    ceil_div,
    round_up,
)
from f4gemm.quant.evenness import is_uneven


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PackedWeight:
    """An MXFP4 weight `[N, K]`, or a stack of them `[E, N, K]`, ready for any GPU and precision.

    `pack` makes one from floats, and `PackedWeight.from_quantized` from a checkpoint's tensors.
    """

    __module__ = "f4gemm"  # the name in saved files, which must outlive this file's

    # Both are shuffled, and padded with zeros to whole tiles and no further.
    _values: Tensor
    _scales: Tensor
    _shape: tuple[int, ...]
    _uneven: bool = False  # see quant/evenness.py

    @classmethod
    def from_quantized(cls, packed: Tensor, scales: Tensor) -> "PackedWeight":
        """A copy of unshuffled `packed[..., N, K / 2]` and `scales[..., N, K / 32]`."""
        return shuffled(packed, scales, names=("packed", "scales"))

    @property
    def shape(self) -> torch.Size:
        """That of the float weight, without padding."""
        return torch.Size(self._shape)

    @property
    def device(self) -> torch.device:
        return self._values.device

    @property
    def nbytes(self) -> int:
        """The memory that it holds, padding included."""
        return self._values.nbytes + self._scales.nbytes

    def to(self, device: torch.device | str) -> "PackedWeight":
        """The weight on `device`. As with a tensor, nothing is copied if it is already there."""
        device = usable_device(device)
        return replace(self, _values=self._values.to(device), _scales=self._scales.to(device))

    def unpack(self) -> tuple[Tensor, Tensor]:
        """Unshuffled copies of the values and scales, with K padded to whole blocks."""
        n, k = self._shape[-2:]
        packed = _first_rows(layouts.unshuffle_weight(self._values), n)
        return packed, layouts.unshuffle_scales(self._scales, n, ceil_div(k, BLOCK)).clone()

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, as a float tensor of this weight's shape."""
        return format.dequantize(*self.unpack(), dtype)[..., : self._shape[-1]].contiguous()

    def __repr__(self) -> str:
        return f"PackedWeight(shape={list(self._shape)}, device='{self.device}')"


register_dataclass(PackedWeight, serialized_type_name="f4gemm.PackedWeight")  # for torch.export
torch.serialization.add_safe_globals([PackedWeight])


def pack(weight: Tensor, *, rounding: Rounding = "even") -> PackedWeight:
    """Quantize a float `weight[N, K]`, or a stack `weight[E, N, K]`, of any N and K."""
    if check_tensor("weight", weight, FLOAT_DTYPES).dim() not in (2, 3) or weight.numel() == 0:
        raise ArgumentError(
            f"weight has shape {list(weight.shape)}; pass [N, K] or [E, N, K], none of them 0"
        )
    return shuffled(*quantized(weight, rounding), weight.shape[-1])


def quantized(weight: Tensor, rounding: Rounding) -> tuple[Tensor, Tensor]:
    """A checkpoint's values and scales, with K padded to whole blocks."""
    padding = -weight.shape[-1] % BLOCK
    return format.quantize(pad(weight.detach(), (0, padding)) if padding else weight, rounding)


def zeros(shape: tuple[int, ...], device: torch.device | str | None) -> PackedWeight:
    *experts, n, k = shape
    blocks = ceil_div(k, BLOCK)
    values = *experts, round_up(n, WEIGHT_TILE_ROWS), blocks * BLOCK_BYTES
    scales = *experts, round_up(n, SCALE_TILE_ROWS), round_up(blocks, SCALE_TILE_BLOCKS)
    return PackedWeight(
        _values=torch.zeros(values, dtype=torch.uint8, device=device),
        _scales=torch.zeros(scales, dtype=torch.uint8, device=device),
        _shape=shape,
    )


def shuffled(
    packed: object,
    scales: object,
    k: int | None = None,
    names: tuple[str, str] = ("weight", "weight_scale"),
    device: torch.device | None = None,
    examine: bool = True,
) -> PackedWeight:
    """From a checkpoint's layout. `k` is the true width, if that is not whole blocks.

    To `examine` the scales for evenness, the host waits for their device.
    """
    name, scale_name = names
    packed, scales = packed_bytes(name, packed), scale_bytes(scale_name, scales)
    if packed.dim() not in (2, 3) or packed.numel() == 0 or packed.shape[-1] % BLOCK_BYTES:
        raise ArgumentError(
            f"{name} has shape {list(packed.shape)}; pass [N, K / 2] with K a multiple of 32"
        )
    *experts, n, row_bytes = packed.shape
    if list(scales.shape) != (expected := [*experts, n, row_bytes // BLOCK_BYTES]):
        raise ArgumentError(
            f"{scale_name} has shape {list(scales.shape)}; a weight of {list(packed.shape)} takes "
            f"{expected}, neither shuffled nor padded"
        )
    if scales.device != packed.device:
        raise ArgumentError(
            f"{name} is on {packed.device} and {scale_name} on {scales.device}; "
            "move them to one device"
        )
    packed, scales = packed.to(device), scales.to(device)  # first, since a GPU shuffles faster
    if n % WEIGHT_TILE_ROWS:
        packed = pad(packed, (0, 0, 0, -n % WEIGHT_TILE_ROWS))
    return PackedWeight(
        _values=layouts.shuffle_weight(packed),
        _scales=_first_rows(layouts.shuffle_scales(scales), round_up(n, SCALE_TILE_ROWS)),
        _shape=(*experts, n, k or row_bytes * 2),
        _uneven=examine and _can_be_read(scales) and is_uneven(scales),
    )


def _can_be_read(tensor: Tensor) -> bool:
    if is_traced() or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def usable_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=torch.device(device)).device
    except (RuntimeError, AssertionError, TypeError) as fault:  # torch raises each of them
        reason = str(fault).partition("\n")[0]
        raise ArgumentError(f"device is {device!r}, which torch cannot use: {reason}") from None


def _first_rows(matrices: Tensor, count: int) -> Tensor:
    """Never a view of more, which would hold the rest in memory and in a saved file."""
    if count == matrices.shape[-2]:
        return matrices
    return matrices[..., :count, :].clone(memory_format=torch.contiguous_format)
