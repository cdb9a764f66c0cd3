"""The shapes to tune: from a CSV or a miss log, or from a model's config.json."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

from f4gemm._errors import ArgumentError
from f4gemm._once import warn_once
from f4gemm.plan.config import Op
from f4gemm.quant.constants import BLOCK, PRECISIONS, Precision, round_up
from f4gemm.tables.records import printable, read_records, read_text

DEFAULT_OP: Op = "quant_gemm"

_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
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
    where: str = ""  # the line or layer that it came from, for messages

    def __str__(self) -> str:
        precision = "" if self.precision == "w4a4" else f" {self.precision}"
        return f"{self.op} {self.m}x{self.n}x{self.k}{precision}"


def read_shapes(path: Path, op: Op | None = None) -> list[Shape]:
    """Any CSV with M, N and K columns. `op` replaces the file's own column."""
    return [
        Shape(
            op or record.choice("op", get_args(Op), DEFAULT_OP),
            record.integer("m"),
            record.integer("n"),
            record.integer("k"),
            record.choice("precision", PRECISIONS, "w4a4"),
            record.where,
        )
        for record in read_records(path)
    ]


def model_shapes(path: Path, tp: int, batch_sizes: Sequence[int], op: Op) -> list[Shape]:
    """One rank's dense layers of a decoder, fused and sharded as vLLM and SGLang do it.

    Routed experts, their gates and the output head are left out: none runs as a dense MXFP4 layer.
    K is padded as Linear pads it.
    """
    config = _Config(path / "config.json" if os.path.isdir(path) else path, tp)
    layers = [*_attention(config), *_linear_attention(config), *_mlps(config)]
    if (model := config.values.get("model_type")) not in (None, *KNOWN_MODELS):
        warn_once(
            f"{config.name}: the layout of {printable(str(model))!r} is unknown, so these shapes"
            " may be wrong or incomplete; F4GEMM_MISS_LOG records those that a server really uses"
        )
    return [
        Shape(op, m, n, round_up(k, BLOCK), where=f"{config.name}, {layer}")
        for layer, n, k in layers
        for m in batch_sizes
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
                f"{self.name}: it is nested too deeply, or has a vast number"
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
