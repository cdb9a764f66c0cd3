"""What aiter's own `gemm_a4w4` would launch for each shape, under AITER_CONFIG_GEMM_A4W4.

Run as a script, with shapes as JSON on stdin. aiter's Python finds, joins, reads and searches the
tables. Only what needs a GPU or a compiler is replaced.
"""

import importlib.util
import io
import json
import logging
import sys
from types import SimpleNamespace

import pandas


def unchanged(*_, **__):
    return lambda function: function


def import_gemm_module():
    aiter = importlib.util.module_from_spec(importlib.util.find_spec("aiter"))  # not executed
    aiter.logger = logging.getLogger("aiter")
    chip = SimpleNamespace(get_gfx=lambda: "gfx950", get_cu_num=lambda: 256)
    guard = SimpleNamespace(torch_compile_guard=unchanged)
    sys.modules |= {
        "aiter": aiter,
        "torch": SimpleNamespace(Tensor=object),
        "cpp_extension": SimpleNamespace(_jit_compile=None, get_hip_version=None),
        **dict.fromkeys(("chip_info", "aiter.jit.utils.chip_info"), chip),
        **dict.fromkeys(("torch_guard", "aiter.jit.utils.torch_guard"), guard),
    }
    importlib.import_module("aiter.jit.core").compile_ops = unchanged
    module = importlib.import_module("aiter.ops.gemm_op_a4w4")
    module.get_padded_m = lambda m, *_: m
    module.gemm_a4w4_asm = lambda *operands, log2_k_split: (operands[5], log2_k_split)
    module.gemm_a4w4_blockscale = lambda *_, splitK: ("Composable Kernel", splitK)
    return module


def keep_joined_tables_in_memory():
    """aiter writes them to fixed names in /tmp, which a real aiter on this machine may be using."""
    joined, to_csv, read_csv = {}, pandas.DataFrame.to_csv, pandas.read_csv
    pandas.DataFrame.to_csv = lambda frame, path, **how: joined.update({path: to_csv(frame, **how)})
    pandas.read_csv = lambda path: read_csv(io.StringIO(joined[path]) if path in joined else path)


def launched(module, m, n, k):
    a, b, out = (SimpleNamespace(shape=shape) for shape in ((m, k // 2), (n, k // 2), (32, n)))
    return module.gemm_a4w4(a, b, None, None, out)


if __name__ == "__main__":
    keep_joined_tables_in_memory()
    gemm = import_gemm_module()
    json.dump([launched(gemm, *shape) for shape in json.load(sys.stdin)], sys.stdout)
