"""A vLLM plugin for the tests: plain torch for the compiled CPU ops that the CUDA wheel lacks.

These are attention, its cache and the router's top-k. None of them touches an MXFP4 layer.
"""

import torch


def register():
    from vllm import _cpu_ops, _custom_ops
    from vllm.model_executor.layers.quantization import get_quantization_config

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = store
    _cpu_ops.cpu_attention_with_kv_cache = attention
    _custom_ops.topk_softmax = route
    # In bfloat16, one last bit in which vLLM and transformers differ can move a 4-bit activation
    # by a whole step. Only in float32 can the tests demand the same tokens.
    for name in ("quark", "gpt_oss_mxfp4", "fp8"):
        dtypes = staticmethod(lambda: [torch.bfloat16, torch.float32])
        get_quantization_config(name).get_supported_act_dtypes = dtypes


def store(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    """A cache is [blocks, heads, tokens in a block, head size]; a negative slot is padding."""
    (tokens,) = torch.where(slot_mapping >= 0)
    place = torch.unravel_index(slot_mapping[tokens], key_cache.shape[::2])
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache.transpose(1, 2)[place] = new[tokens]


def attention(*, query, key_cache, value_cache, output, scale, sliding_window, s_aux, **batch):
    starts, heads = batch["query_start_loc"].tolist(), query.shape[1]
    sequences = zip(starts, starts[1:], batch["seq_lens"], batch["block_table"], strict=False)
    for start, end, length, blocks in sequences:
        used = blocks[: -(-length // key_cache.shape[2])]
        keys, values = (
            cache[used].transpose(1, 2).flatten(0, 1)[:length].float()
            for cache in (key_cache, value_cache)
        )
        keys, values = (t.repeat_interleave(heads // t.shape[1], 1) for t in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), keys) * scale
        age = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        hidden = (age < 0) | (age >= (sliding_window if sliding_window > 0 else length))
        sinks = torch.full((heads,), -torch.inf) if s_aux is None else s_aux.float()
        sinks = sinks[:, None, None].expand(-1, end - start, 1)
        shares = torch.cat((scores.masked_fill(hidden, -torch.inf), sinks), -1).softmax(-1)
        output[start:end] = torch.einsum("hqk,khd->qhd", shares[..., :-1], values)


def route(topk_weights, topk_ids, _, logits, renormalize, is_padding=None):
    shares, ids = logits.float().softmax(-1).topk(topk_ids.shape[1])
    topk_weights.copy_(shares / shares.sum(-1, keepdim=True) if renormalize else shares)
    topk_ids.copy_(ids if is_padding is None else ids.masked_fill(is_padding[:, None], -1))
