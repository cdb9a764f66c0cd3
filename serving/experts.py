"""`Experts`: the experts of a mixture-of-experts layer, in MXFP4."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from f4gemm._errors import ArgumentError
from f4gemm.launcher.experts import ops
from f4gemm.launcher.experts.validate import ExpertsTensors, StackOptions
from f4gemm.launcher.validate import bad_shape
from f4gemm.plan.experts import MAX_EXPERTS
from f4gemm.plan.problems import MAX_K
from f4gemm.quant.activations import Activation, gating
from f4gemm.quant.checks import FLOAT_DTYPES, check_flag, check_tensor
from f4gemm.quant.constants import BLOCK, BLOCK_BYTES, Precision, Rounding, ceil_div
from f4gemm.serving import weights
from f4gemm.serving.expert_stacks import PROJECTIONS, ExpertStacks, as_bytes
from f4gemm.serving.layer import check_dtype, setting, whole_number
from f4gemm.serving.layer_call import check_settings


class Experts(ExpertStacks):
    """`experts(x, topk_ids, topk_weights)`: each token's chosen experts, weighted and added.

    A new layer is all zeros, ready for `load_state_dict`; `from_float` and `from_packed` make a
    filled one. Its state dict holds the tensors that `from_packed` takes, under the same names.

    With `limit`, the gate is clamped from above and the up projection on both sides before the
    `activation`. `interleaved` says that the rows of `gate_up` alternate gate, up; otherwise the
    gate's come first. `expert_map` sends a global id to one of this layer's experts, or to -1.
    """

    activation: Activation | str = setting("activation")
    limit: float | None = setting("limit")
    expert_map: Tensor | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | str = "silu",
        limit: float | None = None,
        interleaved: bool = False,
        precision: Precision = "w4a4",
        expert_map: Tensor | None = None,
        rounding: Rounding = "even",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        experts = self.num_experts = whole_number("num_experts", num_experts, 1, MAX_EXPERTS)
        self.hidden_size = whole_number("hidden_size", hidden_size, 1, MAX_K)
        self.intermediate_size = whole_number("intermediate_size", intermediate_size, 1, MAX_K)
        check_flag("bias", bias)
        check_flag("interleaved", interleaved)
        check_dtype(dtype)
        self.interleaved = bool(interleaved)
        self._configure(
            activation=activation,
            limit=limit,
            precision=precision,
            rounding=rounding,
            batch_invariant=batch_invariant,
        )
        device = self._allocate(device)
        for name in PROJECTIONS:
            self._add_bias(name, (dtype or torch.get_default_dtype()) if bias else None)
        local = None if expert_map is None else _checked_map(expert_map, experts).to(device)
        self.register_buffer("expert_map", local)

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: Activation | str = "silu",
        limit: float | None = None,
        interleaved: bool = False,
        precision: Precision = "w4a4",
        expert_map: Tensor | None = None,
        rounding: Rounding = "even",
        batch_invariant: bool = False,
    ) -> "Experts":
        """Quantize `gate_up[E, 2I, H]` and `down[E, H, I]`, of any H and I, an expert at a time.

        The biases are `[E, 2I]` and `[E, H]`. `rounding` is the scale rule for the weights, and at
        `"w4a4"` also for the activations.
        """
        given = _present(gate_up, down, gate_up_bias, down_bias)
        for name in PROJECTIONS:
            if check_tensor(name, given[name], FLOAT_DTYPES).is_meta:
                raise ArgumentError(f"{name} is on the meta device; load its weights first")
        layer = cls._sized_for(
            given,
            activation=activation,
            limit=limit,
            interleaved=interleaved,
            precision=precision,
            expert_map=expert_map,
            rounding=rounding if precision == "w4a4" else "even",
            batch_invariant=batch_invariant,
        )
        layer._check(given, {name: layer._shape(name) for name in PROJECTIONS})
        for expert in range(layer.num_experts):
            one = {key: tensor[expert] for key, tensor in given.items()}
            for name in PROJECTIONS:
                one[name], one[f"{name}_scale"] = weights.quantized(one[name], rounding)
            layer._store(expert, one)
        return layer

    @classmethod
    def from_packed(
        cls,
        gate_up: Tensor,
        gate_up_scale: Tensor,
        down: Tensor,
        down_scale: Tensor,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: Activation | str = "silu",
        limit: float | None = None,
        interleaved: bool = False,
        precision: Precision = "w4a4",
        expert_map: Tensor | None = None,
        rounding: Rounding = "even",
        batch_invariant: bool = False,
    ) -> "Experts":
        """A layer with its own copy of unshuffled `gate_up[E, 2I, H / 2]` and `down[E, H, I / 2]`.

        The values may also be int8, or split into blocks as `[E, N, K / 32, 16]`. The scales are
        `[E, N, K / 32]`. The rest is as for `from_float`.
        """
        given = _present(gate_up, down, gate_up_bias, down_bias)
        given = as_bytes(given | {"gate_up_scale": gate_up_scale, "down_scale": down_scale})
        layer = cls._sized_for(
            given,
            activation=activation,
            limit=limit,
            interleaved=interleaved,
            precision=precision,
            expert_map=expert_map,
            rounding=rounding,
            batch_invariant=batch_invariant,
        )
        layer._load(given, assign=False)
        return layer

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """`x[..., H]`, with integer ids and float weights of `[..., top_k]`, in the dtype of `x`.

        An id that names none of this layer's experts adds nothing.
        """
        shape = check_tensor("x", x, FLOAT_DTYPES).shape
        if shape[-1] != self.hidden_size:
            bad_shape("x", x, f"these experts take [..., {self.hidden_size}]")
        ids, shares = _rows("topk_ids", topk_ids, x), _rows("topk_weights", topk_weights, x)
        if shares.dtype not in FLOAT_DTYPES and shares.is_floating_point():
            shares = shares.float()
        tensors = self._tensors(_rows("x", x, x), ids, shares)
        result = ops.experts(tensors, self._options)
        return result if len(shape) == 2 else result.view(shape)

    def tensor_shard(self, rank: int, world_size: int) -> "Experts":
        """This rank's share of each expert's intermediate size, in whole blocks of 32.

        Sum the ranks' results. Only rank 0 keeps `down_bias`, so that the sum holds it once.
        """
        blocks = _share(ceil_div(self.intermediate_size, BLOCK), rank, world_size)
        channel = self._gate_up_rows()[1]
        rows = (channel >= blocks.start * BLOCK) & (channel < blocks.stop * BLOCK)
        state = self.state_dict()
        state |= {key: t[:, rows] for key, t in state.items() if key.startswith("gate_up")}
        state["down"] = state["down"].unflatten(2, (-1, BLOCK_BYTES))[:, :, blocks]
        state["down_scale"] = state["down_scale"][:, :, blocks]
        if rank:
            state.pop("down_bias", None)
        return self._twin(state)

    def expert_shard(self, rank: int, world_size: int) -> "Experts":
        """This rank's share of the experts, which takes the same ids. Sum the ranks' results."""
        own = _share(self.num_experts, rank, world_size)
        state = self.state_dict()
        local = state.pop("expert_map", torch.arange(self.num_experts, device="cpu"))
        local = torch.where((local >= own.start) & (local < own.stop), local - own.start, -1)
        return self._twin({key: t[own] for key, t in state.items()} | {"expert_map": local})

    def extra_repr(self) -> str:
        limit = "" if self.limit is None else f", limit={self.limit}"
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, activation={self.activation!r}{limit}, "
            f"interleaved={self.interleaved}, {self._format_repr()}"
        )

    def _tensors(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> ExpertsTensors:
        held: dict[str, Any] = self._buffers  # as attributes they would cost 0.5 µs each
        return ExpertsTensors(
            pad(x, (0, -self.hidden_size % BLOCK)) if self.hidden_size % BLOCK else x,
            topk_ids,
            topk_weights,
            held["expert_map"],
            held["shuffled_gate_up"],
            held["shuffled_gate_up_scale"],
            held["shuffled_gate_up_bias"],
            held["shuffled_down"],
            held["shuffled_down_scale"],
            # Assigning a Parameter moves it out of the buffers.
            held["down_bias"] if "down_bias" in held else self.down_bias,  # noqa: SIM401
        )

    def _settings(self) -> dict[str, Any]:
        return self._given_settings

    def _configure(self, **settings: Any) -> None:
        common = settings["precision"], settings["rounding"], settings["batch_invariant"]
        check_settings(*common)
        gate = gating(settings["activation"], settings["limit"])
        self._options = StackOptions(self.hidden_size, *common, uneven=self._uneven, gating=gate)
        self._given_settings = settings

    def _twin(self, state: Mapping[str, Any]) -> "Experts":
        twin = Experts.from_packed(**state, interleaved=self.interleaved, **self._settings())
        return twin.train(self.training)

    def _empty_twin(self) -> "Experts":
        """On the meta device, with the default precision."""
        gate: dict[str, Any] = {"activation": self.activation, "limit": self.limit}
        twin = Experts(*self._shape("down"), device="meta", interleaved=self.interleaved, **gate)
        for name in PROJECTIONS:
            twin._add_bias(name, getattr(self._bias(name), "dtype", None))
        return twin

    @classmethod
    def _sized_for(cls, given: Mapping[str, Tensor], **options: Any) -> "Experts":
        gate_up, down = given["gate_up"], given["down"]
        if gate_up.dim() != 3 or gate_up.shape[1] % 2 or not gate_up.numel():
            bad_shape("gate_up", gate_up, "it must be a stack of E matrices, with 2I rows each")
        if down.dim() != 3 or not down.numel():
            bad_shape("down", down, "it must be a stack of E matrices, with H rows each")
        sizes = len(gate_up), down.shape[1], gate_up.shape[1] // 2
        layer = cls(*sizes, False, gate_up.device, None, **options)
        for name in PROJECTIONS:
            if (key := f"{name}_bias") in given:
                layer._add_bias(name, check_tensor(key, given[key], FLOAT_DTYPES).dtype)
        return layer


def _present(
    gate_up: Tensor, down: Tensor, gate_up_bias: Tensor | None, down_bias: Tensor | None
) -> dict[str, Tensor]:
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    return {"gate_up": gate_up, "down": down} | {k: v for k, v in biases.items() if v is not None}


def _checked_map(expert_map: Tensor, experts: int) -> Tensor:
    ids = check_tensor("expert_map", expert_map, (torch.int32, torch.int64))
    if ids.dim() != 1 or not len(ids):
        bad_shape("expert_map", ids, "it must have one entry for each global expert")
    if not ids.is_meta and len(wrong := ids[(ids < -1) | (ids >= experts)]):
        raise ArgumentError(f"expert_map holds {int(wrong[0])}; pass -1, or 0 to {experts - 1}")
    return ids.to(torch.int32, copy=True).contiguous()


def _rows(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """As a matrix with a row for each token. The call checks a matrix's shape."""
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{name} is a {type(tensor).__name__}; pass a torch.Tensor")
    if tensor.dim() == 2:
        return tensor
    if tensor.dim() != x.dim() or tensor.shape[:-1] != x.shape[:-1]:
        bad_shape(name, tensor, f"it must be {[*x.shape[:-1]]} as x is, and then top_k")
    return tensor[None].flatten(0, -2)


def _share(count: int, rank: int, world_size: int) -> slice:
    """Shares differ by at most one."""
    world_size = whole_number("world_size", world_size, 1, count)
    rank = whole_number("rank", rank, 0, world_size - 1)
    return slice(count * rank // world_size, count * (rank + 1) // world_size)
