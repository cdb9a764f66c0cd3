"""Whether torch is recording a call: for a graph, or for a gradient."""

from torch import is_grad_enabled
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from f4gemm._once import warn_once


def is_traced() -> bool:
    """True under Dynamo and under any dispatch mode, as in `export`, `make_fx` and fake tensors.

    A raw launch is invisible to all of these, so the call must go through an operator.
    """
    return is_dynamo_compiling() or _len_torch_dispatch_stack() > 0


def warn_of_gradient() -> None:
    """For a call with an input that requires one."""
    if is_grad_enabled():
        warn_once(
            "an input requires a gradient, but f4gemm's results carry none, so a backward pass "
            "would leave out these layers; for inference, run under torch.inference_mode()"
        )
