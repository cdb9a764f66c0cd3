"""The launches of a layer of experts, and of a grouped GEMM. Grids depend on M alone.

    layer:           sort the slots and convert x -> gate and up -> down -> combine
    a few tokens:                                    gate and up -> down -> combine
    grouped GEMM:    list the tiles and convert A -> GEMM

`source/routing.py` describes what passes between them.
"""

from functools import partial
from typing import NamedTuple

from f4gemm.gpus.cdna import support
from f4gemm.gpus.cdna.source import geometry
from f4gemm.gpus.cdna.source.geometry import DTYPE_CODES, STORE_COLUMNS, GemmSpec, StackSpec, Tile
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.experts import ExpertsProblem, GroupedProblem, Stack, StackProblem
from f4gemm.plan.launches import Args, Launch, M, OfM, Pointer, Rows
from f4gemm.plan.problems import ALIGNMENT, BITS, Operand
from f4gemm.quant.constants import BLOCK, ceil_div, round_up

_WORD = 4


class _Activations(NamedTuple):
    """A as a GEMM reads it."""

    values: Rows
    scales: Rows | None = None

    def arguments(self) -> Args:
        return {**self.values.named("a"), **(self.scales.named("a_scale") if self.scales else {})}


class _Tiles(NamedTuple):
    """The table of row tiles. `count` is enough for any routing."""

    table: Pointer
    count: OfM

    def arguments(self) -> Args:
        return {"tiles": self.table, "tile_count": self.count}


def tile_count(problem: StackProblem, m: int, tile_rows: int) -> int:
    """Each expert may have one tile that is not full, as may the rows past the last group."""
    rows = m * problem.top_k
    return min(rows, rows // tile_rows + problem.experts + 1)


def grouping_workgroups(problem: StackProblem, m: int, converts: bool) -> int:
    rows, blocks = geometry.QUANTIZE_TILE
    converting = ceil_div(m, rows) * ceil_div(problem.k, blocks * BLOCK)
    return problem.experts + 1 + converts * converting


def converts(problem: StackProblem, a: Operand, spec: GemmSpec) -> bool:
    return (a.format, problem.precision) != (spec.a_format, spec.precision)


def row_bytes(spec: GemmSpec, k: int) -> int:
    """Of A in the format that the GEMM reads."""
    return k // BLOCK * spec.a_block_words * _WORD


def shares_stride(problem: ExpertsProblem) -> int:
    out = problem.out
    return round_up(round_up(out.columns, STORE_COLUMNS) * BITS[out.format] // 8, ALIGNMENT)


def add_grouped(plan: PlanBuilder, problem: GroupedProblem, spec: StackSpec) -> None:
    tiles = _tiles(plan, problem, spec.rows)
    a = _group(plan, problem, spec, tiles, "a", problem.a, {"offsets": Pointer("offsets")})
    out = {**Rows(Pointer("out"), problem.out.stride).named("out"), **_dtype("out", problem.out)}
    plan.add(_grouped(spec, tiles, a, _stack("b", problem.b) | out, problem.n))


def add_layer(
    plan: PlanBuilder, problem: ExpertsProblem, first: StackSpec, down: StackSpec
) -> None:
    slots, top_k, n = problem.m * problem.top_k, problem.top_k, problem.down.n
    tiles = _tiles(plan, problem, first.rows)
    by_slot = ("row_tokens", "row_weights", "places")
    routing = {name: plan.scratch(name, slots, _WORD).pointer for name in by_slot}
    hidden = _converted(plan, "hidden", down.gemm, slots, problem.n)
    shares = plan.scratch("shares", slots, shares_stride(problem))

    given = {**_given_routing(problem), **routing}
    if first.role == "slot_gate_up":
        x = _Activations(Rows(Pointer("x"), problem.x.stride))
        plan.add(_gate_up(problem, first, tiles, x, hidden, given))
    else:
        sorting = {**given, "choice_bits": (top_k - 1).bit_length()}
        x = _group(plan, problem, first, tiles, "x", problem.x, sorting)
        plan.add(_gate_up(problem, first, tiles, x, hidden, {"row_tokens": routing["row_tokens"]}))

    out_dtype = _dtype("out", problem.out)
    weighing = {"weighted": 1, "row_weights": routing["row_weights"], **shares.named("out")}
    combining = {
        **shares.named("shares"),
        **Rows(Pointer("out"), problem.out.stride).named("out"),
        **out_dtype,
        "places": routing["places"],
        "m": M,
        "n": n,
        "top_k": top_k,
    }
    whole_rows = support.cover(geometry.COMBINE_TILE, M, n)
    plan.add(
        _grouped(down, tiles, hidden, {**_stack("down", problem.down), **weighing, **out_dtype}, n),
        support.launch(down.gemm.chip.name("combine"), whole_rows, combining),
    )


def _tiles(plan: PlanBuilder, problem: StackProblem, tile_rows: int) -> _Tiles:
    def count(m: int) -> int:
        return tile_count(problem, m, tile_rows)

    table = plan.scratch("tiles", count(problem.m), geometry.TILE_WORDS * _WORD)
    return _Tiles(table.pointer, count)


def _converted(plan: PlanBuilder, name: str, spec: GemmSpec, rows: int, k: int) -> _Activations:
    values = plan.scratch(name, rows, row_bytes(spec, k))
    scales = plan.scratch(f"{name}_scale", rows, k // BLOCK) if spec.a_scaled else None
    return _Activations(values, scales)


def _group(
    plan: PlanBuilder,
    problem: StackProblem,
    spec: StackSpec,
    tiles: _Tiles,
    name: str,
    operand: Operand,
    routing: Args,
) -> _Activations:
    """Adds the launch that fills `tiles`. Returns the float `operand` as the GEMM will read it."""
    a = _Activations(Rows(Pointer(name), operand.stride))
    arguments = {
        **routing,
        **tiles.arguments(),
        "tile_bits": spec.rows.bit_length() - 1,
        "experts": problem.experts,
        "m": M,
    }
    if converting := converts(problem, operand, spec.gemm):
        arguments |= {**a.arguments(), **_dtype("a", operand), "blocks": problem.k // BLOCK}
        a = _converted(plan, f"packed_{name}", spec.gemm, problem.m, problem.k)
        arguments |= a.values.named("packed")
        arguments |= support.rounding_to(problem.precision, problem.rounding)
        if a.scales:
            arguments["scales"] = a.scales.pointer
    kernel = spec.gemm.chip.name("group_rows" if spec.role == "grouped" else "group_slots")
    workgroups = partial(grouping_workgroups, problem, converts=converting)
    plan.add(support.launch(kernel, lambda m: (workgroups(m), 1, 1), arguments))
    return a


def _given_routing(problem: ExpertsProblem) -> Args:
    ids, weights, expert_map = problem.topk_ids, problem.topk_weights, problem.expert_map
    mapping: Args = {}
    if expert_map:
        mapping = {"expert_map": Pointer("expert_map"), "map_length": expert_map.columns}
    return {
        **Rows(Pointer("topk_ids"), ids.stride).named("ids"),
        **Rows(Pointer("topk_weights"), weights.stride).named("weights"),
        **_dtype("weights", weights),
        **mapping,
        "id_words": BITS[ids.format] // 32,
        "experts": problem.experts,
        "top_k": problem.top_k,
    }


def _gate_up(
    problem: ExpertsProblem,
    spec: StackSpec,
    tiles: _Tiles,
    x: _Activations,
    hidden: _Activations,
    routing: Args,
) -> Launch:
    gating, top_k = problem.gating, problem.top_k
    arguments = {
        **routing,
        **x.arguments(),
        **_stack("gate_up", problem.gate_up),
        **hidden.values.named("out"),
        **_dtype("x", problem.x),
        **support.rounding_to(problem.precision, problem.rounding),
        "tiles": tiles.table,
        "gate_run": problem.gate_run,
        "activation": gating.code,
        "first": gating.first,
        "second": gating.second,
        "limit": gating.limit,
    }
    if hidden.scales:
        arguments["out_scale"] = hidden.scales.pointer
    across = ceil_div(problem.gate_up.n, spec.gemm.columns)
    if spec.role == "slot_gate_up":
        return support.launch(spec.name, lambda m: (across + 1, top_k, m), arguments)
    return support.launch(spec.name, lambda m: (across, tiles.count(m), 1), arguments)


def _grouped(spec: StackSpec, tiles: _Tiles, a: _Activations, others: Args, n: int) -> Launch:
    grid = support.cover(Tile(1, spec.gemm.columns), tiles.count, n)
    return support.launch(spec.name, grid, {**tiles.arguments(), **a.arguments(), **others})


def _stack(name: str, stack: Stack) -> dict[str, int | float | Pointer | OfM]:
    arguments = {
        **Rows(Pointer(name), stack.values.stride).named("b"),
        **Rows(Pointer(f"{name}_scale"), stack.scales.stride).named("b_scale"),
        "b_step": stack.values_step,
        "b_scale_step": stack.scales_step,
        "n": stack.n,
        "blocks": stack.k // BLOCK,
    }
    if bias := stack.bias:
        arguments |= Rows(Pointer(f"{name}_bias"), bias.stride).named("bias")
        arguments |= _dtype("bias", bias)
    return arguments


def _dtype(name: str, operand: Operand) -> Args:
    return {f"{name}_dtype": DTYPE_CODES[operand.format]}
