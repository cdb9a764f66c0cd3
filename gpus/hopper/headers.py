"""The two headers that are generated: the argument block, and an instruction of variable width."""

from collections.abc import Iterable

from f4gemm.quant.activations import ACTIVATIONS

# Every kernel takes this one struct. What the dense ones read comes first.
_DENSE = {
    "Q": "a a_scale b b_scale bias out staged token_scale",
    "q": "a_stride a_scale_stride b_stride b_scale_stride bias_stride out_stride",
    "i": "m n k splits prefetch_steps token_scale_stride",
    "I": "split_reciprocal",  # 2^31 / splits, rounded up
    "f": "alpha beta",
}
_STACKED = {
    "Q": "ids routing expert_map offsets groups sources positions",
    "q": "ids_stride routing_stride b_step b_scale_step bias_step",  # a step is an expert's bytes
    "i": "experts map_length max_groups staged_lines claimed_rows warps_per_group",
    "f": "gating_first gating_second limit",
}
_PRODUCERS = {"f": "eps gain_offset", "Q": "gain residual", "q": "residual_stride"}
ARGUMENTS = tuple(
    (name, code)
    for part in (_DENSE, _STACKED, _PRODUCERS)
    for code, names in part.items()
    for name in names.split()
)
_C_TYPES = {"Q": "u8*", "q": "i64", "i": "int", "I": "u32", "f": "float"}
# By the tokens' type: the end of wgmma's name, and the operand that only 16-bit types take.
_WGMMA_TYPES = {
    "e5m2": ("k32.f32.e5m2.e5m2", ""),
    "e4m3": ("k32.f32.e5m2.e4m3", ""),
    "bf16": ("k16.f32.bf16.bf16", ", 0"),
    "fp16": ("k16.f32.f16.f16", ", 0"),
}

Constant = tuple[str, int | str]
Constants = dict[str, int | str]

# What a kernel is compiled with, unless it says otherwise.
_DEFAULTS: Constants = {
    "B_SHUFFLED": 1,
    "BATCH": 1,  # octets that a thread stages at a time
    "STACKED": 0,  # the weights are a stack of experts
    "GATE_RUN": 0,  # see gating.cuh
    "IS_DOWN": 0,
    "WIDTHS": 1,  # see sums.cuh
    "ACTIVATION": "silu",
    "TOP_K": 1,
    "ID_BYTES": 0,
    "ROUTING_TYPE": "fp32",
}


def args_header(constants: Iterable[Constant]) -> str:
    """`args.cuh`: the struct, and the constants that specialise a kernel."""
    named = _DEFAULTS | dict(constants)
    lines = [
        "#pragma once",
        *(f"#define {name} {str(value).upper()}" for name, value in named.items()),
        "enum { NONE, BF16, FP16, FP32, FP4, E5M2, E4M3, EVEN, UP, FLOOR, W4A4, W4A8, W4A16 };",
        f"enum {{ {', '.join(ACTIVATIONS).upper()} }};",
        '#include "ptx.cuh"',
        "struct Args {",
        *(f"  {_C_TYPES[code]} {name};" for name, code in ARGUMENTS),
        "};",
    ]
    return "\n".join(lines) + "\n"


def wgmma_header(widths: range, token_type: str) -> str:
    """`wgmma_instruction.cuh`: sums[64 rows, WIDTH tokens] = or += 32 bytes of K.

    Inline PTX has to name each of the `WIDTH / 2` accumulator registers, which C++ cannot loop.
    """
    types, untransposed = _WGMMA_TYPES[token_type]
    text = "#pragma once\n"
    for name, constraint, accumulate in (("wgmma_set", "=f", 0), ("wgmma_add", "+f", 1)):
        text += f"template <int WIDTH> DEVICE void {name}(float*, const u32 (&)[4], u64);"
        for width in widths:
            count = width // 2
            sums = ", ".join(f"%{i}" for i in range(count))
            weights = ", ".join(f"%{count + i}" for i in range(4))
            outputs = ", ".join(f'"{constraint}"(sums[{i}])' for i in range(count))
            text += f"""
template <> DEVICE void {name}<{width}>(float* sums, const u32 (&weights)[4], u64 tokens) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{width}{types} "
               "{{{sums}}}, {{{weights}}}, %{count + 4}, {accumulate}, 1, 1{untransposed};"
               : {outputs}
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(tokens));
}}
"""
    return text
