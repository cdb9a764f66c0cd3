"""`from_pretrained` on tiny random models, against `quantize_model` and float models."""

import codecs
import copy
import json
import logging
import pickle
import re
import runpy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import f4gemm
from f4gemm import ArgumentError, Experts, Linear, from_pretrained, quantize_model
from support.checkpoints import COMPRESSED, QUARK, changed
from support.models import EXAMPLES, assert_same, build, precisions
from support.serving import TOKENS, fake_quantized

from .expert_models import DENSE, FIRST, LAYOUTS, assert_near, experts_of, peak_bytes, write

transformers = pytest.importorskip("transformers", "5.27")
pytest.importorskip("accelerate")


@pytest.fixture
def logged(caplog, monkeypatch):
    """What transformers warns of, such as tensors that it could not place."""
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    return caplog


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The folder of a float model with biases and tied embeddings."""
    folder = tmp_path_factory.mktemp("llama")
    build("llama", tie_word_embeddings=True, mlp_bias=True).save_pretrained(folder)
    return folder


def floats(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize(("arch", "checks"), [("gfx950", True), ("sm90", False)])
def test_amd_kernels_are_checked_as_a_model_loads(llama, hip, monkeypatch, arch, checks):
    monkeypatch.setattr("f4gemm.serving.warmup.architecture", lambda _: arch)
    from_pretrained(llama)
    assert bool(hip.launches) == checks


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_loads_without_a_complaint(tmp_path, layout, logged):
    original = write(tmp_path, layout)
    model = from_pretrained(tmp_path)
    assert "REPORT" not in logged.text
    assert type(model) is type(original) and not model.training
    assert_near(model(TOKENS).logits, original(TOKENS).logits)
    assert_same(model, quantize_model(original, DENSE, precision="w4a16"))


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe", "mixtral", "granitemoe", "gpt2", "phi3"])
def test_a_float_checkpoint_is_quantized_saved_and_reloaded(tmp_path, kind, logged):
    original = build(kind, pad_token_id=0)
    original.save_pretrained(tmp_path / "floats", max_shard_size="100KB")
    precision = {"0": "w4a8", "*": "w4a4"}
    model = from_pretrained(tmp_path / "floats", precision=precision)
    assert_same(model, quantize_model(original, precision=precision))
    model.save_pretrained(tmp_path / "packed", max_shard_size="30KB")
    assert_same(from_pretrained(tmp_path / "packed"), model)
    assert_same(f4gemm.load_checkpoint(tmp_path / "packed"), model)
    assert "REPORT" not in logged.text


def test_a_float_checkpoint_runs_at_w4a16_with_its_head_in_floats(llama):
    model = from_pretrained(llama)
    assert set(precisions(model).values()) == {"w4a16"}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_near(model(TOKENS).logits, fake_quantized(floats(llama), precision="w4a16")(TOKENS)[0])


def test_a_tied_head_can_be_quantized_too(llama, tmp_path):
    model = from_pretrained(llama, exclude="down_proj")
    assert_same(model, quantize_model(floats(llama), "down_proj", precision="w4a16"))
    assert isinstance(model.lm_head, Linear)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert_same(from_pretrained(tmp_path), model)


def test_precision_overrides_the_checkpoints_and_is_saved_as_it_then_is(tmp_path):
    write(tmp_path, "gpt-oss")
    model = from_pretrained(tmp_path, precision={"layers.1": "w4a8"})
    assert [layer.precision for layer in experts_of(model)] == ["w4a16", "w4a8"]
    experts_of(model)[0].precision = "w4a4"
    model.save_pretrained(tmp_path / "saved")
    assert_same(from_pretrained(tmp_path / "saved"), model)
    overridden = from_pretrained(tmp_path / "saved", precision="w4a16")
    assert_same(overridden, from_pretrained(tmp_path))
    assert_same(pickle.loads(pickle.dumps(copy.deepcopy(model))), model)


def test_experts_left_in_floats_load_from_their_separate_tensors(tmp_path):
    original = build("qwen3_moe")
    original.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for key in [key for key in tensors if key.endswith("o_proj.weight")]:
        tensors[key], tensors[f"{key}_scale"] = f4gemm.quantize(tensors[key])
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    original.config.quantization_config = QUARK
    original.config.save_pretrained(tmp_path)
    assert_same(from_pretrained(tmp_path), quantize_model(original, "re:.*(?<!o_proj)$"))


def test_transformers_options_reach_the_config_and_the_loader(llama):
    options = {"dtype": "bfloat16", "attn_implementation": "eager", "rms_norm_eps": 0.5}
    model, report = from_pretrained(
        llama.parent, subfolder=llama.name, output_loading_info=True, **options
    )
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert not report["missing_keys"]
    assert_same(model, quantize_model(floats(llama, **options), precision="w4a16"))
    config = transformers.AutoConfig.from_pretrained(llama, rms_norm_eps=0.25)
    assert from_pretrained(llama, config=config).config.rms_norm_eps == 0.25
    assert not hasattr(config, "quantization_config")


@pytest.fixture(params=["packed", "float"])
def moe(request, tmp_path):
    """A folder of either kind, and the options that leave only its experts quantized."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 4}
    sizes |= {"head_dim": 8}
    if request.param == "packed":
        write(tmp_path, "quark", **sizes)
        return tmp_path, {}
    build("qwen3_moe", **sizes).save_pretrained(tmp_path)
    return tmp_path, {"exclude": DENSE}


def test_device_map_plans_with_the_packed_size_and_offloads_only_floats(moe, tmp_path_factory):
    folder, options = moe
    options["offload_folder"] = tmp_path_factory.mktemp("offloaded")
    whole = from_pretrained(folder, device_map="cpu", **options)
    size = whole.get_memory_footprint()
    roomy = from_pretrained(folder, device_map="auto", max_memory={"cpu": 2 * size}, **options)
    assert_same(roomy, whole)
    spread = from_pretrained(folder, device_map={"model": "cpu", "lm_head": "disk"}, **options)
    assert spread.lm_head.weight.is_meta
    assert_same(spread, whole)
    with pytest.warns(UserWarning, match="offloaded modules"):
        spread.save_pretrained(folder / "saved")
    assert_same(from_pretrained(folder / "saved"), whole)
    for device_map in ("auto", {"": "cpu", "model.layers.3": "disk"}):
        with pytest.raises(ArgumentError, match=r"offloads .*experts to the disk"):
            from_pretrained(folder, device_map=device_map, max_memory={"cpu": size // 2}, **options)


def test_at_most_one_float_layer_is_held(moe):
    folder, options = moe
    mapped = (folder / "model.safetensors").stat().st_size  # the profiler counts each mapping
    models = []
    peak = peak_bytes(lambda: models.append(from_pretrained(folder, **options)))
    held = peak - mapped * (1 if options else 2) - models[0].get_memory_footprint()
    float_layer = 4 * 3 * 256 * 256 * 4
    # transformers joins a layer's experts beside their separate tensors.
    assert held < float_layer * (2 if options else 0.25)


def test_generate_with_a_static_cache_compiles_one_graph(tmp_path):
    build("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    model, graphs = from_pretrained(tmp_path, precision="w4a8"), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    compiling = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    compiling._compile_all_devices = True
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    static = {"cache_implementation": "static", "compile_config": compiling}
    prompt = TOKENS[:, 3:]
    assert torch.equal(
        model.generate(prompt, **options, **static), model.generate(prompt, **options)
    )
    (code,) = graphs
    assert code.count("torch.ops.f4gemm.") == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, "needs model.norm.weight, which the checkpoint lacks"),
        ({f"{FIRST}.3.up_proj.weight": None}, "needs .*3.up_proj.weight"),
        ({f"{FIRST}.0.up_proj.input_rotation": torch.eye(2)}, "no use for .*input_rotation"),
        ({"model.rotation": torch.eye(2)}, "no use for .*model.rotation"),
        ({"lm_head.weight": torch.ones(40, 32).byte()}, r"is \[40, 32\] .* takes \[40, 64\]"),
    ],
)
def test_a_packed_checkpoint_that_does_not_fit(tmp_path, change, message):
    write(tmp_path, "quark", change=change)
    with pytest.raises(ArgumentError, match=message):
        from_pretrained(tmp_path)


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{UP}.weight": None}, f"needs {UP}.weight, which"),
        ({f"{UP}.bias": None}, f"needs {UP}.bias, which"),
        ({f"{UP}.weight_scale_inv": torch.ones(1)}, "no use for .*weight_scale_inv"),
        ({f"{UP}.weight": torch.ones(96, 32)}, r"is \[96, 32\] .* takes \[96, 64\]"),
    ],
)
def test_a_float_checkpoint_that_does_not_fit(llama, tmp_path, change, message):
    tensors = load_file(llama / "model.safetensors") | change
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    with pytest.raises(ArgumentError, match=message):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", lambda old: codecs.BOM_UTF8 + old, "byte order mark"),
        ("config.json", lambda old: old.decode().encode("utf-16"), "not UTF-8"),
        ("generation_config.json", lambda old: codecs.BOM_UTF8 + old, "generation.*byte order"),
        ("generation_config.json", lambda old: old[:9], "cannot read .*generation_config"),
        ("config.json", lambda old: old.replace(b'size": 64', b'size": "64"'), "hidden_size"),
        ("model.safetensors", lambda old: old[:-9], r"model\.safetensors.*download it again"),
    ],
)
def test_a_file_that_transformers_cannot_read_is_named(llama, tmp_path, name, change, message):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(change((llama / name).read_bytes()))
    with pytest.raises(ArgumentError, match=message):
        from_pretrained(tmp_path)


def test_unused_cache_scales_get_one_warning(tmp_path, logged):
    write(tmp_path, "quark", change={"model.layers.0.self_attn.k_scale": torch.ones(1)})
    with pytest.warns(f4gemm.F4gemmWarning, match="fp8 attention cache") as warned:
        assert isinstance(experts_of(from_pretrained(tmp_path))[0], Experts)
    assert len(warned) == 1 and "REPORT" not in logged.text


def test_bad_arguments_are_named(llama, tmp_path):
    with pytest.raises(ArgumentError, match=r"cannot read .*config\.json"):
        from_pretrained(tmp_path)
    with pytest.raises(ArgumentError, match="absent' is no folder"):
        from_pretrained(tmp_path / "absent")
    with pytest.raises(ArgumentError, match="is a file; pass the folder"):
        from_pretrained(llama / "config.json")
    with pytest.raises(ArgumentError, match="name_or_path is a Linear"):
        from_pretrained(nn.Linear(1, 1))
    for precision in ("w8a8", ""):
        with pytest.raises(ArgumentError, match=r"w4a4.*w4a8.*w4a16"):
            from_pretrained(llama, precision=precision)
    with pytest.raises(ArgumentError, match="does not support tp_plan"):
        from_pretrained(llama, tp_plan="auto")
    with pytest.raises(ArgumentError, match="no linear layer"):
        from_pretrained(llama, exclude="*")
    write(tmp_path, "compressed-numbered", changed(COMPRESSED, "format", "nvfp4-pack-quantized"))
    with pytest.raises(ArgumentError, match="format is 'nvfp4-pack-quantized'"):
        from_pretrained(tmp_path)
    with pytest.raises(ArgumentError, match="exclude is for float checkpoints"):
        from_pretrained(tmp_path, exclude="lm_head")


def test_the_speed_example_goes_on_after_a_failure(capsys):
    main = runpy.run_path(str(EXAMPLES / "generate_speed.py"))["main"]
    quick = "--tiny --modes graph --batch 2 --tokens 2 --repeats 1"
    main(f"{quick} --contenders bf16 f4gemm --experts auto none".split())
    rows = capsys.readouterr().out.splitlines()[3:]
    assert "bf16 failed: ValueError" in rows.pop(1)
    assert len(rows) == 3 and all(re.search(r"graph +2 +\d+\.\d .* 100%$", row) for row in rows)
