"""Convert Hugging Face models to MXFP4, save them, and measure perplexity at each precision.

    pip install transformers
    python examples/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct openai-community/gpt2

It runs on a gfx950 or Hopper GPU if there is one, and otherwise on the CPU's reference backend.
"""

import argparse
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import f4gemm

PRECISIONS = "w4a16", "w4a8", "w4a4"
WINDOW = 1024  # tokens of context, which is all that GPT-2 has

# Prose that needs no download: parts of the language reference that come with Python.
TEXT = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())


@torch.no_grad()
def perplexity(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    total = count = 0
    for window in tokens.to(model.device).split(WINDOW):
        logits = model(window[None]).logits[0, :-1].float()
        total += float(torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum"))
        count += len(logits)
    return math.exp(total / count)


def megabytes(model: torch.nn.Module) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6


def measure(name: str, text: str, length: int, exclude: list[str] | None, folder: Path) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(text, truncation=True, max_length=length, return_tensors="pt").input_ids[0]
    print(f"{name}, {len(tokens)} tokens")

    def report(label: str, model: torch.nn.Module) -> None:
        print(f"  {label:6}{megabytes(model):6.0f} MB  perplexity {perplexity(model, tokens):.1f}")

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    report("bf16", model)
    f4gemm.save_checkpoint(f4gemm.quantize_model(model, exclude, precision="w4a16"), folder)
    tokenizer.save_pretrained(folder)
    del model
    for precision in PRECISIONS:  # one checkpoint serves all three
        report(precision, f4gemm.load_checkpoint(folder, device=device, precision=precision))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", help="names on the Hub, or folders")
    parser.add_argument("--text", type=Path, help="measure on this file")
    parser.add_argument("--tokens", type=int, default=2048, help="use at most this many")
    parser.add_argument("--exclude", nargs="+", help="layers to keep in bf16 (default: the head)")
    parser.add_argument("--save", type=Path, help="keep the checkpoints under this folder")
    options = parser.parse_args(arguments)
    text = options.text.read_text(encoding="utf-8") if options.text else TEXT
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(options.save or scratch, Path(name).name)
            measure(name, text, options.tokens, options.exclude, folder)


if __name__ == "__main__":
    main()
