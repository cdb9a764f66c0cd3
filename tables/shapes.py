"""The shapes to tune: from a CSV or a miss log, or from a model's config.json."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

from f4gemm._errors import ArgumentError
from f4gemm._once import warn_once
from f4gemm.plan.config import STACK_OPS, Op
from f4gemm.quant.constants import BLOCK, PRECISIONS, Precision, ceil_div, round_up
from f4gemm.tables.records import Record, printable, read_records, read_text

DEFAULT_OP: Op = "quant_gemm"
BATCH_SIZES = (1, *(1 << bits for bits in range(4, 14)))
STACK_BATCH_SIZES = tuple(1 << bits for bits in range(14))  # a few more tokens read more experts

_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
_TOP_K = "num_experts_per_tok"
# Model types whose shapes are tested against the layers that transformers builds.
KNOWN_MODELS = (
    *("cohere", "deepseek_v2", "deepseek_v3", "gemma", "gemma2", "gemma3_text", "glm4", "glm4_moe"),
    *("gpt_oss", "granite", "llama", "llama4_text", "minimax_m2", "mistral", "mixtral", "olmo2"),
    *("phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe"),
    *("qwen3_next", "smollm3"),
)


class Shape(NamedTuple):
    op: Op
    m: int
    n: int
    k: int
    precision: Precision = "w4a4"
    experts: int = 0  # 0, as is top_k, for a dense operation
    top_k: int = 0
    where: str = ""  # the line or layer that it came from, for messages

    def __str__(self) -> str:
        precision = "" if self.precision == "w4a4" else f" {self.precision}"
        stack = f", top {self.top_k} of {self.experts}" if self.experts else ""
        return f"{self.op} {self.m}x{self.n}x{self.k}{precision}{stack}"


def usual_batch_sizes(op: Op) -> Sequence[int]:
    return STACK_BATCH_SIZES if op in STACK_OPS else BATCH_SIZES


def expert_counts(record: Record, op: Op) -> tuple[int, int]:
    """The number of experts and top-k. Each row of a grouped GEMM has one expert."""
    if op not in STACK_OPS:
        return 0, 0
    if op == "experts":
        return record.integer("experts"), record.integer("topk")
    return record.integer("experts"), record.integer("topk", 1, 1) if record.text("topk") else 1


def read_shapes(path: Path, op: Op | None = None) -> list[Shape]:
    """Any CSV with M, N and K columns. `op` replaces that of its dense rows, or of the others."""
    return [_shape(record, op) for record in read_records(path)]


def _shape(record: Record, wanted: Op | None) -> Shape:
    stacked = bool(record.text("experts") or record.text("topk"))
    if wanted and (wanted in STACK_OPS or not stacked):
        op = wanted
    else:
        op = record.choice("op", get_args(Op), "experts" if stacked else DEFAULT_OP)
    if stacked and op not in STACK_OPS:
        raise record.fault(f"experts or top_k is set, and {op} is dense")
    m, n, k = map(record.integer, "mnk")
    precision = record.choice("precision", PRECISIONS, "w4a4")
    return Shape(op, m, n, k, precision, *expert_counts(record, op), record.where)


def model_shapes(path: Path, tp: int, batch_sizes: Sequence[int], op: Op | None) -> list[Shape]:
    """One rank's layers of a decoder, fused and sharded as vLLM and SGLang do it.

    With no `op`, the dense layers and the routed experts. Routers and the output head stay in
    floats. Sizes are padded as Linear and Experts pad them. With no `batch_sizes`, the usual.
    """
    config = _Config(path / "config.json" if os.path.isdir(path) else path, tp)
    layers = []
    if op not in STACK_OPS:
        dense = [*_attention(config), *_linear_attention(config), *_mlps(config)]
        layers += [Shape(op or DEFAULT_OP, 0, n, k, where=name) for name, n, k in dense]
    if op in (None, "experts"):
        layers += _routed_experts(config)
    if not layers:
        raise ArgumentError(f"{config.name}: f4gemm runs none of its layers as {op}")
    if (model := config.values.get("model_type")) not in (None, *KNOWN_MODELS):
        warn_once(
            f"{config.name}: the layout of {printable(str(model))!r} is unknown, so these shapes"
            " may be wrong or incomplete; F4GEMM_MISS_LOG records those that a server really uses"
        )
    return [
        layer._replace(m=m, k=round_up(layer.k, BLOCK), where=f"{config.name}, {layer.where}")
        for layer in layers
        for m in batch_sizes or usual_batch_sizes(layer.op)
    ]


class _Config:
    def __init__(self, path: Path, tp: int) -> None:
        self.name, self.tp = printable(str(path)), tp
        text = read_text(path)
        try:
            values = json.loads(text)
        except json.JSONDecodeError as error:
            raise ArgumentError(f"{self.name}:{error.lineno}: not JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise ArgumentError(
                f"{self.name}: it is nested too deeply, or has too large a number"
            ) from None
        if not isinstance(values, dict):
            raise ArgumentError(f"{self.name}: expected a model's config.json, a JSON object")
        text_model = values.get("text_config")
        self.values: Mapping[str, Any] = text_model if isinstance(text_model, dict) else values

    def has(self, key: str) -> bool:
        return bool(self.values.get(key))

    def size(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key) or default
        if type(value) is not int or value < 1:
            raise ArgumentError(
                f"{self.name}: {key} is {value!r}; expected a positive integer. If the model is"
                " not laid out like Llama or DeepSeek, list its shapes in a CSV"
            )
        return value

    def shard(self, key: str, size: int | None = None) -> int:
        size = size or self.size(key)
        if size % self.tp:
            raise ArgumentError(
                f"{self.name}: {key} is {size}, which {self.tp} ranks cannot share evenly"
            )
        return size // self.tp


def _attention(config: _Config) -> Iterator[tuple[str, int, int]]:
    hidden, heads = config.size("hidden_size"), config.shard("num_attention_heads")
    if config.has("kv_lora_rank"):
        yield from _latent_attention(config, hidden, heads)
        return
    all_heads = heads * config.tp
    head = config.size("head_dim", hidden // all_heads)
    all_kv_heads = config.size("num_key_value_heads", all_heads)
    # With more ranks than key heads, each rank keeps a copy of one.
    kv_heads = config.shard("num_key_value_heads", max(all_kv_heads, config.tp))
    gated = bool(config.values.get("attn_output_gate", config.has("linear_num_value_heads")))
    yield "qkv_proj", ((1 + gated) * heads + 2 * kv_heads) * head, hidden
    yield "o_proj", hidden, heads * head


def _linear_attention(config: _Config) -> Iterator[tuple[str, int, int]]:
    """Qwen3-Next's gated delta rule."""
    if config.has("linear_num_value_heads"):
        hidden, heads = config.size("hidden_size"), config.shard("linear_num_value_heads")
        keys = config.shard("linear_num_key_heads") * config.size("linear_key_head_dim")
        values = heads * config.size("linear_value_head_dim")
        yield "in_proj_qkvz", 2 * (keys + values), hidden
        yield "in_proj_ba", 2 * heads, hidden
        yield "out_proj", hidden, values


def _latent_attention(config: _Config, hidden: int, heads: int) -> Iterator[tuple[str, int, int]]:
    kv_rank, value = config.size("kv_lora_rank"), config.size("v_head_dim")
    rope, nope = config.size("qk_rope_head_dim"), config.size("qk_nope_head_dim")
    if config.has("q_lora_rank"):
        q_rank = config.size("q_lora_rank")
        yield "fused_qkv_a_proj", q_rank + kv_rank + rope, hidden
        yield "q_b_proj", heads * (nope + rope), q_rank
    else:
        yield "kv_a_proj", kv_rank + rope, hidden
        yield "q_proj", heads * (nope + rope), hidden
    yield "kv_b_proj", heads * (nope + value), kv_rank
    yield "o_proj", hidden, heads * value


def _routed_experts(config: _Config) -> Iterator[Shape]:
    count = next(filter(config.has, _EXPERT_COUNTS), None)
    # Llama 4 puts the routing weight on an expert's input, which Experts does not.
    if count is None or config.has("intermediate_size_mlp"):
        return
    if not config.has(_TOP_K):
        warn_once(f"{config.name}: its experts are left out, since it has no {_TOP_K}")
        return
    key = "moe_intermediate_size" if config.has("moe_intermediate_size") else "intermediate_size"
    n = round_up(ceil_div(config.size(key), config.tp), BLOCK)
    counts = config.size(count), config.size(_TOP_K)
    yield Shape("experts", 0, n, config.size("hidden_size"), "w4a4", *counts, "experts")


def _mlps(config: _Config) -> Iterator[tuple[str, int, int]]:
    widths = {}
    has_experts = any(map(config.has, _EXPERT_COUNTS))
    if not has_experts or config.has("first_k_dense_replace") or config.has("mlp_only_layers"):
        widths["mlp"] = config.shard("intermediate_size")
    if config.has("intermediate_size_mlp"):  # Llama 4, whose shared expert has the usual key
        if config.size("interleave_moe_layer_step", 2) > 1:
            widths["mlp"] = config.shard("intermediate_size_mlp")
        widths["shared_expert"] = config.shard("intermediate_size")
    elif config.has("n_shared_experts"):
        width = config.shard("moe_intermediate_size")
        widths["shared_expert"] = config.size("n_shared_experts") * width
    elif config.has("shared_expert_intermediate_size"):
        widths["shared_expert"] = config.shard("shared_expert_intermediate_size")
    hidden = config.size("hidden_size")
    for name, width in widths.items():
        yield f"{name}.gate_up_proj", 2 * width, hidden
        yield f"{name}.down_proj", hidden, width
