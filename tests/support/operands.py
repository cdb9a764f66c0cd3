"""Random GEMM operands in every form, the float64 answer, and guard bytes."""

import math

import torch

from f4gemm.quant import format, layouts, reference

GUARD, GUARD_BYTES = 0xFF, 4096  # NaN as every float type and as a scale


class Case:
    """Padding, which no result may depend on, holds `padding` in every scale and weight byte."""

    def __init__(
        self,
        m,
        n,
        k,
        device="cpu",
        *,
        dtype=torch.bfloat16,
        rounding="even",
        precision="w4a4",
        padding=0xFF,
        seed=0,
    ):
        generator = torch.Generator().manual_seed(seed)
        self.m, self.n, self.k = m, n, k
        a = torch.randn(m, k, generator=generator).to(dtype)
        packed, scales = format.quantize(a, rounding)
        weight = torch.randint(256, (n, k // 2), dtype=torch.uint8, generator=generator)
        weight_scale = torch.randint(123, 128, (n, k // 32), dtype=torch.uint8, generator=generator)
        self.exact = exact_product(a, weight, weight_scale, precision, rounding)
        self.bias = (torch.randn(n, generator=generator) * 8).bfloat16().to(device)

        padded = torch.nn.functional.pad(weight, (0, 0, 0, -n % 16), value=padding)
        self.a, self.packed = a.to(device), packed.to(device)
        self.plain_a_scale, self.a_scale = scales.to(device), _shuffled(scales, padding).to(device)
        self.plain_b, self.b = weight.to(device), layouts.shuffle_weight(padded).to(device)
        self.plain_b_scale = weight_scale.to(device)
        self.b_scale = _shuffled(weight_scale, padding).to(device)

    @property
    def floats(self):
        """The arguments of `quant_gemm`."""
        return self.a, self.b, self.b_scale

    @property
    def quantized(self):
        """The arguments of `gemm_a4w4`."""
        return self.packed, self.b, self.a_scale, self.b_scale

    def out(self, dtype=torch.bfloat16):
        return torch.full((self.m, self.n), math.nan, dtype=dtype, device=self.a.device)

    def check(self, result, *, alpha=1.0, beta=0.0, bias=None, roundings=1):
        """Within half a unit in the last place of the result's type, plus the error of the sum.

        Each further rounding is one to bf16 of a value as large as the largest product.
        """
        product = alpha * self.exact
        expected = product if bias is None else product + beta * bias.cpu().double()
        actual = result.detach().cpu().double().reshape(expected.shape)
        # Hopper's tensor cores keep fewer bits than float32 while they add.
        summing = 2**-11 if result.is_cuda else 2**-18
        slack = product.abs().max() * (summing + (roundings - 1) * 2**-8)
        bound = expected.abs() * torch.finfo(result.dtype).eps / 2 + slack
        wrong = ~((actual - expected).abs() <= bound)
        assert not wrong.any(), (
            f"{int(wrong.sum())} of {wrong.numel()} outputs are wrong, first at "
            f"{wrong.nonzero()[0].tolist()}: {actual[wrong][0]} for {expected[wrong][0]}"
        )


class Guards:
    """Places tensors among guard bytes, and later checks that only the outputs were written."""

    def __init__(self):
        self._placed = []

    def place(self, tensor, *, gap=0, offset=0, transposed=False, output=False):
        """A copy with `gap` elements after each row, `offset` elements past an aligned address."""
        source = tensor.T if transposed else tensor
        *leading, width = source.shape
        size = tensor.element_size()
        start, length = GUARD_BYTES + offset * size, math.prod(leading) * (width + gap) * size
        arena = torch.full(
            (start + length + GUARD_BYTES,), GUARD, dtype=torch.uint8, device=tensor.device
        )
        rows = arena[start : start + length].view(tensor.dtype).view(*leading, width + gap)
        placed = rows[..., :width].copy_(source)
        self._placed.append((arena, arena.clone(), placed if output else None, source.clone()))
        return placed.T if transposed else placed

    def check(self):
        for arena, before, output, original in self._placed:
            if output is None:
                assert torch.equal(arena, before), "an input or its guard bytes changed"
                continue
            result = output.clone()
            output.copy_(original)
            assert torch.equal(arena, before), "bytes outside the output changed"
            output.copy_(result)


def adjoining(tensor, out, end):
    """A copy of `tensor`, and two tensors like `out` at its "first" or "last" end.

    One only touches the copy, and the other shares 16 bytes with it.
    """
    size = out.nbytes
    arena = torch.zeros(tensor.nbytes + 2 * size, dtype=torch.uint8, device=tensor.device)
    copy = arena[size:-size].view(tensor.dtype).view_as(tensor).copy_(tensor)
    starts = (0, 16) if end == "first" else (len(arena) - size, len(arena) - size - 16)
    return copy, *(arena[start : start + size].view(out.dtype).view_as(out) for start in starts)


def exact_product(a, codes, scales, precision="w4a4", rounding="even"):
    """In float64, of float `a` as `precision` rounds it and unshuffled weights."""
    if precision == "w4a4":
        values = _values(*format.quantize(a, rounding))
    else:
        values = reference.activations(a, precision, dtype=torch.float64)
    return values @ _values(codes, scales).T


def _values(packed, scales):
    """float64 from the format's definition, sharing no code with the library."""
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    table = torch.tensor([*magnitudes, *(-value for value in magnitudes)], dtype=torch.float64)
    pairs = torch.stack((table.repeat(16), table.repeat_interleave(16)), dim=-1)
    values = pairs.index_select(0, packed.flatten().int()).view(*scales.shape, 32)
    return values.mul_(torch.exp2(scales.double() - 127).unsqueeze(-1)).flatten(-2)


def _shuffled(scales, padding):
    """Padded only to 32 rows, the least that callers bring."""
    rows, columns = scales.shape
    padded = torch.nn.functional.pad(scales, (0, -columns % 8, 0, -rows % 32), value=padding)
    return layouts.shuffle_scales(padded)[: len(padded)].clone()
