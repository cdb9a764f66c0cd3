"""Problems for the planners' tests, from flat keywords."""

from f4gemm.plan.problems import BITS, Epilogue, GemmProblem, Operand
from f4gemm.quant.constants import BLOCK


def gemm_problem(
    m,
    n,
    k,
    a_dtype="bf16",
    *,
    out_dtype="bf16",
    bias_dtype=None,
    b_shuffled=True,
    scales_shuffled=True,
    alpha=1.0,
    beta=0.0,
    **options,
):
    """Dense, but for options such as `a_stride`. The others are fields of GemmProblem."""

    def operand(name, *description):
        dense = Operand.dense(*description)
        return dense._replace(stride=options.pop(f"{name}_stride", dense.stride))

    a_scale = operand("a_scale", "e8m0", m, k // BLOCK, scales_shuffled)
    bias = operand("bias", bias_dtype or "bf16", m, n)
    return GemmProblem(
        a=operand("a", a_dtype, m, k),
        a_scale=a_scale if BITS[a_dtype] == 4 else None,
        b=operand("b", "fp4", n, k, b_shuffled),
        b_scale=operand("b_scale", "e8m0", n, k // BLOCK, scales_shuffled),
        out=operand("out", out_dtype, m, n),
        batch=range(m, m + 1),
        epilogue=Epilogue(alpha, beta, bias if bias_dtype else None),
        **options,
    )
