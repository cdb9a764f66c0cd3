"""A mark for functions that torch.compile should run once, as it traces. Needs no torch."""

from typing import TypeVar

_Function = TypeVar("_Function")


def constant_when_traced(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
