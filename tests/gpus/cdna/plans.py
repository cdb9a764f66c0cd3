"""Plans and bare launches on the emulator, over buffers with no byte to spare."""

import mmap
from typing import get_args

import torch

from f4gemm.launcher.bind import bind
from f4gemm.plan.config import Config
from f4gemm.plan.launches import Buffer, Plan
from f4gemm.plan.problems import FLOAT_BYTES, Problem
from support.operands import Case

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
POISON = 0xFF
_MAP_NORESERVE = 0x4000  # Linux; `mmap` names it only from Python 3.13


def emulate(driver, plan, **buffers):
    """Runs a Plan, or one Launch, and returns the emulator's counts for each launch."""
    if not isinstance(plan, Plan):
        plan = Plan("gfx950", Config(plan.kernel.name), (plan,))
    extents = {name: span(tensor) for name, tensor in buffers.items()}
    addresses = [buffers[n].data_ptr() if n in buffers else 0 for n in get_args(Buffer)[:-1]]
    driver.executed.clear()
    bind(plan, driver, extents)(*addresses)
    return [executed.stats for executed in driver.executed]


def span(tensor):
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (last + 1) * tensor.element_size()


def poisoned(rows, columns, dtype=torch.uint8, gap=0, device="cpu"):
    """`[rows, columns]` of 0xFF bytes, with `gap` more elements of them after each row."""
    shape = rows, (columns + gap) * dtype.itemsize
    return torch.full(shape, POISON, dtype=torch.uint8, device=device).view(dtype)[:, :columns]


def spaced(tensor, gap):
    return poisoned(*tensor.shape, tensor.dtype, gap, tensor.device).copy_(tensor)


def far_apart(tensor, stride):
    """A copy whose rows are `stride` bytes apart. The gaps take no memory."""
    memory = mmap.mmap(-1, len(tensor) * stride, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    rows = torch.frombuffer(memory, dtype=tensor.dtype).view(len(tensor), -1)
    return rows[:, : tensor.shape[1]].copy_(tensor)


def gaps_untouched(tensor):
    whole = tensor.as_strided((len(tensor), tensor.stride(0)), tensor.stride())
    return bool((whole.view(torch.uint8)[:, tensor[0].nbytes :] == POISON).all())


class Gemm:
    """A Problem with any of its options, random buffers for it, and the check of its result."""

    def __init__(
        self, m, n, k, a_dtype="bf16", *, gap=0, out_gap=0, bias_rows=1, device="cpu", **options
    ):
        """`gap` adds that many times 16 bytes to input rows, and bytes to rows of plain scales."""
        dtype = DTYPES.get(a_dtype, torch.bfloat16)
        case = Case(m, n, k, device, dtype=dtype, rounding=options.get("rounding", "even"))
        out_dtype, bias_dtype = options.get("out_dtype", "bf16"), options.get("bias_dtype")
        shuffled = options.get("scales_shuffled", True)
        buffers = {
            "b": case.b if options.get("b_shuffled", True) else spaced(case.plain_b, 16 * gap),
            "b_scale": case.b_scale if shuffled else spaced(case.plain_b_scale, gap),
            "out": poisoned(m, n, DTYPES[out_dtype], out_gap, device),
        }
        if a_dtype == "fp4":
            buffers["a"] = spaced(case.packed, 16 * gap)
            buffers["a_scale"] = case.a_scale if shuffled else spaced(case.plain_a_scale, 3 * gap)
        else:
            buffers["a"] = spaced(case.a, 16 * gap // FLOAT_BYTES[a_dtype])
        if bias_dtype:
            bias = torch.randn(bias_rows, n, generator=torch.Generator().manual_seed(1)) * 8
            buffers["bias"] = spaced(bias.to(device, DTYPES[bias_dtype]), gap)
        strides = {f"{name}_stride": t.stride(0) * t.element_size() for name, t in buffers.items()}
        if bias_rows == 1:
            strides["bias_stride"] = 0
        strides.setdefault("a_scale_stride", 0)
        op = "gemm" if a_dtype == "fp4" else "quant_gemm"
        self.problem = Problem(op, m, n, k, a_dtype, **strides, **options)
        self.case, self.buffers, self.out = case, buffers, buffers["out"]

    def check(self):
        alpha, beta = self.problem.alpha, self.problem.beta
        self.case.check(self.out, alpha=alpha, beta=beta, bias=self.buffers.get("bias"))
        assert gaps_untouched(self.out)
