"""`warmup`: compile, load and check the kernels that requests will need, before the first."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from f4gemm._errors import ArgumentError
from f4gemm.launcher import validate
from f4gemm.launcher.backends import architecture, driver_for
from f4gemm.launcher.bind import bind
from f4gemm.launcher.drivers.protocol import Driver
from f4gemm.launcher.experts.validate import ExpertsTensors, StackOptions, experts_problem
from f4gemm.launcher.first_use import Plans, checked_plans, is_checked
from f4gemm.launcher.options import Options
from f4gemm.launcher.probes import LayerProblem
from f4gemm.launcher.quarantine import NoKernelLeftError
from f4gemm.launcher.select import plan_call
from f4gemm.plan.batches import batch_range
from f4gemm.plan.config import Device
from f4gemm.plan.experts import MAX_TOP_K, ExpertsProblem
from f4gemm.plan.launches import Kernel, Plan
from f4gemm.plan.problems import MAX_M
from f4gemm.quant.checks import FLOAT_DTYPES
from f4gemm.quant.constants import Precision, check_precision
from f4gemm.serving.experts import Experts
from f4gemm.serving.layer import check_dtype, whole_number
from f4gemm.serving.linear import Linear
from f4gemm.serving.weights import PackedWeight

BATCH_SIZES = range(1, 8193)

Call = tuple[torch.device, LayerProblem]


def warmup(
    model: nn.Module,
    batch_sizes: Iterable[int] | int | None = None,
    *,
    dtype: torch.dtype | None = None,
    precision: Precision | None = None,
    top_k: int | None = None,
) -> int:
    """Compile and load every kernel that the MXFP4 layers of `model` use at these batch sizes.

    A batch size is the number of rows that a layer sees: tokens, over all sequences. The default is
    every size to 8192. `dtype` is that of the activations; by default, that of the model's float
    tensors, or bfloat16. `precision` is by default each layer's own; name another to switch to it
    later. `top_k`, the experts for each token, is by default that of a transformers model, or else
    every number.

    On an AMD GPU each kernel then runs once on a small known input. One that gives a wrong result
    is named in a warning, and others take its place.

    Returns the number of distinct kernels, which is 0 on the reference backend.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model is a {type(model).__name__}; pass a layer or a model")
    if not (layers := _layers(model)):
        raise ArgumentError("model has no f4gemm.Linear or Experts; call quantize_model first")
    if any(layer._device.type == "meta" for layer in layers):
        raise ArgumentError("a layer is on the meta device; load its weights before the warmup")
    check_dtype(dtype)
    dtype = dtype or _float_dtype(model)
    if precision is not None:
        check_precision(precision)
    top_ks = _top_ks(model, top_k)
    calls: set[Call] = set()
    for layer in layers:
        other: dict[str, Any] = {"precision": precision, "rounding": "even"}
        changes = {} if precision in (None, layer.precision) else other
        if isinstance(layer, Linear):
            options = layer._options[dtype]._replace(**changes)
            calls.add(one_row_call(layer.packed_weight, layer.bias, options))
        else:
            calls.update(_one_token_calls(layer, layer._options._replace(**changes), dtype, top_ks))
    return load_kernels(calls, _sizes(batch_sizes))


def warmup_to_check(model: nn.Module) -> None:
    """Only on a GPU whose kernels get the check. On another, compiling them all would be slow."""
    if any(is_checked(architecture(device)) for device in {it._device for it in _layers(model)}):
        warmup(model)


def _layers(model: nn.Module) -> list[Linear | Experts]:
    return [module for module in model.modules() if isinstance(module, Linear | Experts)]


def one_row_call(weight: PackedWeight, bias: Tensor | None, options: Options) -> Call:
    """What a layer asks of the GEMM for one row. Layers that ask the same share their kernels."""
    values, scales = weight._values.to("meta"), weight._scales.to("meta")
    x = torch.empty(1, values.shape[1] * 2, dtype=options.out_dtype, device="meta")
    bias = None if bias is None else bias.to("meta")
    operands = validate.Tensors(x, None, values, scales, bias, None)
    return weight.device, validate.gemm_problem(operands, options)


def _one_token_calls(
    layer: Experts, options: StackOptions, dtype: torch.dtype, top_ks: Iterable[int]
) -> Iterator[Call]:
    """Servers differ in the dtypes of their routing."""
    x = torch.empty(1, layer.hidden_size, dtype=dtype, device="meta")
    for top_k, *dtypes in product(top_ks, (torch.int32, torch.int64), {dtype, torch.float32}):
        tensors = layer._tensors(x, *(x.new_empty(1, top_k, dtype=each) for each in dtypes))
        on_meta = ExpertsTensors._make(
            None if each is None else each.to("meta") for each in tensors
        )
        yield layer._device, experts_problem(on_meta, options)


def load_kernels(calls: Iterable[Call], batch_sizes: Sequence[int] = BATCH_SIZES) -> int:
    first_use: dict[tuple[Driver, Kernel], Plan] = {}
    problems = defaultdict(list)
    for device, one_row in calls:
        if driver := driver_for(device):
            problems[driver].append(one_row)
    for driver, one_rows in problems.items():
        choose = partial(_plans, one_rows, batch_sizes, driver.device)
        for *_, plan in checked_plans(driver, choose):
            for launch in plan.launches:
                first_use.setdefault((driver, launch.kernel), plan)
    # NVRTC releases the GIL, and what it compiles here the driver then finds on disk.
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        list(pool.map(lambda kernel: kernel.image(), {kernel for _, kernel in first_use}))
    for (driver, _), plan in first_use.items():
        bind(plan, driver)
    return len(first_use)


def _plans(one_rows: Iterable[LayerProblem], sizes: Sequence[int], device: Device) -> Plans:
    plans: Plans = []
    for one_row in one_rows:
        covered = range(0)
        chunk = one_row.max_tokens if isinstance(one_row, ExpertsProblem) else MAX_M
        for m in sorted(
            {part for size in sizes for part in (min(size, chunk), size % chunk)} - {0}
        ):
            if m not in covered:
                try:
                    planned = plan_call(one_row.for_batch(range(m, m + 1)), device)
                except NoKernelLeftError:
                    covered = batch_range(m)
                else:
                    covered = planned.problem.batch
                    plans.append(planned)
    return plans


def _sizes(batch_sizes: Any) -> Sequence[int]:
    if batch_sizes is None:
        return BATCH_SIZES
    if isinstance(batch_sizes, Tensor):
        batch_sizes = batch_sizes.tolist()
    sizes = batch_sizes if isinstance(batch_sizes, Iterable) else [batch_sizes]
    return sorted({whole_number("an entry of batch_sizes", size, 0, MAX_M) for size in sizes} - {0})


def _top_ks(model: nn.Module, top_k: int | None) -> Sequence[int]:
    if top_k is not None:
        return [whole_number("top_k", top_k, 1, MAX_TOP_K)]
    known = getattr(getattr(model, "config", None), "num_experts_per_tok", None)
    every = range(1, MAX_TOP_K + 1)
    return [known] if isinstance(known, int) and known in every else every


def _float_dtype(model: nn.Module) -> torch.dtype:
    """A half-precision model may keep its norms in float32, but not the other way round."""
    held = {tensor.dtype for tensor in (*model.parameters(), *model.buffers())}
    return next((dtype for dtype in FLOAT_DTYPES if dtype in held), torch.bfloat16)
