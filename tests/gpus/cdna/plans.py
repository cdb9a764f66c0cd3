"""Plans and bare launches on the emulator, over buffers with no byte to spare."""

import dataclasses
import mmap

import torch

from f4gemm.gpus import GFX950, find_kernel
from f4gemm.gpus.cdna.own import OwnFamily
from f4gemm.gpus.cdna.source.geometry import CDNA4, GEMM_KERNELS
from f4gemm.launcher.bind import bind
from f4gemm.launcher.experts.validate import ExpertsTensors
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Config
from f4gemm.plan.launches import Buffer, Plan
from support.operands import Case
from support.problems import gemm_problem

OWN = OwnFamily(CDNA4)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
POISON = 0xFF
_MAP_NORESERVE = 0x4000  # Linux; `mmap` names it only from Python 3.13


def precision_of(kernel):
    return GEMM_KERNELS[kernel][0].precision


def own_ranking(problem):
    """Our configs alone, best first."""
    return [config for config, _ in sorted(OWN.rank(problem, GFX950.device), key=lambda x: x[1])]


def build(problem, config):
    """On the kernel's own GPU."""
    gpu = find_kernel(config.kernel)[0]
    assert gpu.unsupported(problem, config, gpu.device) is None
    return gpu.build(problem, config, gpu.device)


def emulate(driver, plan, m=None, written=(), **tensors):
    """Runs a Plan, by default for its largest M, or one Launch. Returns each launch's counts."""
    buffers = {
        name: Buffer(
            lambda _, tensor=tensor: span(tensor), writable=name.startswith(("out", *written))
        )
        for name, tensor in tensors.items()
    }
    if not isinstance(plan, Plan):
        m = len(tensors["out"])
        builder = PlanBuilder(range(m, m + 1), buffers)
        builder.add(plan)
        plan = builder.finish(Config(plan.kernel.name))
    driver.executed.clear()
    run = bind(dataclasses.replace(plan, buffers=buffers), driver)
    run(m or plan.batch[-1], tuple(tensor.data_ptr() for tensor in tensors.values()))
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


def layer_buffers(layer, x, ids, weights, gate_first=False):
    """What a Plan for a `support.experts.Layer` takes, by name."""
    tensors = ExpertsTensors(
        x, ids, weights, *layer.packed(gate_first), poisoned(*x.shape, x.dtype)
    )
    return {name: tensor for name, tensor in tensors._asdict().items() if tensor is not None}


class Gemm:
    """A problem with any of its options, random buffers for it, and the check of its result."""

    def __init__(
        self, m, n, k, a_dtype="bf16", *, gap=0, out_gap=0, bias_rows=1, device="cpu", **options
    ):
        """`gap` adds that many times 16 bytes to input rows, and bytes to rows of plain scales."""
        dtype = DTYPES.get(a_dtype, torch.bfloat16)
        of_a = {name: options[name] for name in ("rounding", "precision") if name in options}
        case = Case(m, n, k, device, dtype=dtype, **of_a)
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
            buffers["a"] = spaced(case.a, 16 * gap // dtype.itemsize)
        if bias_dtype:
            bias = torch.randn(bias_rows, n, generator=torch.Generator().manual_seed(1)) * 8
            buffers["bias"] = spaced(bias.to(device, DTYPES[bias_dtype]), gap)
        strides = {f"{name}_stride": t.stride(0) * t.element_size() for name, t in buffers.items()}
        if bias_rows == 1:
            strides["bias_stride"] = 0
        self.problem = gemm_problem(m, n, k, a_dtype, **strides, **options)
        self.case, self.buffers, self.out = case, buffers, buffers["out"]

    def check(self, out=None):
        alpha, beta, _ = self.problem.epilogue
        out = self.out if out is None else out
        self.case.check(out, alpha=alpha, beta=beta, bias=self.buffers.get("bias"))
        assert gaps_untouched(out)
