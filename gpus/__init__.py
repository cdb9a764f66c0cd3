"""Internal: the GPUs that f4gemm has kernels for."""
