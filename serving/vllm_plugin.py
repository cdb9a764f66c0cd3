"""The entry point that vLLM calls in each of its processes. Inert unless switched on."""

from f4gemm.launcher import settings


def register() -> None:
    if settings.serves_vllm():
        from f4gemm.serving import vllm_kernel

        vllm_kernel.register()
