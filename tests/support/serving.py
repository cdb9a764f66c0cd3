"""An independent MXFP4 layer in float64, and small models to convert."""

import torch
from torch import nn

_CARRIES = {"even": lambda m: m >= 1.75, "up": lambda m: m > 1.5, "floor": lambda m: m >= 2}


def fake_quant(x, rounding="even"):
    """`x` rounded to MXFP4, in float64, from the format's definition and none of the library."""
    blocks = _blocks(x)
    half, exponent = torch.frexp(blocks.abs().amax(-1, keepdim=True))
    scale = torch.exp2((exponent - 3 + _CARRIES[rounding](2 * half)).clamp(min=-127).double())
    scaled = blocks / scale
    spacing = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    rounded = (scaled / spacing).round().mul(spacing).clamp(-6, 6)
    return (rounded * scale).flatten(-2)[..., : x.shape[-1]]


def fake_quant_mxfp8(x):
    """e4m3 has four significant bits, and below 2**-6 a spacing of 2**-9."""
    blocks = _blocks(x)
    scale = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(min=-127).exp2()
    spacing = ((blocks / scale).abs().log2().floor().clamp(min=-6) - 3).exp2() * scale
    return (blocks / spacing).round().mul(spacing).flatten(-2)[..., : x.shape[-1]]


def activations(x, precision, rounding="even"):
    """The values that a layer multiplies, in float64."""
    if precision == "w4a16":
        return (x.bfloat16() if x.dtype == torch.float32 else x).detach().cpu().double()
    return fake_quant(x, rounding) if precision == "w4a4" else fake_quant_mxfp8(x)


def _blocks(x):
    padded = nn.functional.pad(x.detach().cpu().double(), (0, -x.shape[-1] % 32))
    return padded.unflatten(-1, (-1, 32))


def expected(x, weight, bias=None, rounding="even", precision="w4a4"):
    product = activations(x, precision, rounding) @ fake_quant(weight, rounding).T
    return product if bias is None else product + bias.detach().cpu().double()


def assert_rounded(result, exact, roundings=1):
    """`result` is `exact` to the precision of its type and of a GPU's sum."""
    assert result.shape == exact.shape
    eps, largest = torch.finfo(result.dtype).eps, exact.abs().max()
    summing = 2**-11 if result.is_cuda else 2**-18
    bound = exact.abs() * eps / 2 + largest * (summing + (roundings - 1) * 2**-8)
    error = (result.detach().cpu().double() - exact).abs()
    assert (error <= bound).all(), f"off by up to {error.max()} where the largest is {largest}"


def randn(*shape, seed=0, dtype=torch.bfloat16, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, generator=generator).to(device, dtype)


def float_linear(n, k, bias=True, *, seed=1, dtype=torch.bfloat16, device="cpu"):
    linear = nn.Linear(k, n, bias=bias, device="meta")
    linear.weight = nn.Parameter((randn(n, k, seed=seed) * k**-0.5).to(device, dtype))
    if bias:
        linear.bias = nn.Parameter(randn(n, seed=seed + 1000, dtype=dtype, device=device))
    return linear


class FakeQuantLinear(nn.Module):
    """What a converted layer should compute, given the float one."""

    def __init__(self, linear, rounding="even", precision="w4a4"):
        super().__init__()
        self.values = fake_quant(linear.weight, rounding).float()  # exact
        self.bias, self.rounding, self.precision = linear.bias, rounding, precision

    def forward(self, x):
        product = activations(x, self.precision, self.rounding) @ self.values.double().T
        return (product if self.bias is None else product + self.bias.detach()).to(x.dtype)


def fake_quantized(model, keep=("lm_head",), rounding="even", precision="w4a4"):
    """`precision` is one for all layers, or a function of a layer's name."""
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and name not in keep:
            own = precision(name) if callable(precision) else precision
            model.set_submodule(name, FakeQuantLinear(module, rounding, own))
    return model


class Tiny(nn.Module):
    """An embedding tied to the head, a norm, a gate, and layers with and without bias."""

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.embed = nn.Embedding(40, 64)
            self.layers = nn.ModuleList(
                nn.ModuleDict(
                    {
                        "norm": nn.LayerNorm(64),
                        "gate": nn.Linear(64, 1),
                        "up_proj": nn.Linear(64, 96),
                        "down_proj": nn.Linear(96, 64, bias=False),
                    }
                )
                for _ in range(2)
            )
            self.lm_head = nn.Linear(64, 40, bias=False)
        self.lm_head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            h = layer["norm"](x)
            x = x + layer["gate"](h).sigmoid() * layer["down_proj"](layer["up_proj"](h).relu())
        return self.lm_head(x)


TOKENS = torch.arange(24).view(2, 12)
