"""What differs between the chips that the emulator and its checks know."""

from typing import NamedTuple

from f4gemm._errors import ArgumentError


class Architecture(NamedTuple):
    lds_bytes: int  # of a compute unit
    lds_granule: int  # a workgroup's LDS is rounded up to this
    extra_mfma_wait_states: int  # beyond CDNA3's, before an MFMA's result may be used
    packed_f32_erratum: bool  # see `analysis.hazards`


ARCHITECTURES = {
    "gfx950": Architecture(
        lds_bytes=160 << 10, lds_granule=1280, extra_mfma_wait_states=1, packed_f32_erratum=True
    ),
    "gfx942": Architecture(
        lds_bytes=64 << 10, lds_granule=512, extra_mfma_wait_states=0, packed_f32_erratum=False
    ),
}


def architecture(target: str) -> Architecture:
    if target not in ARCHITECTURES:
        known = " and ".join(ARCHITECTURES)
        raise ArgumentError(f"the code object is for {target}; only {known} are known")
    return ARCHITECTURES[target]
