"""A module's kernels and their dispatches, as the lowering passes see them."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from rocfuse import mlir
from rocfuse.dialects import dispatch, state
from rocfuse.explain.records import Origin
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.backends import backend_for
from rocfuse.lowering.codegen import kernel_cache
from rocfuse.lowering.codegen.jobs import Compiled, Job
from rocfuse.lowering.lower import Facts, architecture_of, config_of
from rocfuse.mlir import ir
from rocfuse.storage.cache import Cache
from rocfuse.support.choices import NUMERICS, require_choice
from rocfuse.support.errors import Error
from rocfuse.support.progress import Progress, silent
from rocfuse.targets.architectures import architecture
from rocfuse.types.extents.symbolic import Symbolic, possibly

Origins = dict[ir.Value, Origin]
"""The source ops of each dispatch, by its first result."""
FOLLOW_UP = "fixup_"
"""The prefix of a dispatch's attributes that describe its second kernel."""


def is_fast(numerics: str) -> bool:
    require_choice("numerics", numerics, NUMERICS)
    return numerics == "fast"


class VariantCall:
    """One of a dispatch's `variants`, which has a kernel and a launch just as the dispatch does."""

    def __init__(self, op: ir.Operation, number: int) -> None:
        self._op, self._number = op, number
        self.name, self.location, self.attributes = op.name, op.location, self

    def __contains__(self, name: str) -> bool:
        return name in self._op.attributes[dispatch.VARIANTS][self._number]

    def __getitem__(self, name: str) -> ir.Attribute:
        return self._op.attributes[dispatch.VARIANTS][self._number][name]

    def __setitem__(self, name: str, value: ir.Attribute) -> None:
        listed = list(self._op.attributes[dispatch.VARIANTS])
        known = {entry.name: entry.attr for entry in listed[self._number]}
        listed[self._number] = ir.DictAttr.get(known | {name: value})
        self._op.attributes[dispatch.VARIANTS] = ir.ArrayAttr.get(listed)


Call: TypeAlias = ir.Operation | VariantCall


def dispatches_by_kernel(module: ir.Operation) -> dict[str, list[Call]]:
    found = defaultdict(list)

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "builtin.module" and op != module:
            return ir.WalkResult.SKIP  # its symbols are its own
        if dispatch.is_dispatch(op):
            *others, _ = dispatch.choices(op)
            found[dispatch.callee(op)].append(op)
            for number, (name, _) in enumerate(others):
                if name is not None:
                    found[name].append(VariantCall(op, number))
        return ir.WalkResult.ADVANCE

    module.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def with_more_inputs(
    op: ir.Operation, inputs: Sequence[ir.Value], origins: Origins
) -> ir.Operation:
    """The bindings cannot add an operand, so the dispatch is made anew."""
    operands, outs = list(op.operands), len(op.results)
    operands[-outs:-outs] = inputs
    with ir.InsertionPoint(op), op.location:
        new = ir.Operation.create(op.name, op.results.types, operands, dict(op.attributes.items()))
    origins[new.results[0]] = origins.pop(op.results[0], Origin((), ()))
    for old, result in zip(op.results, new.results):
        old.replace_all_uses_with(result)
    op.erase()
    return new


def retarget(module: ir.Operation, arch: str | None, default: str) -> None:
    """`arch`, if given, replaces each kernel's own. `default` is for those that have none."""
    target = architecture(default if arch is None else arch)
    for kernel in dispatch.kernels_in(module):
        if arch is not None or dispatch.ARCH not in kernel.attributes:
            kernel.attributes[dispatch.ARCH] = ir.StringAttr.get(target.name)
    for op in mlir.ops_in(mlir.body_of(module)):
        if arch is not None and op.name == "gpu.module" and dispatch.ARCH in op.attributes:
            with mlir.located(op.location):
                if (lowered_for := architecture_of(op).name) != target.name:
                    raise Error(
                        f"the kernel is already lowered for {lowered_for}, not {target.name}"
                    )


def merge_identical(module: ir.Operation) -> None:
    """Point the dispatches of equal kernels at the first of them."""
    dispatches = dispatches_by_kernel(module)
    first: dict[Hashable, str] = {}
    for kernel in dispatch.kernels_in(module):
        name = dispatch.symbol(kernel)
        form = config_of(kernel), architecture_of(kernel).name, dispatch.NARROW in kernel.attributes
        graph = KernelGraph.of(kernel)
        key = (graph.signature(), graph.checks, form, state.SETS_FAILED in kernel.attributes)
        kept = first.setdefault(key, name) if dispatches[name] else name
        if kept != name:
            for op in dispatches[name]:
                op.attributes["kernel"] = ir.FlatSymbolRefAttr.get(kept)
            kernel.erase()


def expressions(extents: Sequence[int]) -> ir.Attribute:
    return ir.StringAttr.get(", ".join(map(repr, extents)))


def _count(number: int) -> ir.Attribute:
    return expressions([number]) if isinstance(number, Symbolic) else mlir.i64(number)


def beyond_plain_abi(facts: Facts) -> str | None:
    """Say what the kernel needs that hip-ep's dispatch cannot give."""
    if facts.dynamic_lds_bytes:
        return "cannot ask for dynamic LDS"
    return "cannot pass symbolic extents" if facts.scalars else None


def set_launch(dispatches: Sequence[Call], facts: Facts, prefix: str = "") -> None:
    """`prefix` is `FOLLOW_UP` for the second kernel of a dispatch that has two."""
    partials = facts.workspace.partials
    optional = {
        f"{prefix}dynamic_lds_bytes": facts.dynamic_lds_bytes,
        "workspace_bytes": partials.bytes if partials else 0,
        "flag_bytes": facts.workspace.flags * 4,
        "launches": 0 if facts.workspace.launches == 1 else facts.workspace.launches,
    }
    for op in dispatches:
        if op.name == dispatch.HIP_EP_DISPATCH and (complaint := beyond_plain_abi(facts)):
            raise mlir.error_at(op.location, f"'{op.name}' {complaint}")
        op.attributes[f"{prefix}kernel"] = ir.FlatSymbolRefAttr.get(facts.name)
        op.attributes[f"{prefix}grid_size"] = _count(facts.grid)
        op.attributes[f"{prefix}block_size"] = mlir.i64(facts.block)
        if facts.cooperative:
            op.attributes["cooperative"] = ir.UnitAttr.get()
        for name, size in optional.items():
            if possibly(size != 0):
                op.attributes[name] = _count(size)
        for name, extents in (("scalars", facts.scalars), ("narrow_guard", facts.guard)):
            if extents:
                op.attributes[prefix + name] = expressions(extents)


def source_of(kernel: ir.Operation) -> str:
    return str(kernel.get_asm(print_generic_op_form=True, use_local_scope=True))


def job_for(kernel: ir.Operation, fast: bool, assembly: bool = False) -> Job:
    with mlir.located(kernel.location):
        target = architecture_of(kernel)
        if not re.fullmatch(backend_for(target).kernel_names, dispatch.symbol(kernel), re.ASCII):
            raise Error(f"{dispatch.symbol(kernel)!r} cannot name a kernel on {target.name}")
    return Job(source_of(kernel), target.name, fast, assembly)


def compile_all(
    kernels: Sequence[ir.Operation],
    *,
    fast: bool,
    assembly: bool = False,
    cache: Cache | None = None,
    progress: Progress = silent,
) -> list[Compiled]:
    """Each of `kernels` is a kernel function, or the `gpu.module` that it was lowered to."""
    jobs = [job_for(kernel, fast, assembly) for kernel in kernels]
    compiled = []
    for kernel, reply in zip(kernels, kernel_cache.run_jobs(jobs, cache, progress)):
        if isinstance(reply, Error):
            message = f"cannot compile kernel '{dispatch.symbol(kernel)}': {reply.message}"
            raise mlir.error_at(kernel.location, message)
        compiled.append(reply)
    return compiled
