"""aiter's KernelArgs: 384 bytes, one field at the start of each 16-byte slot."""

from f4gemm.plan.launches import ArgLayout, Field

_SLOT = 16
_FIELDS = (
    ("ptr_D", "Q"),
    ("ptr_C", "Q"),  # never dereferenced: the objects have no bias
    ("ptr_A", "Q"),
    ("ptr_B", "Q"),
    ("alpha", "f"),
    ("beta", "f"),
    ("stride_D0", "I"),  # never loaded
    ("stride_D1", "I"),
    ("stride_C0", "I"),  # the row stride of D, in bf16 elements
    ("stride_C1", "I"),
    ("stride_A0", "I"),  # in fp4 elements
    ("stride_A1", "I"),
    ("stride_B0", "I"),
    ("stride_B1", "I"),
    ("M", "I"),
    ("N", "I"),
    ("K", "I"),
    ("ptr_ScaleA", "Q"),
    ("ptr_ScaleB", "Q"),
    ("stride_ScaleA0", "I"),  # in bytes, as if the scales were not shuffled
    ("stride_ScaleA1", "I"),
    ("stride_ScaleB0", "I"),
    ("stride_ScaleB1", "I"),
    ("log2_k_split", "i"),
)

KERNEL_ARGS = ArgLayout(
    tuple(Field(name, slot * _SLOT, code) for slot, (name, code) in enumerate(_FIELDS)),
    size=len(_FIELDS) * _SLOT,
)
