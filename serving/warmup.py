"""`warmup`: compile and load, before the first request, the kernels that requests will need."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from f4gemm._errors import ArgumentError
from f4gemm.launcher import validate
from f4gemm.launcher.backends import driver_for
from f4gemm.launcher.bind import bind
from f4gemm.launcher.drivers.protocol import Driver
from f4gemm.launcher.options import Options
from f4gemm.launcher.select import plan_call
from f4gemm.plan.launches import Kernel, Plan
from f4gemm.plan.problems import MAX_M, GemmProblem
from f4gemm.quant.checks import FLOAT_DTYPES
from f4gemm.quant.constants import Precision, check_precision
from f4gemm.serving.linear import Linear, whole_number
from f4gemm.serving.weights import PackedWeight

BATCH_SIZES = range(1, 8193)

Call = tuple[torch.device, GemmProblem]


def warmup(
    model: nn.Module,
    batch_sizes: Iterable[int] | int | None = None,
    *,
    dtype: torch.dtype | None = None,
    precision: Precision | None = None,
) -> int:
    """Compile and load every kernel that the `Linear` layers of `model` use at these batch sizes.

    A batch size is the number of rows that a layer sees: tokens, over all sequences. The default is
    every size to 8192. `dtype` is that of the activations; by default, that of the model's float
    tensors, or bfloat16. `precision` is by default each layer's own; name another to switch to it
    later. Nothing is launched or allocated on the GPU.

    Returns the number of distinct kernels, which is 0 on the reference backend.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model is a {type(model).__name__}; pass a Linear or a model of them")
    layers = [module for module in model.modules() if isinstance(module, Linear)]
    if not layers:
        raise ArgumentError("model has no f4gemm.Linear layer; call quantize_model first")
    if dtype not in (None, *FLOAT_DTYPES):
        raise ArgumentError(f"dtype is {dtype!r}; pass torch.bfloat16, float16 or float32")
    dtype = dtype or _float_dtype(model)
    calls = set()
    for layer in layers:
        options = layer._options[dtype]
        if precision is not None and precision != layer.precision:
            check_precision(precision)
            options = options._replace(precision=precision, rounding="even")
        calls.add(one_row_call(layer.packed_weight, layer.bias, options))
    return load_kernels(calls, _sizes(batch_sizes))


def one_row_call(weight: PackedWeight, bias: Tensor | None, options: Options) -> Call:
    """What a layer asks of the GEMM for one row. Layers that ask the same share their kernels."""
    if weight.device.type == "meta":
        raise ArgumentError("a layer is on the meta device; load its weights before the warmup")
    values, scales = weight._values.to("meta"), weight._scales.to("meta")
    x = torch.empty(1, values.shape[1] * 2, dtype=options.out_dtype, device="meta")
    bias = None if bias is None else bias.to("meta")
    operands = validate.Tensors(x, None, values, scales, bias, None)
    return weight.device, validate.gemm_problem(operands, options)


def load_kernels(calls: Iterable[Call], batch_sizes: Sequence[int] = BATCH_SIZES) -> int:
    first_use: dict[tuple[Driver, Kernel], Plan] = {}
    for driver, plan in _plans(calls, batch_sizes):
        for launch in plan.launches:
            first_use.setdefault((driver, launch.kernel), plan)
    # NVRTC releases the GIL, and what it compiles here the driver then finds on disk.
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        list(pool.map(lambda kernel: kernel.image(), {kernel for _, kernel in first_use}))
    for (driver, _), plan in first_use.items():
        bind(plan, driver)
    return len(first_use)


def _plans(calls: Iterable[Call], sizes: Sequence[int]) -> Iterator[tuple[Driver, Plan]]:
    for device, one_row in calls:
        if (driver := driver_for(device)) is None:
            continue
        planned = range(0)
        for m in sizes:
            if m not in planned:
                problem, _, _, plan = plan_call(one_row.for_batch(range(m, m + 1)), driver.device)
                planned = problem.batch
                yield driver, plan


def _sizes(batch_sizes: Any) -> Sequence[int]:
    if batch_sizes is None:
        return BATCH_SIZES
    if isinstance(batch_sizes, Tensor):
        batch_sizes = batch_sizes.tolist()
    sizes = batch_sizes if isinstance(batch_sizes, Iterable) else [batch_sizes]
    return sorted({whole_number("an entry of batch_sizes", size, 0, MAX_M) for size in sizes} - {0})


def _float_dtype(model: nn.Module) -> torch.dtype:
    """A half-precision model may keep its norms in float32, but not the other way round."""
    held = {tensor.dtype for tensor in (*model.parameters(), *model.buffers())}
    return next((dtype for dtype in FLOAT_DTYPES if dtype in held), torch.bfloat16)
