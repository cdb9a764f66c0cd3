"""`f4gemm.aiter`: signatures, scale rules, and the call sequences of its users."""

import enum
import inspect
import math
import subprocess
import sys

import pytest
import torch

import f4gemm
from f4gemm import ArgumentError, Linear, aiter
from f4gemm.aiter import QuantType, dtypes
from support.serving import assert_rounded, expected, fake_quant, randn

MXFP4 = QuantType.per_1x32
QUANTIZERS = {
    "per_1x32_f4_quant_hip": (aiter.per_1x32_f4_quant_hip, "up"),
    "per_1x32_f4_quant": (aiter.per_1x32_f4_quant, "up"),
    "round_mode=0": (lambda x: aiter.per_1x32_f4_quant(x, round_mode=0), "floor"),
    "round_mode=2": (lambda x: aiter.per_1x32_f4_quant(x, round_mode=2), "even"),
    "get_hip_quant": (aiter.get_hip_quant(MXFP4), "up"),
    "get_torch_quant": (aiter.get_torch_quant(MXFP4), "up"),
    "get_triton_quant": (aiter.get_triton_quant(MXFP4), "even"),
    "dynamic_mxfp4_quant": (aiter.dynamic_mxfp4_quant, "even"),
    "f4gemm.quantize": (f4gemm.quantize, "even"),
}


def u8(tensor):
    return tensor.view(torch.uint8)


def block(*values, device="cpu"):
    return torch.tensor([[*values] + [0] * (32 - len(values))], dtype=torch.bfloat16, device=device)


def test_the_public_names():
    gemms = "gemm_a4w4 gemm_a4w4_asm gemm_afp4wfp4 gemm_afp4wfp4_preshuffle"
    quantizers = (
        "per_1x32_f4_quant_hip per_1x32_f4_quant per_1x32_f4_quant_triton dynamic_mxfp4_quant"
    )
    getters = "get_hip_quant get_torch_quant get_triton_quant QuantType"
    helpers = "fused_moe ActivationType shuffle_weight e8m0_shuffle mxfp4_to_f32 e8m0_to_f32 dtypes"
    norms = "fused_rms_mxfp4_quant fused_rms_mxfp8_quant rmsnorm_quant add_rmsnorm_quant"
    fused = f"{norms} act_mul_and_mxfp4_quant silu_and_mul_quant"
    assert set(aiter.__all__) == set(f"{gemms} {quantizers} {getters} {helpers} {fused}".split())


@pytest.mark.parametrize(
    ("name", "signature"),
    [
        (
            "gemm_a4w4",
            "A, B, A_scale, B_scale, bias=None, dtype=torch.bfloat16, alpha=1.0, beta=0.0, "
            "bpreshuffle=True, apreshuffle=False, global_A_scale=None, global_B_scale=None",
        ),
        (
            "gemm_a4w4_asm",
            "A, B, A_scale, B_scale, out, kernelName='', bias=None, alpha=1.0, beta=0.0, "
            "bpreshuffle=True, log2_k_split=None",
        ),
        (
            "gemm_afp4wfp4",
            "x, w, x_scales, w_scales, dtype=torch.bfloat16, y=None, config=None, "
            "skip_reduce=False",
        ),
        (
            "per_1x32_f4_quant_hip",
            "x, scale=None, quant_dtype=torch.float4_e2m1fn_x2, shuffle=False, num_rows=None, "
            "num_rows_factor=1",
        ),
        (
            "per_1x32_f4_quant",
            "x, scale=None, quant_dtype=torch.float4_e2m1fn_x2, shuffle=False, pack_dim=-1, "
            "round_mode=1",
        ),
        ("dynamic_mxfp4_quant", "x, scaling_mode='even', shuffle=False"),
        ("shuffle_weight", "x, layout=(16, 16), use_int4=False"),
    ],
)
def test_signatures_are_aiters(name, signature):
    parameters = inspect.signature(getattr(aiter, name)).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == signature


@pytest.mark.parametrize("name", QUANTIZERS)
def test_each_quantizer_has_its_own_rule(name):
    quantize, rounding = QUANTIZERS[name]
    x = randn(37, 320)
    values, scales = quantize(x)
    decoded = aiter.mxfp4_to_f32(values) * aiter.e8m0_to_f32(scales).repeat_interleave(32, dim=1)
    assert torch.equal(decoded.double(), fake_quant(x, rounding))


@pytest.mark.parametrize("name", QUANTIZERS)
def test_ties_and_the_block_that_tells_the_rules_apart(backend, name):
    """Some aiter releases round ties away from zero, and its quantizers differ in their rule."""
    quantize, rounding = QUANTIZERS[name]
    x = torch.cat([block(4, 0.25, 1.25, 2.5, 5), block(6.5, 0.5)]).to(backend.device)
    values, scales = quantize(x)
    assert u8(values)[0, :3].tolist() == [6 | 0 << 4, 2 | 4 << 4, 6]
    assert u8(scales).flatten().tolist() == [127, 128 if rounding == "up" else 127]


@pytest.mark.parametrize(("rounding", "half"), [("even", 0.5), ("up", 0), ("floor", 0.5)])
def test_the_same_blocks_as_a_layers_weights_and_as_its_input(emulated, rounding, half):
    blocks = torch.cat([block(4, 0.25, 1.25, 2.5, 5), block(6.5, 0.5)])
    rounded = torch.cat([block(4, 0, 1, 2, 4), block(6, half)])
    identity = torch.eye(32, dtype=torch.bfloat16)

    def product(x, weight):
        linear = torch.nn.Linear(32, len(weight), bias=False)
        linear.weight.data = weight
        return Linear.from_float(linear, rounding=rounding)(x)

    assert torch.equal(product(blocks, identity), rounded)
    assert torch.equal(product(identity, blocks), rounded.T)


def test_dtypes_and_shapes():
    x = randn(5, 320)

    def described(result):
        return [(tensor.dtype, *tensor.shape) for tensor in result]

    plain = [(dtypes.fp4x2, 5, 160), (dtypes.fp8_e8m0, 5, 10)]
    shuffled = [(dtypes.fp4x2, 5, 160), (dtypes.fp8_e8m0, 256, 16)]
    for get in (aiter.get_hip_quant, aiter.get_torch_quant, aiter.get_triton_quant):
        assert described(get(MXFP4)(x)) == plain
        assert described(get(MXFP4)(x, quant_dtype=dtypes.fp4x2, shuffle=True)) == shuffled
    assert described(aiter.dynamic_mxfp4_quant(x)) == [(torch.uint8, 5, 160), (torch.uint8, 5, 10)]
    assert described(aiter.dynamic_mxfp4_quant(x, shuffle=True)) == shuffled
    batched = aiter.per_1x32_f4_quant(randn(2, 3, 64))
    assert described(batched) == [(dtypes.fp4x2, 2, 3, 32), (dtypes.fp8_e8m0, 6, 2)]


def test_packing_down_the_columns():
    x = randn(64, 5)
    values, scales = aiter.per_1x32_f4_quant(x, pack_dim=0)
    assert (values.dtype, values.shape, scales.shape) == (dtypes.fp4x2, (32, 5), (2, 5))
    decoded = f4gemm.dequantize(u8(values).T, u8(scales).T, torch.float64)
    assert torch.equal(decoded, fake_quant(x.T, "up"))


def test_decoders_cover_every_byte():
    every = torch.arange(256, dtype=torch.uint8)
    as_torch_reads_them = every.view(dtypes.fp8_e8m0).float()
    torch.testing.assert_close(
        aiter.e8m0_to_f32(every), as_torch_reads_them, rtol=0, atol=0, equal_nan=True
    )
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    table = magnitudes + [-value for value in magnitudes]
    assert aiter.mxfp4_to_f32(every).tolist() == [
        table[code] for byte in range(256) for code in (byte & 15, byte >> 4)
    ]


def test_e8m0_shuffle_passes_other_scales_through():
    floats = torch.ones(4, 4)
    assert aiter.e8m0_shuffle(None) is None
    assert aiter.e8m0_shuffle(floats) is floats


def test_it_coexists_with_the_real_aiter():
    theirs = enum.Enum("QuantType", {"per_1x32": 3})
    assert aiter.get_hip_quant(theirs.per_1x32) is aiter.get_hip_quant(3)
    assert "aiter" not in sys.modules
    assert not hasattr(torch.ops.aiter, "gemm_a4w4")


def checkpoint_weight(n, k, device):
    weight = randn(n, k, seed=1)
    with f4gemm.use_backend("reference"):
        return weight, *(tensor.to(device) for tensor in f4gemm.quantize(weight))


def test_vllms_sequence(backend):
    m, n, k = 40, 96, 512
    x = randn(m, k, device=backend.device)
    floats, weight, scale = checkpoint_weight(n, k, backend.device)
    # vLLM shuffles the scales itself, and pads them no further.
    tiles = scale.view(n // 32, 2, 16, k // 256, 2, 4).permute(0, 3, 5, 2, 4, 1)
    scale = tiles.reshape(n, k // 32)
    weight = aiter.shuffle_weight(weight, layout=(16, 16))

    x_q, x_s = aiter.per_1x32_f4_quant_hip(x, shuffle=True)
    weight, scale = weight.view(x_q.dtype), scale.view(x_s.dtype)
    y = aiter.gemm_a4w4(x_q, weight, x_s, scale, dtype=torch.bfloat16, bpreshuffle=True)
    assert_rounded(y[:m], fake_quant(x, "up") @ fake_quant(floats).T)


@pytest.mark.parametrize("m", [31, 32])
def test_vllms_sequence_for_few_tokens(backend, m):
    n, k = 96, 512
    x = randn(m, k, device=backend.device)
    floats, weight, scale = checkpoint_weight(n, k, backend.device)
    weight = aiter.shuffle_weight(weight).view(n // 16, -1)
    scale = aiter.e8m0_shuffle(scale)[:n].view(n // 32, -1)
    x_q, x_s = map(u8, aiter.per_1x32_f4_quant_hip(x, shuffle=m >= 32))
    x_s = x_s.view(len(x_s) // 32, -1) if m >= 32 else x_s
    y = x.new_full((m, n), math.nan)
    aiter.gemm_afp4wfp4_preshuffle(x_q, weight, x_s, scale, torch.bfloat16, y)
    assert_rounded(y, fake_quant(x, "up") @ fake_quant(floats).T)


@pytest.mark.parametrize("m", [1, 40])
def test_atoms_sequence_whose_fifth_argument_was_once_out(backend, m):
    """ATOM passes an uninitialised output buffer where the signature has `bias`."""
    n, k = 96, 512
    x = randn(m, k, device=backend.device)
    floats, weight, scale = checkpoint_weight(n, k, backend.device)
    weight, scale = aiter.shuffle_weight(weight.view(dtypes.fp4x2)), aiter.e8m0_shuffle(scale)

    x_q, x_s = aiter.get_hip_quant(MXFP4)(x, quant_dtype=dtypes.fp4x2, scale=None, shuffle=True)
    y = x.new_full(((m + 31) // 32 * 32, n), math.nan)
    with pytest.warns(f4gemm.F4gemmWarning, match="use the returned tensor") as caught:
        aiter.gemm_a4w4(x_q, weight, x_s, scale, y, bpreshuffle=True)
        y = aiter.gemm_a4w4(x_q, weight, x_s, scale, y)
    assert len(caught) == 1
    assert_rounded(y[:m], fake_quant(x, "up") @ fake_quant(floats).T)


@pytest.mark.parametrize(("m", "n", "k"), [(3, 96, 512), (40, 24, 96)])
def test_sglangs_sequence(backend, m, n, k):
    x = randn(m, k, device=backend.device)
    floats, weight, scale = checkpoint_weight(n, k, backend.device)
    x_q, x_s = aiter.dynamic_mxfp4_quant(x)
    y = x.new_full((m, n), math.nan)
    assert aiter.gemm_afp4wfp4(x_q, weight, x_s, scale, torch.bfloat16, y) is y
    assert_rounded(y, expected(x, floats))


def test_unshuffled_gemm_with_column_major_scales_into_fp16(emulated):
    """As vLLM calls it off its asm path."""
    x = randn(3, 256)
    floats, weight, scale = checkpoint_weight(48, 256, "cpu")
    x_q, x_s = aiter.dynamic_mxfp4_quant(x)
    y = aiter.gemm_afp4wfp4(x_q, weight, x_s, scale.T.contiguous().T, torch.float16)
    assert y.dtype == torch.float16
    assert_rounded(y, expected(x, floats))


def test_the_gpu_mode_tasks_five_tuple(backend):
    def quantize(x, shuffle):
        values, scales = aiter.dynamic_mxfp4_quant(x)
        scales = aiter.e8m0_shuffle(scales) if shuffle else scales
        return values.view(dtypes.fp4x2), scales.view(dtypes.fp8_e8m0)

    def solution(data):
        A, _, _, B_shuffle, B_scale_sh = data
        A_q, A_scale_sh = quantize(A, shuffle=True)
        return aiter.gemm_a4w4(
            A_q, B_shuffle, A_scale_sh, B_scale_sh, dtype=dtypes.bf16, bpreshuffle=True
        )

    A, B = randn(4, 512, device=backend.device), randn(2880, 512, seed=1, device=backend.device)
    B_q, B_scale_sh = quantize(B, shuffle=True)
    data = A, B, B_q, aiter.shuffle_weight(B_q, layout=(16, 16)), B_scale_sh
    for result in (solution(data), f4gemm.quant_gemm(A, *data[3:])):
        torch.testing.assert_close(result.cpu().double(), expected(A, B), rtol=1e-2, atol=1e-2)


X = randn(32, 256)
VALUES, SCALES = torch.zeros(32, 128).byte(), torch.zeros(32, 8).byte()
OPERANDS = VALUES, VALUES, SCALES, SCALES


@pytest.mark.parametrize("shape", [(32,), (1, 32)])
def test_a_one_row_bias_with_beta_0_warns_once(shape):
    with pytest.warns(f4gemm.F4gemmWarning, match="beta=1.0") as caught:
        results = [aiter.gemm_a4w4(*OPERANDS, torch.ones(shape)) for _ in range(3)]
    assert len(caught) == 1
    assert not results[0].any()


@pytest.mark.parametrize(
    ("function", "arguments", "keyword", "value"),
    [
        (aiter.gemm_a4w4, OPERANDS, "apreshuffle", True),
        (aiter.gemm_a4w4, OPERANDS, "global_A_scale", torch.ones(1)),
        (aiter.gemm_a4w4, OPERANDS, "global_B_scale", torch.ones(1)),
        (aiter.gemm_afp4wfp4, OPERANDS, "config", {"NUM_KSPLIT": 1}),
        (aiter.gemm_afp4wfp4, OPERANDS, "skip_reduce", True),
        (aiter.gemm_afp4wfp4, OPERANDS, "dtype", torch.int8),
        (aiter.per_1x32_f4_quant_hip, [X], "scale", SCALES),
        (aiter.per_1x32_f4_quant_hip, [X], "quant_dtype", torch.float8_e4m3fn),
        (aiter.per_1x32_f4_quant_hip, [X], "num_rows", torch.tensor([3])),
        (aiter.per_1x32_f4_quant_hip, [X], "num_rows_factor", 8),
        (aiter.per_1x32_f4_quant, [X], "round_mode", 3),
        (aiter.per_1x32_f4_quant, [X], "pack_dim", 2),
        (aiter.dynamic_mxfp4_quant, [X], "scaling_mode", "floor"),
        (aiter.shuffle_weight, [VALUES], "layout", (32, 32)),
        (aiter.shuffle_weight, [VALUES], "use_int4", True),
        (aiter.get_hip_quant, [], "qType", QuantType.per_Token),
    ],
)
def test_an_unsupported_argument_is_refused_by_name(function, arguments, keyword, value):
    with pytest.raises(ArgumentError, match=f"^{keyword} is "):
        function(*arguments, **{keyword: value})


def test_the_rest_of_aiter_is_said_to_be_elsewhere():
    with pytest.raises(AttributeError, match=r"no 'rms_norm'.*keep `import aiter`"):
        _ = aiter.rms_norm


def test_vllms_and_sglangs_imports_need_only_another_prefix():
    """In a new process, where the first import is also that of `f4gemm.aiter`."""
    imports = """
from aiter.ops.triton.gemm.basic.gemm_afp4wfp4 import gemm_afp4wfp4
from aiter.ops.triton.gemm_afp4wfp4 import gemm_afp4wfp4, gemm_afp4wfp4_preshuffle
from aiter.ops.triton.quant import dynamic_mxfp4_quant
from aiter.ops.gemm_op_a4w4 import gemm_a4w4
from aiter.ops.quant import get_torch_quant, per_1x32_f4_quant_triton
from aiter.ops.shuffle import shuffle_weight
from aiter.utility import dtypes, fp4_utils
from aiter.utility.fp4_utils import e8m0_shuffle
from aiter import QuantType, fp4_utils, per_1x32_f4_quant_hip
import torch
assert dtypes.fp4x2 == torch.float4_e2m1fn_x2
""".replace("from aiter", "from f4gemm.aiter")
    ran = subprocess.run([sys.executable, "-c", imports], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_the_quantizer_in_fp4_utils_is_typed_and_padded():
    x = randn(5, 320)
    values, scales = aiter.fp4_utils.dynamic_mxfp4_quant(x)
    assert (values.dtype, scales.dtype, scales.shape) == (dtypes.fp4x2, dtypes.fp8_e8m0, (256, 16))
    decoded = f4gemm.dequantize(values, u8(scales)[:5, :10], torch.float64)
    assert torch.equal(decoded, fake_quant(x))
    with pytest.raises(AttributeError, match="no 'moe_mxfp4_sort'"):
        _ = aiter.fp4_utils.moe_mxfp4_sort
