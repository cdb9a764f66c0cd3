"""The data files of the installed amd-aiter. A test that asks for a missing one is skipped."""

import pytest

from f4gemm.hsaco import catalog, search


def aiter_file(relative):
    root = search.aiter_root()
    if root is None or not (root / relative).exists():
        pytest.skip("amd-aiter is not installed")
    return root / relative


def object_path(name="BpreShuffle_32x128"):
    pytest.importorskip("elftools")
    return aiter_file(f"aiter_meta/hsa/gfx950/f4gemm/f4gemm_bf16_per1x32Fp4_{name}.co")


def tuned_table():
    return aiter_file("aiter/configs/a4w4_blockscale_tuned_gemm.csv")


def need_aiter():
    pytest.importorskip("rocm.llvm")
    if not catalog.installed():
        pytest.skip("amd-aiter is not installed")
    return catalog.installed()
