"""`rms_norm_quantize` and `silu_mul_quantize` as one launch of source/produce.cu."""

from f4gemm.gpus.hopper import launches, prepared
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Device
from f4gemm.plan.launches import M, Pointer, Rows
from f4gemm.plan.problems import BITS, Format, InputLayout
from f4gemm.plan.producers import ProducerOp, ProducerProblem, Producers
from f4gemm.quant.constants import Precision, ceil_div, round_up

_MAX_K = 1 << 16  # a block holds a whole token
# Octets for each thread, and the most threads with them. They do not depend on M, nor then does the
# order of a sum.
_BATCHES = ((1, 512), (2, 1024), (4, 1024), (8, 1024))


class HopperProducers(Producers):
    def takes(self, op: ProducerOp, x: Format, weight: Format | None, k: int) -> bool:
        return k <= _MAX_K

    def layout(self, precision: Precision, k: int) -> InputLayout | None:
        return prepared.layout(precision, k)

    def plan(self, plan: PlanBuilder, problem: ProducerProblem, device: Device) -> str:
        k, x, weight, residual = problem.k, problem.x, problem.weight, problem.residual
        args = {**Rows(Pointer("x"), x.stride).named("a"), "m": M, "k": k, "limit": problem.limit}
        if weight:
            args |= {"gain": Pointer("weight"), "gain_offset": problem.weight_offset}
            args["eps"] = problem.eps
        if residual:
            args |= Rows(Pointer("residual"), residual.stride).named("residual")
        if problem.layout:
            args |= prepared.parts("out", problem.layout, k, "out")
        else:
            args |= Rows(Pointer("out"), k * BITS[x.format] // 8).named("out")

        octets = round_up(k, 256) // 8
        batch = next(batch for batch, most in _BATCHES if octets <= batch * most)
        constants = launches.reading(x.format, problem.precision) | {
            "BATCH": batch,
            "TOKEN_BITS": 8,
            "GAIN_TYPE": weight.format if weight else "none",
            "HAS_RESIDUAL": int(residual is not None),
        }
        threads = round_up(ceil_div(octets, batch), 32)
        produce = launches.launch("produce", constants, args, lambda m: (m, 1, 1), threads)
        plan.add(launches.before_a_gemm(produce, problem.m, device))
        return "produce"
