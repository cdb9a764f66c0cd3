"""`Linear`: an MXFP4 layer for inference."""

from collections.abc import Container
from typing import Any, cast

import torch
from torch import Tensor, nn

from f4gemm._errors import ArgumentError
from f4gemm.plan.problems import MAX_K, MAX_N
from f4gemm.quant.checks import FLOAT_DTYPES, check_tensor
from f4gemm.quant.constants import BLOCK, BLOCK_BYTES, Precision, Rounding, ceil_div
from f4gemm.serving import weights
from f4gemm.serving.layer import PackedLayer, check_dtype, whole_number
from f4gemm.serving.layer_call import mismatch, multiply, options_by_dtype
from f4gemm.serving.quantized_input import QuantizedInput
from f4gemm.serving.weights import PackedWeight


class Linear(PackedLayer):
    """`linear(x, W, bias)` as a layer, for `x[..., in_features]`. The result has the dtype of `x`.

    A new layer is all zeros, ready for `load_state_dict`; `from_float` and `from_packed` make a
    filled one. It holds its weights once, shuffled. Its state dict is the checkpoint's layout:
    uint8 `weight[N, K / 2]` and `weight_scale[N, K / 32]`, unshuffled, and `bias[N]` if it has one.

    `precision` and `rounding` say how `x` is quantized, as for `linear`. With `batch_invariant`,
    a row's bits do not depend on the rest of its batch.
    """

    _STATE_DICT_ONLY = "weight", "weight_scale"
    shuffled_weight: Tensor
    shuffled_scale: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        precision: Precision = "w4a4",
        rounding: Rounding = "even",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        k = self.in_features = whole_number("in_features", in_features, 1, MAX_K)
        n = self.out_features = whole_number("out_features", out_features, 1, MAX_N)
        if isinstance(bias, Tensor):
            raise ArgumentError("bias is a tensor; pass True or False, or use Linear.from_packed")
        check_dtype(dtype)
        self._configure(precision=precision, rounding=rounding, batch_invariant=batch_invariant)
        self._hold(weights.zeros((n, k), device))
        self.register_buffer("bias", torch.zeros(n, dtype=dtype, device=device) if bias else None)

    @classmethod
    def from_float(
        cls,
        linear: nn.Module,
        *,
        precision: Precision = "w4a4",
        rounding: Rounding = "even",
        batch_invariant: bool = False,
    ) -> "Linear":
        """Quantize an `nn.Linear`, or GPT-2's `Conv1D`, of any size. `linear` is left as it is.

        `rounding` is the scale rule for the weights, and at `"w4a4"` also for the input.
        """
        weight = float_weight("linear", linear)
        if weight.is_meta:
            raise ArgumentError("linear is on the meta device; load its weights first")
        return cls.from_packed(
            weights.pack(weight, rounding=rounding),
            bias=cast(Tensor | None, linear.bias),
            precision=precision,
            rounding=rounding if precision == "w4a4" else "even",
            batch_invariant=batch_invariant,
        ).train(linear.training)

    @classmethod
    def from_packed(
        cls,
        weight: Tensor | PackedWeight,
        weight_scale: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        precision: Precision = "w4a4",
        rounding: Rounding = "even",
        batch_invariant: bool = False,
    ) -> "Linear":
        """A layer with its own copy of unshuffled `weight[N, K / 2]`, `weight_scale[N, K / 32]`.

        A `PackedWeight` comes without `weight_scale`, and the layer shares its memory.
        """
        if not isinstance(weight, PackedWeight):
            weight = weights.shuffled(weight, weight_scale)
        elif weight_scale is not None:
            raise ArgumentError("weight_scale is given, but a PackedWeight has its own; use bias=")
        if len(weight.shape) != 2:
            raise ArgumentError(f"weight is a stack of {weight.shape[0]}; a Linear holds one")
        n, k = weight.shape
        layer = cls(k, n, False, "meta", precision=precision, batch_invariant=batch_invariant)
        layer.rounding = rounding
        layer._hold(weight)
        if bias is not None:
            if check_tensor("bias", bias, FLOAT_DTYPES).shape != (n,):
                raise ArgumentError(f"bias has shape {list(bias.shape)}; it must be [{n}]")
            layer.bias = bias.detach().to(weight.device, copy=True).contiguous()
        return layer

    @property
    def packed_weight(self) -> PackedWeight:
        """The weight, for `linear` or to dequantize. It shares the layer's memory."""
        shape = self.out_features, self.in_features
        values, scales = self.shuffled_weight, self.shuffled_scale
        return PackedWeight(_values=values, _scales=scales, _shape=shape, _uneven=self._uneven)

    def forward(self, x: Tensor | QuantizedInput) -> Tensor:
        k = self.in_features
        try:
            options = self._options[x.dtype]
            fits = x.shape[-1] == k
        except (AttributeError, KeyError, IndexError):
            fits = False
        if not fits:
            raise mismatch("x", x, self.packed_weight)
        held: dict[str, Any] = self._buffers  # as attributes they would cost 0.5 µs each
        # Assigning a Parameter to `bias` moves it out of the buffers.
        bias = held["bias"] if "bias" in held else self.bias  # noqa: SIM401
        weight, scale = held["shuffled_weight"], held["shuffled_scale"]
        return multiply(x, weight, scale, bias, options, -k % BLOCK)

    def column_shard(self, rank: int, world_size: int) -> "Linear":
        """This rank's equal share of the outputs. Concatenate the ranks' results."""
        rows = _share("out_features", self.out_features, 1, rank, world_size)
        bias = None if self.bias is None else self.bias[rows]
        return self._shard(rows, slice(0, self.in_features), bias)

    def row_shard(self, rank: int, world_size: int) -> "Linear":
        """This rank's equal share of the inputs, in whole blocks. Sum the ranks' results.

        Only rank 0 keeps the bias, so that the sum holds it once.
        """
        inputs = _share("in_features", self.in_features, BLOCK, rank, world_size)
        return self._shard(slice(None), inputs, self.bias if rank == 0 else None)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, {self._format_repr()}"
        )

    def _settings(self) -> dict[str, Any]:
        options = self._options[torch.bfloat16]
        return {key: getattr(options, key) for key in ("precision", "rounding", "batch_invariant")}

    def _configure(self, **settings: Any) -> None:
        self._options = options_by_dtype(self.out_features, uneven=self._uneven, **settings)

    def _hold(self, weight: PackedWeight) -> None:
        self.register_buffer("shuffled_weight", weight._values, persistent=False)
        self.register_buffer("shuffled_scale", weight._scales, persistent=False)
        self._note_scales(weight._uneven)

    def _shard(self, rows: slice, inputs: slice, bias: Tensor | None) -> "Linear":
        first, last = inputs.start // BLOCK, ceil_div(inputs.stop, BLOCK)
        packed, scales = self.packed_weight.unpack()
        packed = packed[rows, first * BLOCK_BYTES : last * BLOCK_BYTES]
        weight = weights.shuffled(packed, scales[rows, first:last], inputs.stop - inputs.start)
        return Linear.from_packed(weight, bias=bias, **self._settings()).train(self.training)

    def _unpacked(self) -> dict[str, Tensor]:
        return dict(zip(self._keys(()), self.packed_weight.unpack(), strict=True))

    def _keys(self, given: Container[str]) -> list[str]:
        # compressed-tensors has its own name for the weight.
        return ["weight_packed" if "weight_packed" in given else "weight", "weight_scale"]

    def _load(self, tensors: dict[str, Tensor], assign: bool) -> None:
        held, (packed, scales) = self.packed_weight, tensors.values()
        weight = weights.shuffled(packed, scales, device=None if assign else held.device)
        if list(packed.shape) != (expected := [self.out_features, held._values.shape[1]]):
            raise ArgumentError(f"weight has shape {list(packed.shape)}; pass {expected}")
        if assign:
            self._hold(weight)
        else:
            held._values.copy_(weight._values)
            held._scales.copy_(weight._scales)
            self._note_scales(weight._uneven)


def is_float_layer(module: object) -> bool:
    """Whether calling `module` does no more than multiply by a float matrix and add a bias."""
    if isinstance(module, nn.Linear):
        # MultiheadAttention marks its projection so: it reads the weight, and never calls it.
        read_directly = isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
        return type(module).forward is nn.Linear.forward and not read_directly
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def float_weight(name: str, module: nn.Module) -> Tensor:
    """The `[N, K]` weight of a float layer."""
    if not is_float_layer(module):
        kind = f"{type(module).__module__}.{type(module).__name__}"
        raise ArgumentError(f"{name} is a {kind}; pass a plain torch.nn.Linear")
    if isinstance(module.weight, nn.UninitializedParameter):
        raise ArgumentError(f"{name} is a lazy layer that has no weights yet; call it once first")
    weight = check_tensor(f"{name}.weight", module.weight, FLOAT_DTYPES).detach()
    return weight if isinstance(module, nn.Linear) else weight.T


def _share(name: str, size: int, unit: int, rank: int, world_size: int) -> slice:
    world_size = whole_number("world_size", world_size, 1, size)
    rank = whole_number("rank", rank, 0, world_size - 1)
    if world_size > 1 and size % (unit * world_size):
        sizes = ", ".join(str(n) for n in range(1, 17) if n == 1 or size % (unit * n) == 0)
        shares = "equal shares" if unit == 1 else f"equal shares of whole {unit}-value blocks"
        raise ArgumentError(
            f"world_size is {world_size}, but {name}={size} has no {world_size} {shares}; "
            f"sizes that work include {sizes}"
        )
    share = size // world_size
    return slice(rank * share, (rank + 1) * share)
