"""Internal: the calls on a stack of experts, which are the grouped GEMM and the whole layer."""
