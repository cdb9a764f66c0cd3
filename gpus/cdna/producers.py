"""A norm or an activation in one launch, and the form in which AMD's GEMMs read what it writes."""

from f4gemm.gpus.cdna import support
from f4gemm.gpus.cdna.source import geometry
from f4gemm.gpus.cdna.source.geometry import DTYPE_CODES, NORM_BLOCKS, Chip, Tile
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Device
from f4gemm.plan.launches import M, Pointer, Rows
from f4gemm.plan.problems import BITS, Format, InputLayout
from f4gemm.plan.producers import ProducerOp, ProducerProblem, Producers
from f4gemm.quant.constants import BLOCK, Precision, shuffled_scale_shape


class CdnaProducers(Producers):
    def __init__(self, chip: Chip) -> None:
        self._chip = chip

    def takes(self, op: ProducerOp, x: Format, weight: Format | None, k: int) -> bool:
        return BITS[x] == 16 and (op == "silu_mul" or k <= NORM_BLOCKS[-1] * BLOCK)

    def layout(self, precision: Precision, k: int) -> InputLayout | None:
        """Dense rows of MXFP4 or MXFP8, and shuffled scales in the shape that `quantize` gives.

        On gfx942 the rows are the bf16 values that these stand for, and no GEMM reads the scales.
        """
        if precision == "w4a16":
            return None
        format = support.quantized_format(precision, self._chip)
        rows, columns = shuffled_scale_shape(1, k // BLOCK)
        return InputLayout(format, k * BITS[format] // 8, columns, rows)

    def plan(self, plan: PlanBuilder, problem: ProducerProblem, device: Device) -> str:
        x, layout, blocks = problem.x, problem.layout, problem.k // BLOCK
        arguments = {
            **Rows(Pointer("x"), x.stride).named("x"),
            **Rows(Pointer("out"), layout.row_bytes if layout else 2 * problem.k).named("out"),
            **support.rounding_to(problem.precision, "even"),
            "m": M,
            "blocks": blocks,
            "x_dtype": DTYPE_CODES[x.format],
        }
        if layout:
            arguments |= {"scales": Pointer("out_scale"), "scale_stride": layout.scale_row_bytes}
        if weight := problem.weight:
            tile = Tile(1, next(most for most in NORM_BLOCKS if blocks <= most))
            name = geometry.norm_name(tile.columns)
            arguments |= {
                "weight": Pointer("weight"),
                "weight_dtype": DTYPE_CODES[weight.format],
                "weight_offset": problem.weight_offset,
                "inverse_k": 1 / problem.k,
                "eps": problem.eps,
            }
        else:
            name, tile = "silu_mul", geometry.SILU_MUL_TILE
            arguments["limit"] = problem.limit
        if residual := problem.residual:
            arguments |= Rows(Pointer("residual"), residual.stride).named("residual")
            arguments["adds_residual"] = 1
        name = self._chip.name(name)
        plan.add(support.launch(name, support.cover(tile, M, blocks), arguments))
        return name
