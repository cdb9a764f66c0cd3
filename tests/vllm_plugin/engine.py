"""vLLM's engine without its server, each in a process of its own that starts in seconds."""

import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch
from vllm_plugin import cpu_ops

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    ["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker", "f4gemm.serving.vllm_plugin.configs"]
)


def log_probabilities(folder, tokens, environment=(), reload_from=None, **options):
    """Those of the whole vocabulary after each token but the last, and what the plugin logged."""
    with ProcessPoolExecutor(1, _processes) as pool:
        work = pool.submit(_run, str(folder), tokens, dict(environment), reload_from, options)
        rows, log = work.result()
    return torch.tensor(rows), log


def _run(folder, tokens, environment, reload_from, options):
    os.environ.update({"F4GEMM_VLLM": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | environment)
    from vllm import LLM, SamplingParams

    cpu_ops.register()
    log = []  # vLLM would remove a handler
    logging.getLogger("vllm.f4gemm").addFilter(lambda record: log.append(record.getMessage()) or 1)
    engine = LLM(
        folder,
        dtype="float32",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=32,
        max_num_batched_tokens=32,
        max_num_seqs=2,
        max_logprobs=-1,
        kv_cache_memory_bytes=1 << 24,
        kernel_config={"enable_jit_warmup": False},
        compilation_config={"custom_ops": ["none"]},
        **options,
    )
    if reload_from:
        engine.collective_rpc("reload_weights", kwargs={"weights_path": str(reload_from)})
    prompts = [{"prompt_token_ids": row} for row in tokens.tolist()]
    results = engine.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=-1))
    rows = [
        [[step[token].logprob for token in range(len(step))] for step in each.prompt_logprobs[1:]]
        for each in results
    ]
    return rows, log
