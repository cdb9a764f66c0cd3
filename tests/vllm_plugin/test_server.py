"""`F4GEMM_VLLM=1 vllm serve`, asked over HTTP, against transformers' `generate`."""

import pytest
import torch
from vllm_plugin import checkpoints
from vllm_plugin.checkpoints import compressed_tensors, quark, set_precision, write
from vllm_plugin.server import serve

DRAW = torch.Generator().manual_seed(1)
PROMPTS = [torch.randint(256, (length,), generator=DRAW).tolist() for length in (1, 7, 40)]
NEW_TOKENS = 12
EAGER = ("--enforce-eager",)
TENSOR_PARALLEL = (*EAGER, "--tensor-parallel-size=2")
EXPERT_PARALLEL = (*TENSOR_PARALLEL, "--enable-expert-parallel")
CASES = {
    "dense": ("llama", compressed_tensors("w4a16"), "w4a16", EAGER),
    "moe-compiled": ("qwen3_moe", quark("w4a4"), "w4a4", ()),
    "dense-tp": ("qwen2", quark("w4a4"), "w4a4", TENSOR_PARALLEL),
    "moe-tp": ("qwen3_moe", checkpoints.fp8_with_mxfp4_experts(), "w4a8", TENSOR_PARALLEL),
    "moe-ep": ("qwen3_moe", compressed_tensors("w4a4"), "w4a4", EXPERT_PARALLEL),
    "gpt-oss-tp": ("gpt_oss", checkpoints.gpt_oss(), "w4a16", TENSOR_PARALLEL),
    "gpt-oss-ep": ("gpt_oss", checkpoints.gpt_oss(), "w4a16", EXPERT_PARALLEL),
}


def generated(model, prompt):
    result = model.generate(
        torch.tensor([prompt]),
        do_sample=False,
        max_new_tokens=NEW_TOKENS,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    log_probabilities, tokens = torch.cat(result.logits).log_softmax(-1).max(-1)
    assert tokens.tolist() == result.sequences[0, len(prompt) :].tolist()
    return tokens.tolist(), pytest.approx(log_probabilities.tolist(), abs=0.01)


@pytest.mark.parametrize("case", CASES)
def test_a_completion_has_the_tokens_of_transformers(tmp_path, case):
    kind, config, precision, flags = CASES[case]
    model = set_precision(write(tmp_path / "model", kind, config).float(), precision)
    with serve(tmp_path / "model", tmp_path, *flags) as server:
        completions = server.complete(PROMPTS, NEW_TOKENS)
    assert completions == [generated(model, prompt) for prompt in PROMPTS]
    assert server.log.count(f"runs at {precision}:") == 1
