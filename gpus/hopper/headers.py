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

Constant = tuple[str, int | str]


def args_header(constants: Iterable[Constant]) -> str:
    """`args.cuh`: the struct, and the constants that specialise a kernel."""
    lines = [
        "#pragma once",
        *(f"#define {name} {str(value).upper()}" for name, value in constants),
        '#include "ptx.cuh"',
        "enum { NONE, BF16, FP16, FP32, FP4, EVEN, UP, FLOOR };",
        "struct Args {",
        *(f"  {_C_TYPES[code]} {name};" for name, code in ARGUMENTS),
        "};",
    ]
    return "\n".join(lines) + "\n"


def wgmma_header(tokens: int) -> str:
    """`wgmma_instruction.cuh`: sums[64 rows, tokens] = or += 32 values of K, in e5m2.

    Inline PTX has to name each of the `tokens / 2` accumulator registers, which C++ cannot loop.
    """
    count = tokens // 2
    sums = ", ".join(f"%{i}" for i in range(count))
    weights = ", ".join(f"%{count + i}" for i in range(4))
    text = ""
    for name, constraint, accumulate in (("wgmma_set", "=f", 0), ("wgmma_add", "+f", 1)):
        outputs = ", ".join(f'"{constraint}"(sums[{i}])' for i in range(count))
        text += f"""
DEVICE void {name}(float (&sums)[{count}], const u32 (&weights)[4], u64 tokens) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{tokens}k32.f32.e5m2.e5m2 "
               "{{{sums}}}, {{{weights}}}, %{count + 4}, {accumulate}, 1, 1;"
               : {outputs}
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(tokens));
}}
"""
    return text
