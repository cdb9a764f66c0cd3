"""Layers pickled by release 0.1 name `f4gemm.launcher.serving.linear`, which has since moved."""

import importlib
import sys

sys.modules[f"{__name__}.linear"] = importlib.import_module("f4gemm.serving.linear")
