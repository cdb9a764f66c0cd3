"""The two headers that are generated: the argument block, and an instruction of variable width."""

from collections.abc import Iterable

# Every kernel takes this one struct. Widest first, so that there is no padding between fields.
POINTERS = ("a", "a_scale", "b", "b_scale", "bias", "out", "staged", "token_scale")
_STRIDES = ("a_stride", "a_scale_stride", "b_stride", "b_scale_stride", "bias_stride", "out_stride")
_COUNTS = ("m", "n", "k", "splits", "prefetch_steps")
ARGUMENTS: tuple[tuple[str, str], ...] = (
    *((name, "Q") for name in POINTERS),
    *((name, "q") for name in _STRIDES),
    *((name, "i") for name in _COUNTS),
    ("split_reciprocal", "I"),  # 2^31 / splits, rounded up
    ("alpha", "f"),
    ("beta", "f"),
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


def args_header(constants: Iterable[Constant]) -> str:
    """`args.cuh`: the struct, and the constants that specialise a kernel."""
    lines = [
        "#pragma once",
        *(f"#define {name} {str(value).upper()}" for name, value in constants),
        "enum { NONE, BF16, FP16, FP32, FP4, E5M2, E4M3, EVEN, UP, FLOOR, W4A4, W4A8, W4A16 };",
        '#include "ptx.cuh"',
        "struct Args {",
        *(f"  {_C_TYPES[code]} {name};" for name, code in ARGUMENTS),
        "};",
    ]
    return "\n".join(lines) + "\n"


def wgmma_header(tokens: int, token_type: str) -> str:
    """`wgmma_instruction.cuh`: sums[64 rows, tokens] = or += 32 bytes of K.

    Inline PTX has to name each of the `tokens / 2` accumulator registers, which C++ cannot loop.
    """
    count = tokens // 2
    sums = ", ".join(f"%{i}" for i in range(count))
    weights = ", ".join(f"%{count + i}" for i in range(4))
    types, untransposed = _WGMMA_TYPES[token_type]
    text = ""
    for name, constraint, accumulate in (("wgmma_set", "=f", 0), ("wgmma_add", "+f", 1)):
        outputs = ", ".join(f'"{constraint}"(sums[{i}])' for i in range(count))
        text += f"""
DEVICE void {name}(float (&sums)[{count}], const u32 (&weights)[4], u64 tokens) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{tokens}{types} "
               "{{{sums}}}, {{{weights}}}, %{count + 4}, {accumulate}, 1, 1{untransposed};"
               : {outputs}
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(tokens));
}}
"""
    return text
