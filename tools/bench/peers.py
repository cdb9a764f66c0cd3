"""What `bench` times beside f4gemm. Only f4gemm quantizes the activations to MXFP4."""

import copy
import importlib.util
import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from f4gemm.gpus import GPUS
from f4gemm.launcher.backends import driver_for
from f4gemm.launcher.bind import bind
from f4gemm.launcher.drivers.protocol import Driver
from f4gemm.plan.launches import Plan
from f4gemm.quant.constants import PRECISIONS, Precision
from f4gemm.quant.format import dequantize
from f4gemm.tools.timing import Weights, copies_of, copy_count

FP8: dict[str, Any] = {"dtype": "float8e4m3"}  # Humming's activations


class Contender(NamedTuple):
    """`call(i)` multiplies by the i-th of `copies` copies of the weights."""

    call: Callable[[int], Tensor | None]
    copies: int
    setting: str = ""


class Peer(NamedTuple):
    """`prepare` gives each way of running the peer. The fastest counts.

    For a GEMM it takes activations, unshuffled codes and scales, and the bytes to rotate over.
    """

    prepare: Callable[..., Any]
    tolerance: float  # relative error against float64 on the activations as given
    precisions: tuple[Precision, ...] = PRECISIONS  # ours that it is at least as accurate as
    compiles: bool = False


def installed_peers() -> dict[str, Peer]:
    peers = {"bf16": Peer(_bf16, 1e-2)}
    if importlib.util.find_spec("humming") and not torch.version.hip:
        fp8 = partial(_humming, FP8)
        peers["humming_a16"] = Peer(partial(_humming, None), 1e-2, compiles=True)
        peers["humming_a8"] = Peer(fp8, 5e-2, ("w4a4", "w4a8"), compiles=True)
    return peers


def read_floor(plan: Callable[[int, int], Plan], driver: Driver, weights: Weights) -> Contender:
    """A kernel that only reads each copy's codes and scales."""
    codes = weights[0][0]
    run = bind(plan(codes.numel(), codes.numel() // 256 * 16), driver)

    def call(index: int) -> None:
        codes, scales = weights[index]
        run(1, (codes.data_ptr(), scales.data_ptr()))

    return Contender(call, len(weights))


def reader_of(nbytes: int, device: torch.device) -> Callable[[], object]:
    """One launch that only reads so many bytes: the GPU's own kernel for that, or else torch's."""
    data, driver = (
        torch.zeros(nbytes // 272 * 272, dtype=torch.uint8, device=device),
        driver_for(device),
    )
    if not driver or not (plan := GPUS[driver.device.arch].read_floor):
        return data.view(torch.int64).max
    codes = len(data) // 17 * 16
    return partial(read_floor(plan, driver, [(data[:codes], data[codes:])]).call, 0)


def humming_layers(
    activations: dict[str, Any] | None, codes: Tensor, scales: Tensor, count: int
) -> list[Any]:
    """Copies of a weight, or of a stack of experts."""
    from humming.layer import HummingLayer

    *experts, n, row_bytes = codes.shape
    with codes.device:
        layer = HummingLayer(
            shape_n=n,
            shape_k=2 * row_bytes,
            weight_config={"quant_method": "mxfp4"},
            input_config=copy.copy(activations),  # it adds keys
            torch_dtype=torch.bfloat16,
            pad_n_to_multiple=256 if experts or n % 128 else 1,
            pad_k_to_multiple=128 if experts else 1,
            num_experts=experts[0] if experts else None,
        )
    layer.load_from_tensors({"weight": codes, "weight_scale": scales})
    layer.transform()
    layers = []
    for weight, weight_scale in zip(
        copies_of(layer.weight.data, count), copies_of(layer.weight_scale.data, count), strict=True
    ):
        twin = copy.copy(layer)  # shares all but the two tensors
        twin._parameters = layer._parameters | {"weight": weight, "weight_scale": weight_scale}
        layers.append(twin)
    return layers


def _bf16(a: Tensor, codes: Tensor, scales: Tensor, cold_bytes: int) -> list[Contender]:
    weight = dequantize(codes, scales, torch.bfloat16)
    weights = copies_of(weight, copy_count(weight.nbytes, cold_bytes))
    return [Contender(lambda index: torch.nn.functional.linear(a, weights[index]), len(weights))]


def _humming(
    activations: dict[str, str] | None, a: Tensor, codes: Tensor, scales: Tensor, cold_bytes: int
) -> list[Contender]:
    count = copy_count(codes.nbytes + scales.nbytes, cold_bytes)
    layers = humming_layers(activations, codes, scales, count)

    def contender(gemm: bool, quantizer: bool) -> Contender:
        arguments = humming_arguments(layers[0], len(a), gemm, quantizer)
        return Contender(lambda i: layers[i](a, **arguments), count)

    switches = [(False, False), (True, True)]
    if activations and _humming_choice(layers[0], len(a))[2].get("use_pdl"):
        switches.append((True, False))  # its default
    return [contender(*each) for each in switches]


def humming_arguments(layer: Any, m: int, gemm: bool | None, quantizer: bool) -> dict[str, Any]:
    """Dependent launch has two switches: the GEMM's, and that of the kernel that makes fp8.

    None leaves the GEMM's to Humming.
    """
    low, high, config = _humming_choice(layer, m)
    config = config if gemm is None else config | {"use_pdl": gemm}
    return {"tuning_config": json.dumps([[low, high, config]]), "use_pdl": quantizer}


def _humming_choice(layer: Any, m: int) -> Any:
    """Its own choice for this M. Left to itself, it would compile its choice for every M."""
    from humming.tune import get_heuristics_config

    choices = get_heuristics_config(layer.humming_config)
    return next(choice for choice in choices if choice[0] < m <= choice[1])
