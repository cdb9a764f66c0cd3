"""The shuffles against their byte formulas, which are what aiter's objects read."""

import pytest
import torch

from f4gemm._errors import ArgumentError
from f4gemm.quant.layouts import shuffle_scales, shuffle_weight, unshuffle_scales, unshuffle_weight


def random_bytes(*shape):
    return torch.randint(1, 256, shape, generator=torch.Generator().manual_seed(0)).to(torch.uint8)


def positions(matrix):
    return torch.arange(matrix.shape[0])[:, None], torch.arange(matrix.shape[1])


@pytest.mark.parametrize(("n", "k"), [(16, 32), (16, 96), (48, 320), (128, 1024)])
def test_weight_bytes(n, k):
    w = random_bytes(n, k // 2)
    shuffled = shuffle_weight(w)
    row, byte = positions(w)
    where = row // 16 * 8 * k + byte // 16 * 256 + row % 16 * 16 + byte % 16
    assert shuffled.shape == w.shape
    assert shuffled.data_ptr() != w.data_ptr()
    assert torch.equal(shuffled.flatten()[where], w)
    assert torch.equal(unshuffle_weight(shuffled), w)


@pytest.mark.parametrize(("rows", "cols"), [(1, 1), (32, 8), (33, 9), (256, 16), (300, 90)])
def test_scale_bytes(rows, cols):
    s = random_bytes(rows, cols)
    shuffled = shuffle_scales(s)
    width = cols + -cols % 8
    r, c = positions(s)
    where = r // 32 * 32 * width + c // 8 * 256
    where = where + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16
    assert shuffled.shape == (rows + -rows % 256, width)
    assert torch.equal(shuffled.flatten()[where], s)
    assert shuffled.count_nonzero() == s.numel()
    assert torch.equal(unshuffle_scales(shuffled, rows, cols), s)
    assert torch.equal(unshuffle_scales(shuffled[: rows + -rows % 32], rows, cols), s)


def test_each_expert_is_shuffled_alone():
    w = random_bytes(3, 32, 48)
    assert torch.equal(shuffle_weight(w), torch.stack([shuffle_weight(each) for each in w]))
    assert torch.equal(unshuffle_weight(shuffle_weight(w)), w)
    s = random_bytes(3, 33, 9)
    assert torch.equal(shuffle_scales(s), torch.stack([shuffle_scales(each) for each in s]))
    assert torch.equal(unshuffle_scales(shuffle_scales(s), 33, 9), s)
    assert torch.equal(unshuffle_scales(shuffle_scales(s)[:, :64], 33, 9), s)


def test_strided_input_and_torchs_own_dtypes():
    w, s = random_bytes(64, 32).T, random_bytes(10, 40).T
    typed_w = shuffle_weight(w.view(torch.float4_e2m1fn_x2))
    typed_s = shuffle_scales(s.view(torch.float8_e8m0fnu))
    assert torch.equal(typed_w.view(torch.uint8), shuffle_weight(w.contiguous()))
    assert torch.equal(typed_s.view(torch.uint8), shuffle_scales(s.contiguous()))
    assert typed_w.dtype == unshuffle_weight(typed_w).dtype == torch.float4_e2m1fn_x2
    assert typed_s.dtype == unshuffle_scales(typed_s, 40, 10).dtype == torch.float8_e8m0fnu


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: shuffle_weight(random_bytes(24, 16)), r"w has shape \(24, 16\).*Linear"),
        (lambda: unshuffle_weight(random_bytes(16, 24)), r"w has shape \(16, 24\)"),
        (lambda: shuffle_weight(random_bytes(256)), r"w has shape \(256,\)"),
        (lambda: shuffle_weight(torch.zeros(16, 16)), "w has dtype torch.float32"),
        (lambda: shuffle_weight(random_bytes(32, 16), (32, 16)), r"layout is \(32, 16\)"),
        (lambda: shuffle_scales(random_bytes(4)), r"s has shape \(4,\)"),
        (lambda: unshuffle_scales(random_bytes(32, 8), 33, 8), "at least 64 rows of 8 bytes"),
        (lambda: unshuffle_scales(random_bytes(32, 10), 32, 10), "32 rows of 16 bytes"),
        (lambda: unshuffle_scales(random_bytes(32, 8), -1, 8), "rows is -1"),
        (lambda: unshuffle_scales(random_bytes(32, 8), 32, 8.0), "cols is 8.0"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
