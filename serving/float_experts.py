"""The experts modules of transformers, which hold all of a layer's experts in 3-D parameters."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import nn

from f4gemm._errors import ArgumentError
from f4gemm.quant import reference
from f4gemm.quant.activations import ACTIVATIONS, Activation, gating
from f4gemm.quant.checks import FLOAT_DTYPES, check_tensor
from f4gemm.serving.experts import Experts

_FLAGS_REFUSED = {
    "has_post_expert_norm": "normalizes each expert's result",
    "_is_expert_parallel": "holds one rank's experts",
}


def is_float_experts(module: object) -> bool:
    """Also those of a kind that `empty` refuses."""
    theirs = hasattr(module, "has_gate") or type(module).__module__.startswith("transformers.")
    return theirs and getattr(getattr(module, "down_proj", None), "ndim", None) == 3


def is_experts(module: object) -> bool:
    return isinstance(module, Experts) or is_float_experts(module)


def empty(name: str, module: Any) -> Experts:
    """The layer that computes what `module` does, on the meta device."""
    if isinstance(module, Experts):
        return module._empty_twin()
    if fault := _unsupported(module):
        raise _refusal(name, module, fault)
    down = _matrices(name, module, "down_proj")
    if (gate := _gate(module)) is None:
        raise _refusal(name, module, f"has an activation other than {', '.join(ACTIVATIONS)}")
    experts, hidden, size = down.shape
    return Experts(experts, hidden, size, module.has_bias, "meta", down.dtype, **gate)


def quantized(name: str, module: Any, **settings: Any) -> Experts:
    like = empty(name, module)
    return Experts.from_float(
        _matrices(name, module, "gate_up_proj"),
        _matrices(name, module, "down_proj"),
        gate_up_bias=module.gate_up_proj_bias if module.has_bias else None,
        down_bias=module.down_proj_bias if module.has_bias else None,
        interleaved=like.interleaved,
        **like._settings() | settings,
    ).train(module.training)


def routers(model: nn.Module) -> Iterator[str]:
    """The names of the modules beside experts that choose or weigh them."""
    for name, module in model.named_modules(remove_duplicate=False):
        children = dict(module.named_children())
        if any(map(is_experts, children.values())):
            for child in children:
                if child in ("gate", "shared_expert_gate") or child.startswith("router"):
                    yield f"{name}.{child}" if name else child


def _matrices(name: str, module: Any, key: str) -> torch.Tensor:
    """`[E, N, K]`."""
    stack = check_tensor(f"{name}.{key}", getattr(module, key), FLOAT_DTYPES).detach()
    return stack.mT if module.is_transposed else stack


def _unsupported(module: Any) -> str | None:
    if not hasattr(module, "has_gate"):  # as Llama 4's, whose inputs carry the routing weights
        return "is not called with the tokens, their experts' ids and their weights"
    if not module.has_gate:
        return "has no gate"
    return next((why for flag, why in _FLAGS_REFUSED.items() if getattr(module, flag, False)), None)


def _gate(module: Any) -> dict[str, Any] | None:
    """Tries ours against the module's own, since neither `act_fn` nor the config tells it."""

    def first(owner: object, *names: str) -> Any:
        return next((value for name in names if (value := getattr(owner, name, None))), None)

    alpha, limit = first(module, "swiglu_alpha", "alpha"), first(module, "swiglu_limit", "limit")
    beta = first(module.config, "activation_situ_beta", "mlp_gate_softcap")
    linear_beta = first(module.config, "activation_situ_linear_beta", "mlp_up_softcap")
    activations = (
        Activation("silu"),
        Activation("gelu_tanh"),
        Activation("swiglu_oai", alpha=alpha),
        Activation("situ", beta=beta, linear_beta=linear_beta),
    )
    sizes = torch.logspace(-2, 3, 32, dtype=torch.float32, device="cpu")
    pairs = torch.cartesian_prod(*[torch.cat((sizes, -sizes))] * 2)
    # Two channels a row, so that their order shows.
    gate, up = pairs.view(-1, 2, 2).unbind(2)
    for activation, interleaved in product(activations, (False, True)):
        theirs = module._apply_gate(torch.stack((gate, up), 2 if interleaved else 1).flatten(1))
        ours = reference.gated(gate, up, gating(activation, limit))
        if ((theirs - ours).abs() <= 1e-5 * (ours.abs() + up.abs())).all():
            return {"activation": activation, "limit": limit, "interleaved": interleaved}
    return None


def _refusal(name: str, module: nn.Module, fault: str) -> ArgumentError:
    return ArgumentError(
        f"{name} is a {type(module).__name__}, which {fault}, and f4gemm does not compute such "
        f"experts; they can only stay in floating point, as with exclude=['lm_head', 'experts']"
    )
