"""A stack of experts becomes Hopper launches.

sorted  group and stage -> gate_up and activation -> down -> combine
slots   gate_up and activation -> down and combine
"""

from typing import NamedTuple

from f4gemm.gpus.hopper import launches
from f4gemm.gpus.hopper.experts.tiles import SlotTile, Sorted8Tile, Sorted16Tile
from f4gemm.gpus.hopper.headers import Constants
from f4gemm.gpus.hopper.launches import launch
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Device
from f4gemm.plan.experts import ExpertsProblem, GroupedProblem, Stack, StackProblem
from f4gemm.plan.launches import Args, Dim3, M, Pointer, Rows
from f4gemm.plan.problems import BITS, Epilogue, GemmProblem, Operand
from f4gemm.quant.constants import WEIGHT_TILE_ROWS, ceil_div, round_up

Sorted = Sorted8Tile | Sorted16Tile

_SORTING_THREADS, _COMBINING_THREADS = 256, 256
# What a multiprocessor's blocks claim at least: enough to hide the next claim.
_CLAIMED_WEIGHTS = 192 << 10


class Gemm(NamedTuple):
    """One expert's GEMM, and what a kernel needs beyond that to run the whole stack."""

    problem: GemmProblem
    args: Args
    constants: Constants

    def given(self, args: Args) -> "Gemm":
        return self._replace(args={**self.args, **args})


def first_gemm(problem: StackProblem) -> Gemm:
    if isinstance(problem, GroupedProblem):
        return _gemm(problem, problem.a, "b", problem.b, problem.out, {})
    gating = problem.gating
    constants: Constants = {
        "GATE_RUN": WEIGHT_TILE_ROWS if problem.gate_run == WEIGHT_TILE_ROWS else 32,
        "ACTIVATION": gating.name,
    }
    gemm = _gemm(problem, problem.x, "gate_up", problem.gate_up, _hidden(problem), constants)
    numbers = {"gating_first": gating.first, "gating_second": gating.second, "limit": gating.limit}
    return gemm.given(numbers)


def down_gemm(problem: ExpertsProblem, out: Operand) -> Gemm:
    return _gemm(problem, _hidden(problem), "down", problem.down, out, {"IS_DOWN": 1})


def plan_grouped(plan: PlanBuilder, problem: GroupedProblem, tile: Sorted, device: Device) -> None:
    gemm = first_gemm(problem).given({"offsets": Pointer("offsets")})
    gemm = _add_grouping(plan, problem, gemm, tile, device, {})
    _add_sorted_gemm(plan, problem, gemm, tile, device)


def plan_sorted(
    plan: PlanBuilder, problem: ExpertsProblem, tiles: tuple[Sorted, Sorted16Tile], device: Device
) -> None:
    tile, down_tile = tiles
    slots, (routing, reads_routing) = problem.m * problem.top_k, _routing(problem)
    lists = {name: plan.scratch(name, slots, 4).pointer for name in ("sources", "positions")}
    hidden = plan.scratch("hidden", slots, 2 * round_up(problem.n, 256))
    first = first_gemm(problem).given({**routing, **lists, **hidden.named("out")})
    first = _add_grouping(plan, problem, first, tile, device, reads_routing)
    _add_sorted_gemm(plan, problem, first, tile, device)

    width = round_up(problem.down.n, 8)
    share = Operand.dense(problem.out.format, slots, width)._replace(columns=problem.down.n)
    shares = plan.scratch("shares", slots, share.stride)
    down = down_gemm(problem, share).given(
        {
            **shares.named("out"),
            **{name: first.args[name] for name in ("groups", "max_groups")},
            "staged": hidden.pointer,
            "staged_lines": hidden.stride // 128,
            "warps_per_group": ceil_div(2 * problem.n, tile.rows) * (tile.threads // 32 - 4),
        }
    )
    _add_sorted_gemm(plan, problem, down, down_tile, device)

    combined = down_gemm(problem, problem.out)
    args = {**combined.args, **routing, **lists, **shares.named("a"), "k": width}
    constants = {**combined.constants, **reads_routing}
    threads = min(_COMBINING_THREADS, round_up(width // 8, 32))
    parts = ceil_div(width // 8, threads)
    plan.add(launch("combine", constants, args, lambda m: (m, parts, 1), threads))


def plan_slots(
    plan: PlanBuilder,
    problem: ExpertsProblem,
    first: tuple[SlotTile, int],
    second: tuple[SlotTile, int],
) -> None:
    """Each GEMM has a tile and a number of splits."""
    top_k, (routing, reads_routing) = problem.top_k, _routing(problem)
    hidden = plan.scratch("hidden", problem.m * top_k, _hidden(problem).stride)

    def add(gemm: Gemm, tile: SlotTile, splits: int, rows_in: int, per_token: int) -> None:
        args = {**gemm.args, **routing, **launches.splitting(splits)}
        constants = {**gemm.constants, **reads_routing, **tile.constants(gemm.problem)}
        row_tiles = ceil_div(gemm.problem.n, tile.rows)
        shared = tile.bytes_for(gemm.problem, splits, rows_in, 1)

        def grid(m: int) -> Dim3:
            return m * per_token * splits, row_tiles, 1

        plan.add(launch(tile.source, constants, args, grid, tile.threads, shared, splits))

    gate_up = first_gemm(problem).given({**hidden.named("out"), "m": lambda m: m * top_k})
    add(gate_up, *first, 1, top_k)
    add(down_gemm(problem, problem.out).given(hidden.named("a")), *second, top_k, 1)


def max_groups(problem: StackProblem, tokens: int) -> int:
    """However the slots are routed."""
    slots = problem.m * problem.top_k
    chosen = min(slots, problem.experts)
    return chosen + (slots - chosen) // tokens


def _add_grouping(
    plan: PlanBuilder,
    problem: StackProblem,
    gemm: Gemm,
    tile: Sorted,
    device: Device,
    reads_routing: Constants,
) -> Gemm:
    """Returns the GEMM with the staged A and the list of tiles added."""
    staging = launches.staging(gemm.problem, tile.token_bytes, device, _SORTING_THREADS)
    groups = max_groups(problem, tile.tokens)
    gemm = gemm.given(
        {
            **launches.staged_regions(plan, gemm.problem, tile.token_bytes),
            "staged_lines": round_up(problem.k, 256) * tile.token_bytes // 128,
            "groups": plan.scratch("groups", groups + 1, 16).pointer,
            "max_groups": groups,
        }
    )
    constants = {**staging.constants, **launches.writing(gemm.problem), **reads_routing}
    constants |= {"STACKED": 1, "TOKENS": tile.tokens, "BIAS_TYPE": "none"}
    sorts, top_k = isinstance(problem, ExpertsProblem), problem.top_k

    def grid(m: int) -> Dim3:
        return m + (ceil_div(m * top_k, staging.threads) if sorts else 1), staging.parts, 1

    group = launch("group", constants, gemm.args, grid, staging.threads, 16 * problem.experts)
    plan.add(launches.before_a_gemm(group, problem.m, device))
    return gemm


def _add_sorted_gemm(
    plan: PlanBuilder, problem: StackProblem, gemm: Gemm, tile: Sorted, device: Device
) -> None:
    n, k = gemm.problem.n, gemm.problem.k
    claimed = tile.rows * ceil_div(_CLAIMED_WEIGHTS // tile.resident, tile.rows * k)
    claims = max_groups(problem, tile.tokens) * ceil_div(n, claimed)
    grid = min(claims, device.compute_units * tile.resident), 1, 1
    args = {**gemm.args, "claimed_rows": claimed}
    constants = {**gemm.constants, **tile.constants(gemm.problem)}
    shared = tile.shared_bytes(gemm.problem, 1)
    plan.add(launch(tile.source, constants, args, lambda _: grid, tile.threads, shared))


def _gemm(
    problem: StackProblem, a: Operand, name: str, stack: Stack, out: Operand, constants: Constants
) -> Gemm:
    bias = stack.bias and stack.bias._replace(stride=0)
    one = GemmProblem(
        a, None, stack.values, stack.scales, out, problem.batch, problem.precision,
        problem.rounding, Epilogue(bias=bias), problem.batch_invariant,
    )  # fmt: skip
    args: Args = {
        **launches.operands(one),
        "b": Pointer(name),
        "b_scale": Pointer(f"{name}_scale"),
        "b_step": stack.values_step,
        "b_scale_step": stack.scales_step,
        "experts": stack.experts,
        "m": M,
        "a": Pointer("a" if isinstance(problem, GroupedProblem) else "x"),
    }
    if stack.bias:
        args = {**args, "bias": Pointer(f"{name}_bias"), "bias_step": stack.bias.stride}
    dense = {**launches.reading_a(one), **launches.writing(one)}
    return Gemm(one, args, {**dense, "STACKED": 1, **constants})


def _hidden(problem: ExpertsProblem) -> Operand:
    return Operand.dense(problem.x.format, problem.m * problem.top_k, problem.n)


def _routing(problem: ExpertsProblem) -> tuple[Args, Constants]:
    args: Args = {
        **Rows(Pointer("topk_ids"), problem.topk_ids.stride).named("ids"),
        **Rows(Pointer("topk_weights"), problem.topk_weights.stride).named("routing"),
    }
    if mapping := problem.expert_map:
        args = {**args, "expert_map": Pointer("expert_map"), "map_length": mapping.columns}
    return args, {
        "TOP_K": problem.top_k,
        "ID_BYTES": BITS[problem.topk_ids.format] // 8,
        "ROUTING_TYPE": problem.topk_weights.format,
    }
