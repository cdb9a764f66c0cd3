"""The hot path for experts. As in `launcher/calls.py`, a bound call serves a range of M."""

from collections.abc import Callable, Hashable
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

from torch import Tensor

from f4gemm.launcher import rows
from f4gemm.launcher.backends import current_scope, driver_for
from f4gemm.launcher.bind import bind, overlap_test
from f4gemm.launcher.calls import NOT_A_KEY
from f4gemm.launcher.drivers.protocol import Driver
from f4gemm.launcher.experts import reference, validate
from f4gemm.launcher.experts.validate import ExpertsTensors, GroupedTensors, StackOptions
from f4gemm.launcher.quarantine import NoKernelLeftError
from f4gemm.launcher.reference import note_ignored_choice
from f4gemm.launcher.select import Planned, plan_call
from f4gemm.launcher.tracing import warn_of_gradient
from f4gemm.launcher.validate import TORCH_DTYPES
from f4gemm.plan.batches import batch_range
from f4gemm.plan.experts import ExpertsProblem, GroupedProblem
from f4gemm.plan.problems import ALIGNMENT
from f4gemm.tables import misses

Tensors = GroupedTensors | ExpertsTensors
Call = Callable[[Any], Tensor]


class _Operation(NamedTuple):
    problem: Callable[[Any, StackOptions], GroupedProblem | ExpertsProblem]
    reference: Callable[[Any, Any, Tensor], None]


_OPERATIONS = {
    GroupedTensors: _Operation(validate.grouped_problem, reference.grouped),
    ExpertsTensors: _Operation(validate.experts_problem, reference.experts),
}


def multiply(tensors: Tensors, options: StackOptions) -> Tensor:
    """The grouped GEMM or the whole layer, as the type of `tensors` says."""
    cache = current_scope().calls
    try:
        m = tensors[0].shape[0]
        key: list[object] = [options]
        for name, tensor in zip(tensors._fields, tensors, strict=True):
            if tensor is None:
                key.append(None)
                continue
            if tensor.requires_grad:
                warn_of_gradient()
            shape = tensor.shape
            size = (shape[0] == m, shape[1:]) if name in validate.PER_TOKEN else shape
            key.append((size, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.is_neg()))
        call: Call | None = cache.find(whole := tuple(key), m)
    except NOT_A_KEY:
        _OPERATIONS[type(tensors)].problem(tensors, options)
        raise
    if call is None:
        batch, call = _new_call(whole, tensors, options)
        cache.add(whole, batch, call)
    return call(tensors)


def preview(tensors: Tensors, options: StackOptions) -> Planned[Any] | None:
    """What `multiply` would launch. None for the reference backend and for no rows."""
    problem = _OPERATIONS[type(tensors)].problem(tensors, options)
    driver = driver_for(tensors[0].device)
    if driver is None or problem.m == 0:
        return None
    if isinstance(problem, ExpertsProblem):
        problem = problem.first_chunk()
    return plan_call(problem, driver.device, options.kernel)


def _new_call(key: Hashable, tensors: Tensors, options: StackOptions) -> tuple[range, Call]:
    operation = _OPERATIONS[type(tensors)]
    problem = operation.problem(tensors, options)
    driver, batch = driver_for(tensors[0].device), batch_range(problem.m)
    if problem.m == 0:
        return batch, partial(_result, problem)
    validate.check_own_memory(tensors)
    if isinstance(problem, ExpertsProblem) and problem.m > problem.max_tokens:
        return problem.batch, partial(_in_chunks, problem, options)
    if driver is None:
        note_ignored_choice(options.kernel)
        return batch, partial(_on_reference, operation, problem)
    for name, tensor in tensors._asdict().items():
        if tensor is not None and rows.usable_stride(tensor, validate.required_rows(name)) is None:
            return problem.batch, partial(_on_copies, options)
    try:
        planned = plan_call(problem, driver.device, options.kernel)
    except NoKernelLeftError:
        return problem.batch, partial(_on_reference, operation, problem)
    bound = partial(_bound, planned, options, driver, tensors._fields)
    call = current_scope().calls.shared(key, planned.plan, bound)
    logs = planned.is_miss and misses.logged()
    return planned.problem.batch, partial(_logging, call, problem) if logs else call


def _logging(call: Call, problem: GroupedProblem | ExpertsProblem, tensors: Tensors) -> Tensor:
    shape = len(tensors[0]), problem.n, problem.k
    misses.record_miss(problem.op, *shape, problem.precision, problem.experts, problem.top_k)
    return call(tensors)


def _bound(
    planned: Planned[Any], options: StackOptions, driver: Driver, names: tuple[str, ...]
) -> Call:
    run, overlaps = bind(planned.plan, driver, names), overlap_test(planned.plan.buffers, names)
    _, ordinal, current_device, _, empty, activate = driver.torch_device
    n, dtype = options.n, TORCH_DTYPES[planned.problem.out.format]

    def call(tensors: Tensors) -> Tensor:
        if current_device() != ordinal:
            with activate(ordinal):
                return multiply(tensors, options)
        m, out = tensors[0].shape[0], tensors.out
        # A tensor with no memory has address 0; `or 1` makes that fail the test of alignment.
        addresses = [0 if tensor is None else tensor.data_ptr() or 1 for tensor in tensors]
        if reduce(or_, addresses) % ALIGNMENT:
            return _on_copies(options, tensors)
        if out is None:
            out = empty((m, n), (n, 1), dtype)
            addresses[-1] = out.data_ptr()
        elif overlaps(m, addresses):
            validate.check_own_memory(tensors)
        run(m, tuple(addresses))
        return out

    return call


def _in_chunks(problem: ExpertsProblem, options: StackOptions, tensors: ExpertsTensors) -> Tensor:
    validate.check_own_memory(tensors)
    out, step = _result(problem, tensors), problem.max_tokens
    for start in range(0, problem.m, step):
        x, ids, weights, part = (each[start : start + step] for each in (*tensors[:3], out))
        multiply(tensors._replace(x=x, topk_ids=ids, topk_weights=weights, out=part), options)
    return out


def _on_reference(
    operation: _Operation, problem: GroupedProblem | ExpertsProblem, tensors: Tensors
) -> Tensor:
    validate.check_own_memory(tensors)
    out = _result(problem, tensors)
    operation.reference(problem, tensors, out.detach())
    return out


def _on_copies(options: StackOptions, tensors: Tensors) -> Tensor:
    """The slow path: refuse memory that cannot be used, and copy what kernels cannot read."""
    validate.check_own_memory(tensors)
    *inputs, out = tensors
    usable = [
        None if tensor is None else rows.made_usable(tensor, validate.required_rows(name))
        for name, tensor in zip(tensors._fields, inputs, strict=False)
    ]
    make: Callable[..., Tensors] = type(tensors)._make
    return rows.writing_to(out, lambda out: multiply(make([*usable, out]), options))


def _result(problem: GroupedProblem | ExpertsProblem, tensors: Tensors) -> Tensor:
    if tensors.out is not None:
        return tensors.out
    return tensors[0].new_empty((len(tensors[0]), problem.out.columns))
