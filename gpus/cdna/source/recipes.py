"""What is built: each object's source, constants, argument types and required instructions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import (
    epilogue,
    experts,
    gemm,
    geometry,
    grouping,
    movers,
    mx,
    producers,
    quantizer,
    software,
)
from f4gemm.gpus.cdna.source.geometry import CDNA3, CDNA4, Chip, GemmSpec, StackSpec, Tile

_DTYPES = {"bf16": gl.bfloat16, "fp16": gl.float16, "fp32": gl.float32}
_CONVERSIONS = {"bf16": "bf16", "fp16": "f16", "fp32": "f32"}
_ROUTING = "ids weights expert_map tiles row_tokens row_weights places"
LOADS_IN_FLIGHT = "loads_in_flight"  # counted like an opcode


@dataclass(frozen=True)
class Recipe:
    name: str
    source: Any  # a Gluon function
    constants: Mapping[str, object]
    types: Mapping[str, str]  # of the arguments that are not i32
    aligned: tuple[str, ...] = ()  # arguments that every launch must keep a multiple of 16
    waves: int = 4
    requires: Mapping[str, int] = field(default_factory=dict)  # opcode: its count
    waves_per_simd: int = 8  # that the registers must allow
    max_lds_bytes: int = 0
    barriers: int = 0  # exactly, so that one that the compiler adds or drops is seen
    chip: Chip = CDNA4

    def signature(self) -> dict[str, str]:
        """Triton's type for every argument, in order."""
        types = {**self.types, **dict.fromkeys(self.constants, "constexpr")}
        return {name: types.get(name, "i32") for name in self.source.arg_names}


def recipes() -> list[Recipe]:
    return [
        *map(_gemm, geometry.GEMM_SPECS.values()),
        *map(_stack_gemm, geometry.STACK_SPECS.values()),
        *_on(CDNA4, *_common(CDNA4), *_around_aiter(), *(_quantizer(d, 8, CDNA4) for d in _DTYPES)),
        *_on(CDNA3, *_common(CDNA3), *_to_bf16()),
    ]


def _on(chip: Chip, *recipes: Recipe) -> list[Recipe]:
    return [replace(each, name=chip.name(each.name), chip=chip) for each in recipes]


def _common(chip: Chip) -> list[Recipe]:
    return [
        _grouping("group_slots", grouping.group_slots, chip, barriers=7),
        _grouping("group_rows", grouping.group_rows, chip, barriers=5),
        Recipe(
            "combine",
            experts.combine,
            _tile(geometry.COMBINE_TILE),
            _typed(pointer="shares places out", i64="shares_stride out_stride"),
            aligned=("shares", "shares_stride"),
            requires={"buffer_load_dwordx2": 16, "buffer_load_dwordx4": 8},
        ),
        *(_quantizer(dtype, 4, chip) for dtype in _DTYPES),
        *(_norm(blocks, chip) for blocks in geometry.NORM_BLOCKS),
        _producer("silu_mul", producers.silu_mul, geometry.SILU_MUL_TILE.columns, chip, loads=2),
        _reduce("reduce", geometry.REDUCE_TILE, "fp32", splits_in_flight=8),
        Recipe(
            "copy",
            movers.copy,
            _tile(geometry.COPY_TILE),
            _typed(pointer="src dst", i64="src_stride dst_stride"),
            aligned=("src", "src_stride", "row_bytes", "dst", "dst_stride", "padded_row_bytes"),
            requires={"global_load_dwordx4": 2, "global_store_dwordx4": 2},
        ),
    ]


def _around_aiter() -> list[Recipe]:
    return [
        _reduce("epilogue", geometry.EPILOGUE_TILE, "bf16", splits_in_flight=1),
        Recipe(
            "zero", movers.zero, _tile(geometry.ZERO_TILE), _typed(pointer="dst", i64="dst_stride")
        ),
        Recipe(
            "pad_scales",
            movers.pad_scales,
            _tile(geometry.PAD_SCALES_TILE),
            _typed(pointer="src dst"),
        ),
    ]


def _to_bf16() -> list[Recipe]:
    return [
        _converting("convert", quantizer.convert, {"MX": False}),
        Recipe(
            "expand",
            quantizer.expand,
            {},
            _typed(pointer="a a_scale out", i64="a_stride out_stride"),
            aligned=("a", "a_stride", "out", "out_stride"),
            requires={"global_load_dwordx4": 1, "global_store_dwordx4": 4},
        ),
    ]


def _gemm(spec: GemmSpec) -> Recipe:
    waves, down, across = geometry.GEMM_WAVES, spec.rows // 16, spec.wave_columns // 16
    loaded_down = down // waves if spec.tiled else down
    # Of a step in the code: two in the loop, two around it. Tiled A has one more, being ahead.
    copies = 4
    a_loads = loaded_down * spec.a_block_words // 4
    scale_loads = across + loaded_down * spec.a_scaled
    requires = {
        # All of A and B, so this count leaves no narrower load.
        "buffer_load_dwordx4": copies * (a_loads + across) + a_loads * spec.tiled,
        LOADS_IN_FLIGHT: a_loads + across + scale_loads,  # a whole step's, while another computes
    }
    if spec.bits == 16:
        depth = spec.chip.bf16_depth
        products = copies * down * across * spec.a_terms
        requires[f"v_mfma_f32_16x16x{depth}_bf16"] = products * 128 // depth
        requires["v_cvt_scalef32_pk_bf16_fp4"] = copies * across * 16 * spec.chip.mx
    else:
        requires["v_mfma_scale_f32_16x16x128_f8f6f4"] = copies * down * across
        if not spec.a_scaled:
            requires[_conversion(spec.a_format, spec.bits)] = copies * down * 16
    aligned: tuple[str, ...] = ("a", "a_stride", "b", "b_stride")
    lds_bytes = waves * spec.rows * spec.columns * 4
    if spec.tiled:
        aligned += ("out", "out_stride", "split_stride")
        block_bytes = 4 * spec.bits * spec.a_terms + spec.a_scaled
        lds_bytes = 2 * spec.rows * spec.step_blocks * block_bytes
        requires |= {
            "buffer_store_dwordx2": 2 * down * across,
            "buffer_store_dwordx4": down * across,
        }
    return Recipe(
        spec.name,
        gemm.gemm,
        {"SPEC": spec},
        _typed(
            pointer="a a_scale b b_scale bias out",
            i64="split_stride",
            fp32="alpha beta",
            u32="carry",
            u16="split_steps long_splits",
            u8="b_shuffled scales_shuffled",
        ),
        aligned=aligned,
        waves=waves,
        requires=requires,
        waves_per_simd=spec.occupancy,
        max_lds_bytes=lds_bytes,
        barriers=copies if spec.tiled else 1,
        chip=spec.chip,
    )


def _stack_gemm(stacked: StackSpec) -> Recipe:
    """Held to all that the dense GEMM with this tile is, as far as the end of the main loop."""
    role, spec = stacked
    dense = _gemm(spec)
    types = _typed(
        pointer=f"{_ROUTING} a a_scale b b_scale bias out out_scale",
        i64="b_step b_scale_step bias_stride",
        fp32="first second limit",
        u32="carry",
    )
    aligned: tuple[str, ...] = ("a", "a_stride", "b", "b_stride", "b_step", "tiles")
    if role == "grouped":
        aligned += ("out", "out_stride") * spec.tiled
        return replace(
            dense, name=stacked.name, source=experts.grouped, types=types, aligned=aligned
        )
    passes = 2 if spec.wide else 1
    return replace(
        dense,
        name=stacked.name,
        source=experts.gate_up,
        constants={"SPEC": spec, "BY_SLOT": role == "slot_gate_up"},
        types=types,
        aligned=(*aligned, "out", "out_stride"),
        requires={
            name: count
            for name, count in dense.requires.items()
            if not name.startswith("buffer_store")
        },
        # The activations pass through LDS once more, to bring each block's together.
        max_lds_bytes=max(dense.max_lds_bytes, spec.rows // passes * spec.columns // 2 * 4),
        barriers=dense.barriers + 2 * passes,
    )


def _converting(name: str, source: Any, constants: Mapping[str, object]) -> Recipe:
    """A kernel that converts tiles of A, whatever else it does."""
    pointers = f"{_ROUTING} offsets a packed scales"
    types = _typed(pointer=pointers, i64="a_stride packed_stride", u32="carry")
    aligned = ("a", "a_stride", "packed", "packed_stride")
    return Recipe(name, source, constants, types, aligned, waves=8)


def _grouping(name: str, source: Any, chip: Chip, barriers: int) -> Recipe:
    converting = _converting(name, source, {"MX": chip.mx})
    return replace(converting, waves_per_simd=4, max_lds_bytes=256, barriers=barriers)


def _quantizer(dtype: str, bits: int, chip: Chip) -> Recipe:
    constants = {"FLOAT": dtype, "BITS": bits, "ENCODE": (mx if chip.mx else software).quantize}
    requires = {
        "global_load_dwordx4": 4 if dtype == "fp32" else 2,
        _conversion(dtype, bits): 8 * chip.mx,
    }
    converting = _converting(geometry.quantizer_name(dtype, bits), quantizer.quantize, constants)
    return replace(converting, requires=requires)


def _producer(name: str, source: Any, blocks: int, chip: Chip, loads: int) -> Recipe:
    """`loads` is of 16 bytes, for each 128 blocks."""
    types = _typed(
        pointer="x residual weight out scales",
        i64="x_stride residual_stride out_stride",
        fp32="inverse_k eps weight_offset limit",
        u32="carry",
    )
    aligned = ("x", "x_stride", "residual", "residual_stride", "weight", "out", "out_stride")
    return Recipe(
        name,
        source,
        {"BLOCKS": blocks, "MX": chip.mx},
        types,
        aligned=tuple(each for each in aligned if each in source.arg_names),
        waves=8,
        requires={"buffer_load_dwordx4": loads * blocks // 128},
    )


def _norm(blocks: int, chip: Chip) -> Recipe:
    norm = _producer(geometry.norm_name(blocks), producers.rms_norm, blocks, chip, loads=5)
    return replace(norm, waves_per_simd=4 if blocks > 256 else 8, max_lds_bytes=32, barriers=2)


def _reduce(name: str, tile: Tile, dtype: str, splits_in_flight: int) -> Recipe:
    return Recipe(
        name,
        epilogue.reduce,
        {"DTYPE": _DTYPES[dtype], "IN_FLIGHT": splits_in_flight, **_tile(tile)},
        _typed(
            pointer="src out bias",
            i64="src_stride split_stride out_stride bias_stride",
            fp32="alpha beta",
        ),
    )


def _conversion(dtype: str, bits: int) -> str:
    return f"v_cvt_scalef32_pk_fp{bits}_{_CONVERSIONS[dtype]}"


def _tile(tile: Tile) -> dict[str, int]:
    return {"ROWS": tile.rows, "COLUMNS": tile.columns}


def _typed(pointer: str, **others: str) -> dict[str, str]:
    """Triton's type for each of the space-separated names. Pointers all address bytes."""
    groups = {"*u8": pointer, **others}
    return {name: kind for kind, names in groups.items() for name in names.split()}
