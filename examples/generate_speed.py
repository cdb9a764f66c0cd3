"""Tokens a second of transformers' `generate`, for a random model of gpt-oss-20b's shape.

    python examples/generate_speed.py           # needs a GPU with 48 GB
    python examples/generate_speed.py --tiny    # on the CPU, only to try this script

Each contender gets the same weights, made on the GPU. A time covers the whole call, the prompt
included, and is the median of the repeats. The modes are:

    eager     `generate` as it comes, which mostly waits for Python
    graph     a static cache, with each decode step replayed from a CUDA graph
    compiled  a static cache, with torch.compile as transformers sets it up; minutes to start

transformers' own MXFP4 path fetches its kernels from the Hub; offline, set HF_HUB_OFFLINE=1.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import f4gemm

PROMPT_TOKENS, WARMUP_TOKENS, CACHE_TOKENS = 16, 6, 128
GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32}  # the rest is as in the 120b
TINY = {"num_hidden_layers": 2, "num_local_experts": 8, "hidden_size": 64, "intermediate_size": 64}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 128}


def random_model(sizes: dict[str, int], device: str) -> Any:
    # No sequence here outgrows the sliding window, so full attention gives the same results. Its
    # cache keeps the length on the GPU, as a replayed graph needs.
    layer_types = ["full_attention"] * sizes["num_hidden_layers"]
    config = transformers.GptOssConfig(**sizes, layer_types=layer_types)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def with_bf16(model: Any, options: argparse.Namespace) -> Iterator[str]:
    """Like the next two: prepares the model, and yields a name for each setting to time."""
    for implementation in options.experts:
        model.set_experts_implementation(implementation)
        yield f"bf16, {implementation}"


def with_f4gemm(model: Any, options: argparse.Namespace) -> Iterator[str]:
    """First the experts alone, as gpt-oss is published, and then the attention layers too."""
    for name, exclude in (("experts", ["lm_head", "self_attn"]), ("all layers", ["lm_head"])):
        f4gemm.quantize_model(model, exclude, precision=options.precision)
        f4gemm.warmup(model, [rows * n for rows in options.batch for n in (1, PROMPT_TOKENS)])
        yield f"f4gemm {options.precision}, {name}"


def with_transformers_mxfp4(model: Any, options: argparse.Namespace) -> Iterator[str]:
    from transformers.integrations import mxfp4

    floats = [layer.mlp.experts for layer in model.model.layers]
    mxfp4.replace_with_mxfp4_linear(model, transformers.Mxfp4Config())
    for layer in model.model.layers:
        old, new = floats.pop(0), layer.mlp.experts
        for name in ("gate_up_proj", "down_proj"):
            values, scales = f4gemm.quantize(getattr(old, name).mT.contiguous())
            kernels = mxfp4.triton_kernels_hub
            mxfp4.swizzle_mxfp4_convertops(values, scales, new, name, model.device, kernels)
            bias = getattr(old, f"{name}_bias").float()
            setattr(new, f"{name}_bias", torch.nn.Parameter(bias, requires_grad=False))
    del old
    yield "transformers' MXFP4"


CONTENDERS = {"bf16": with_bf16, "f4gemm": with_f4gemm, "mxfp4": with_transformers_mxfp4}


class ReplayedStep:
    """Takes the place of the compiled forward pass. The CPU has no graphs, and calls the model."""

    def __init__(self, model: Any) -> None:
        self.model, self.inputs = model, None

    def __call__(self, **inputs: Any) -> Any:
        if self.inputs is None:
            self.inputs = tree_map_only(Tensor, Tensor.clone, inputs)
            if self.model.device.type == "cuda":
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    self.outputs = self.model(**self.inputs)
                self.graph = graph
        for held, given in zip(tree_leaves(self.inputs), tree_leaves(inputs), strict=True):
            if isinstance(held, Tensor):
                held.copy_(given)
        if self.model.device.type != "cuda":
            return self.model(**self.inputs)
        self.graph.replay()
        return self.outputs


@contextmanager
def generator(model: Any, mode: str, prompt: Tensor) -> Iterator[Callable[..., Tensor]]:
    """A function from a number of new tokens to those tokens."""
    cache = None if mode == "eager" else transformers.StaticCache(model.config, CACHE_TOKENS)
    compiling = transformers.CompileConfig(fullgraph=True)
    compiling._compile_all_devices = True

    def generate(count: int, compiled: bool = mode != "eager") -> Tensor:
        options = {"compile_config": compiling} if compiled else {"disable_compile": True}
        if cache is not None:
            cache.reset()
            options["cache"] = cache
        tokens = model.generate(prompt, max_new_tokens=count, do_sample=False, **options)
        return tokens[:, PROMPT_TOKENS:].cpu()

    if mode == "graph":
        step = ReplayedStep(model)
        model.get_compiled_call = lambda _: step
    try:
        yield generate
    finally:
        vars(model).pop("get_compiled_call", None)


def measured(model: Any, mode: str, rows: int, options: argparse.Namespace) -> str:
    """A row of the table, from its third column on."""
    seeded = torch.Generator().manual_seed(rows)
    prompt = torch.randint(model.config.vocab_size, (rows, PROMPT_TOKENS), generator=seeded)
    with generator(model, mode, prompt.to(model.device)) as generate:
        with chosen_experts(model) as counts:
            expected = generate(WARMUP_TOKENS, compiled=False)
        agreeing = (generate(WARMUP_TOKENS) == expected).float().mean()
        if on_gpu := model.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        rates = []
        for _ in range(options.repeats):
            start = time.perf_counter()
            rates.append(generate(options.tokens).numel() / (time.perf_counter() - start))
    peak = f"{torch.cuda.max_memory_allocated() / 1e9:.2f}" if on_gpu else "-"
    last_step = counts[-model.config.num_hidden_layers :]
    experts = f"{statistics.mean(last_step):.1f}" if last_step else "-"
    return f"{statistics.median(rates):9.1f} {peak:>8} {experts:>8} {agreeing:9.0%}"


@contextmanager
def chosen_experts(model: Any) -> Iterator[list[int]]:
    """How many experts each call of a router picks. Random weights may favour a few."""
    counts: list[int] = []

    def count(router: object, inputs: object, outputs: tuple[Tensor, ...]) -> None:
        counts.append(len(outputs[-1].unique()))

    hooks = [layer.mlp.router.register_forward_hook(count) for layer in model.model.layers]
    try:
        yield counts
    finally:
        for hook in hooks:
            hook.remove()


def report(label: str, work: Callable[[], str | None], since: float) -> None:
    """Prints the result at once, or the failure, which does not stop what follows."""
    try:
        result = work()
    except Exception as error:
        result = f"failed: {type(error).__name__}: {' '.join(str(error).split()):.300}"
    gc.collect()
    if result:
        print(f"{time.perf_counter() - since:4.0f}  {label} {result}", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    several: Any = partial(parser.add_argument, nargs="+")
    several("--contenders", choices=CONTENDERS, default=list(CONTENDERS))
    several("--modes", choices=["eager", "graph", "compiled"], default=["eager", "graph"])
    several("--batch", type=int, default=[1, 16])
    several("--experts", default=["auto", "grouped_mm"], help="bf16's experts_implementation")
    parser.add_argument("--precision", choices=["w4a16", "w4a8", "w4a4"], default="w4a16")
    parser.add_argument("--tokens", type=int, default=48, help="new ones for each sequence")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU")
    options = parser.parse_args(arguments)
    if not 0 < options.tokens < CACHE_TOKENS - PROMPT_TOKENS:
        parser.error(f"--tokens must be from 1 to {CACHE_TOKENS - PROMPT_TOKENS - 1}")
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("no GPU; to try it without one: --tiny")
    sizes, device = (TINY, "cpu") if options.tiny else (GPT_OSS_20B, "cuda")
    card, start = "CPU" if options.tiny else torch.cuda.get_device_name(), time.perf_counter()
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}")
    print("experts: those chosen in a layer and step; as eager: first tokens that are the same")
    print(f"   s  {'':26} mode     batch  tokens/s  peak GB  experts  as eager", flush=True)

    def run(contender: str) -> None:
        model = random_model(sizes, device)
        for name in CONTENDERS[contender](model, options):
            for mode in options.modes:
                for rows in options.batch:
                    work = partial(measured, model, mode, rows, options)
                    report(f"{name:26} {mode:8} {rows:5}", work, start)

    for contender in options.contenders:
        report(contender, partial(run, contender), start)


if __name__ == "__main__":
    main()
