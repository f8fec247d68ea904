"""Finding the kernels that cannot be compiled, so that a host can run their ops another way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.lowering.codegen import kernel_cache
from rocfuse.lowering.families.registry import UNSUITED
from rocfuse.mlir import ir
from rocfuse.passes.infra import kernels
from rocfuse.storage.cache import Cache
from rocfuse.support.errors import Error

REFUSAL = "rocfuse.refusal"
"""An attribute of a kernel that was not compiled, and of its dispatches, that says why."""


def refusals(
    module: ir.Operation, prepare: Callable[[ir.Operation], object], fast: bool, cache: Cache | None
) -> dict[str, Error]:
    """Try a copy of each kernel that has hip-ep's ABI. `prepare` configures a module's kernels."""
    calls, refused, trials = kernels.dispatches_by_kernel(module), {}, {}
    for kernel in dispatch.kernels_in(module):
        name = dispatch.symbol(kernel)
        if any(call.name == dispatch.DISPATCH for call in calls[name]):
            continue
        apart = ir.Module.create(kernel.location)
        copy = kernel.clone(ir.InsertionPoint(apart.body)).operation
        try:
            prepare(apart.operation)
            trials[name] = kernels.job_for(copy, fast), kernel.location
        except Error as error:
            refused[name] = error
    replies = kernel_cache.run_jobs([job for job, _ in trials.values()], cache)
    for (name, (_, location)), reply in zip(trials.items(), replies):
        if isinstance(reply, Error):
            # The config is rocfuse's own choice here, since one that was given has been checked.
            refused[name] = mlir.error_at(location, reply.message.removeprefix(UNSUITED))
        elif calls[name] and reply.facts and (need := kernels.beyond_plain_abi(reply.facts)):
            refused[name] = mlir.error_at(location, f"'{dispatch.HIP_EP_DISPATCH}' {need}")
    return refused


@contextmanager
def set_aside(module: ir.Operation, refused: dict[str, Error]) -> Iterator[None]:
    """Mark the refused kernels, and keep them out of the module so that they stay as they are."""
    calls, aside = kernels.dispatches_by_kernel(module), ir.Module.create(module.location)
    for kernel in dispatch.kernels_in(module):
        if (error := refused.get(dispatch.symbol(kernel))) is not None:
            for op in (kernel, *calls[dispatch.symbol(kernel)]):
                op.attributes[REFUSAL] = ir.StringAttr.get(error.message)
            aside.body.append(kernel)
    try:
        yield
    finally:
        for kernel in mlir.ops_in(aside.body):
            mlir.body_of(module).append(kernel)
