"""`Linear`: an MXFP4 layer for inference."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from f4gemm._errors import ArgumentError
from f4gemm.plan.problems import MAX_K, MAX_N, Rounding
from f4gemm.quant import format
from f4gemm.quant.checks import FLOAT_DTYPES, check_tensor
from f4gemm.quant.constants import BLOCK, BLOCK_BYTES, ceil_div
from f4gemm.serving import weights
from f4gemm.serving.layer_call import multiply, options_by_dtype


class Linear(nn.Module):
    """`quantize(x) @ W.T + bias`, for `x[..., in_features]`. The result has the dtype of `x`.

    A new layer is all zeros, ready for `load_state_dict`; `from_float` and `from_packed` make a
    filled one. It holds its weights once, shuffled. Its state dict is the checkpoint's layout:
    uint8 `weight[N, K / 2]` and `weight_scale[N, K / 32]`, unshuffled, and `bias[N]` if it has one.

    `rounding` is the scale rule for `x`. With `batch_invariant`, a row's bits do not depend on the
    rest of its batch.
    """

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
        rounding: Rounding = "even",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        in_features = whole_number("in_features", in_features, 1, MAX_K)
        out_features = whole_number("out_features", out_features, 1, MAX_N)
        if isinstance(bias, Tensor):
            raise ArgumentError("bias is a tensor; pass True or False, or use Linear.from_packed")
        if dtype not in (None, *FLOAT_DTYPES):
            raise ArgumentError(f"dtype is {dtype!r}; pass torch.bfloat16, float16 or float32")
        self.in_features, self.out_features = in_features, out_features
        self._options = options_by_dtype(out_features, rounding, batch_invariant)
        shapes = weights.shuffled_shapes(out_features, ceil_div(in_features, BLOCK))
        for name, shape in zip(("shuffled_weight", "shuffled_scale"), shapes, strict=True):
            zeros = torch.zeros(shape, dtype=torch.uint8, device=device)
            self.register_buffer(name, zeros, persistent=False)
        self.register_buffer(
            "bias", torch.zeros(out_features, dtype=dtype, device=device) if bias else None
        )

    @classmethod
    def from_float(
        cls, linear: nn.Module, *, rounding: Rounding = "even", batch_invariant: bool = False
    ) -> "Linear":
        """Quantize an `nn.Linear`, or GPT-2's `Conv1D`, of any size. `linear` is left as it is."""
        weight = float_weight("linear", linear)
        if weight.is_meta:
            raise ArgumentError("linear is on the meta device; load its weights first")
        n, k = weight.shape
        layer = cls(k, n, False, "meta", rounding=rounding, batch_invariant=batch_invariant)
        if k % BLOCK:
            weight = nn.functional.pad(weight, (0, -k % BLOCK))
        layer._adopt(*format.quantize(weight, rounding), linear.bias)
        return layer.train(linear.training)

    @classmethod
    def from_packed(
        cls,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        *,
        rounding: Rounding = "even",
        batch_invariant: bool = False,
    ) -> "Linear":
        """A layer with its own copy of unshuffled `weight[N, K / 2]`, `weight_scale[N, K / 32]`."""
        weight, weight_scale = weights.checked(weight, weight_scale)
        n, k = weight.shape[0], weight.shape[1] * 2
        layer = cls(k, n, False, "meta", rounding=rounding, batch_invariant=batch_invariant)
        layer._adopt(weight, weight_scale, bias)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        k = self.in_features
        try:
            options = self._options[x.dtype]
            fits = x.shape[-1] == k
        except (AttributeError, KeyError, IndexError):
            fits = False
        if not fits:
            shape = list(check_tensor("x", x, FLOAT_DTYPES).shape)
            raise ArgumentError(f"x has shape {shape}; this layer takes [..., {k}]")
        if k % BLOCK:
            x = nn.functional.pad(x, (0, -k % BLOCK))
        held: dict[str, Any] = self._buffers  # as attributes they would cost 0.5 µs each
        # Assigning a Parameter to `bias` moves it out of the buffers.
        bias = held["bias"] if "bias" in held else self.bias  # noqa: SIM401
        return multiply(x, held["shuffled_weight"], held["shuffled_scale"], bias, options)

    def __setattr__(self, name: str, value: Any) -> None:
        # torch would accept these: no call would read them, yet they would be saved.
        if name in ("weight", "weight_scale"):
            raise ArgumentError(
                f"{name} cannot be assigned, since this layer holds shuffled MXFP4; use "
                "load_state_dict, or exclude a layer that is tied to another from quantize_model"
            )
        super().__setattr__(name, value)

    @property
    def rounding(self) -> Rounding:
        return self._options[torch.bfloat16].rounding

    @rounding.setter
    def rounding(self, rounding: Rounding) -> None:
        self._options = options_by_dtype(self.out_features, rounding, self.batch_invariant)

    @property
    def batch_invariant(self) -> bool:
        return self._options[torch.bfloat16].batch_invariant

    @batch_invariant.setter
    def batch_invariant(self, batch_invariant: bool) -> None:
        self._options = options_by_dtype(self.out_features, self.rounding, batch_invariant)

    def column_shard(self, rank: int, world_size: int) -> "Linear":
        """This rank's equal share of the outputs. Concatenate the ranks' results."""
        rows = _share("out_features", self.out_features, 1, rank, world_size)
        weight, scale = self._plain()
        bias = None if self.bias is None else self.bias[rows]
        return self._holding(self.in_features, weight[rows], scale[rows], bias)

    def row_shard(self, rank: int, world_size: int) -> "Linear":
        """This rank's equal share of the inputs, in whole blocks. Sum the ranks' results.

        Only rank 0 keeps the bias, so that the sum holds it once.
        """
        inputs = _share("in_features", self.in_features, BLOCK, rank, world_size)
        first, last = inputs.start // BLOCK, ceil_div(inputs.stop, BLOCK)
        weight, scale = self._plain()
        return self._holding(
            inputs.stop - inputs.start,
            weight[:, first * BLOCK_BYTES : last * BLOCK_BYTES],
            scale[:, first:last],
            self.bias if rank == 0 else None,
        )

    def extra_repr(self) -> str:
        mode = ", batch_invariant=True" if self.batch_invariant else ""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format=mxfp4, rounding={self.rounding!r}{mode}"
        )

    def _plain(self) -> tuple[Tensor, Tensor]:
        return weights.unshuffled(self.shuffled_weight, self.shuffled_scale, self.out_features)

    def _holding(self, k: int, weight: Tensor, scale: Tensor, bias: Tensor | None) -> "Linear":
        layer = Linear(k, len(weight), False, "meta", rounding=self.rounding)
        layer.batch_invariant = self.batch_invariant
        layer._adopt(weight, scale, bias)
        return layer.train(self.training)

    def _adopt(self, weight: Tensor, scale: Tensor, bias: object) -> None:
        if bias is not None:
            bias = check_tensor("bias", bias, FLOAT_DTYPES)
            if bias.shape != (self.out_features,):
                raise ArgumentError(
                    f"bias has shape {list(bias.shape)}; it must be [{self.out_features}]"
                )
            self.bias = bias.detach().to(weight.device, copy=True).contiguous()
        self.shuffled_weight, self.shuffled_scale = weights.shuffled(weight, scale)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination[prefix + "weight"], destination[prefix + "weight_scale"] = self._plain()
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
        # compressed-tensors has its own name for the weight.
        name = "weight_packed" if prefix + "weight_packed" in state_dict else "weight"
        keys = prefix + name, prefix + "weight_scale"
        unexpected_keys += [key for key in unexpected if key not in keys]
        missing = [key for key in keys if key not in state_dict]
        missing_keys += missing
        if len(missing) == 1:
            error_msgs.append(
                f"{missing[0]} is missing, and MXFP4 values and scales load only together; "
                "to quantize float weights, load them first and then call quantize_model"
            )
        elif not missing:
            assign = local_metadata.get("assign_to_params_buffers", False)
            try:
                self._load(*weights.checked(*(state_dict[key] for key in keys)), assign)
            except ArgumentError as fault:
                error_msgs.append(f"{prefix}{fault}")

    def _load(self, weight: Tensor, scale: Tensor, assign: bool) -> None:
        expected = [self.out_features, self.shuffled_weight.shape[1]]
        if list(weight.shape) != expected:
            raise ArgumentError(f"weight has shape {list(weight.shape)}; pass {expected}")
        if assign:
            self._adopt(weight, scale, None)
            return
        if (device := self.shuffled_weight.device).type == "meta" and not weight.is_meta:
            raise ArgumentError("weight cannot be copied to the meta device; pass assign=True")
        # In place, so that captured graphs see the new weights.
        weight, scale = weights.shuffled(weight.to(device), scale.to(device))
        self.shuffled_weight.copy_(weight)
        self.shuffled_scale.copy_(scale)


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


def whole_number(name: str, value: object, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise ArgumentError(f"{name} is {value!r}; pass a whole number from {least} to {most:,}")
    return int(value)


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
