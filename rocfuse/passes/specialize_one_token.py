"""`--specialize-one-token`: a decoder's kernels for the runs that it spends its time on.

Each dynamic kernel gets a first variant with the batch and the sequence fixed at 1. There a norm
is recomputed by the products that read it, as the planner has it for fixed shapes.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects import dispatch, host, state
from rocfuse.dialects.builder import Builder, update_signature
from rocfuse.dialects.graph import RESHAPES
from rocfuse.dialects.ops import attention
from rocfuse.dialects.symbols import substitute_in, symbols_of
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.analysis.pairs import MATMULS
from rocfuse.lowering.analysis.prologue import prologue_of, takes_prologue
from rocfuse.mlir import ir
from rocfuse.passes.infra import kernels
from rocfuse.passes.infra.base import Pass
from rocfuse.types.extents.symbolic import of, possibly, symbols_in


@dataclass(eq=False)
class _Variant:
    call: ir.Operation
    guard: tuple[int, ...]
    kernel: ir.Operation | None
    """This is None if nothing reads the dispatch's results under the guard."""
    inputs: list[ir.Value]


@dataclass(frozen=True)
class SpecializeOneToken(Pass):
    """Give the kernels of a decoder with dynamic dimensions a variant for one token."""

    name = "specialize-one-token"

    recompute: bool = True
    """Whether to move norms into the products that read them."""

    def rewrite(self, module: ir.Operation) -> None:
        self.run_and_explain(module, {})

    def run_and_explain(self, module: ir.Module | ir.Operation, origins: kernels.Origins) -> None:
        """Do what `run` does, and keep `origins` true of the dispatches that are replaced."""
        operation = module.operation
        functions = dispatch.functions_in(operation)
        taken = set(map(dispatch.symbol, functions))
        with operation.context, operation.location:
            for calls in _calls_by_function(operation):
                variants = _variants(calls, taken)
                for variant in variants.values() if self.recompute else ():
                    _recompute(variant, variants)
                # The last comes first, as it may name the results of the others.
                for variant in reversed(variants.values()):
                    _attach(variant, origins)


_Calls = list[tuple[ir.Operation, ir.Operation]]
"""Dispatches in order, each with the kernel that it alone launches."""


def _calls_by_function(module: ir.Operation) -> Iterable[_Calls]:
    dispatches = kernels.dispatches_by_kernel(module)
    free = {
        name: kernel
        for kernel in dispatch.kernels_in(module)
        if len(dispatches[name := dispatch.symbol(kernel)]) == 1
        and dispatch.PERF_CONFIG not in kernel.attributes
    }
    for function in (x for x in dispatch.functions_in(module) if not dispatch.is_kernel(x)):
        ours = (op for op in mlir.own_ops(function) if op.name == dispatch.DISPATCH)
        plain = (op for op in ours if len(op.results) and dispatch.VARIANTS not in op.attributes)
        yield [(op, free[dispatch.callee(op)]) for op in plain if dispatch.callee(op) in free]


def _variants(calls: _Calls, taken: set[str]) -> dict[ir.Value, _Variant]:
    """Insert the kernels, and give them by the first result of their dispatch."""
    ones, variants = dict.fromkeys(_counts_of_tokens(calls), 1), {}
    for call, kernel in calls if ones else ():
        if used := [of(symbol) for symbol in symbols_of(kernel) if symbol.name in ones]:
            clone = dispatch.clone_kernel(kernel, f"{dispatch.symbol(kernel)}_one", taken)
            substitute_in(clone, ones)
            guard = tuple(x for n in used for x in (1 - n, n - 1) if possibly(x < 0))
            variants[call.results[0]] = _Variant(call, guard, clone, dispatch.inputs_of(call))
    return variants


def _counts_of_tokens(calls: _Calls) -> list[str]:
    """The symbols for the batch and the queries of attention that has other keys than its queries.

    Attention with no projection is no decoder, and its own variants serve it.
    """
    ops = [(kernel, op.name) for _, kernel in calls for op in mlir.own_ops(kernel)]
    has_projections = any(name in MATMULS for _, name in ops)
    for kernel in (kernel for kernel, name in ops if name == attention.NAME and has_projections):
        with mlir.located(kernel.location):
            anchor = KernelGraph.of(kernel).contraction
        if anchor is None or anchor.op.name != attention.NAME:
            continue
        q, k = anchor.op.types[:2]
        symbols = symbols_in(q.shape[0], q.shape[2])
        ones = {symbol.name: 1 for symbol in symbols if symbol.least <= 1 <= symbol.most}
        if q.at(ones).shape[::2] == (1, 1) and possibly(k.at(ones).shape[2] > 1):
            return list(ones)
    return []


def _recompute(row: _Variant, variants: Mapping[ir.Value, _Variant]) -> None:
    """Move the reduction of `row` into its readers, if all of them can take it."""
    assert row.kernel is not None
    graph = KernelGraph.of(row.kernel)
    if graph.contraction or graph.lengths or not graph.reductions:
        return
    users = _users(list(row.call.results))
    found = (variants.get(user.results[0]) if len(user.results) else None for user in users)
    readers = dict.fromkeys(x if x and _may_take(x, row) else None for x in found)
    if not readers or None in readers:
        return
    joined = {reader: _joined(row, reader) for reader in readers if reader}
    if all(prologue_of(KernelGraph.of(kernel)) for kernel, _ in joined.values()):
        replaced = [x.kernel for x in (row, *joined)]
        row.kernel = None
        for reader, form in joined.items():
            reader.kernel, reader.inputs = form
    else:
        replaced = [kernel for kernel, _ in joined.values()]
    for kernel in filter(None, replaced):
        kernel.erase()


def _users(values: list[ir.Value]) -> list[ir.Operation]:
    """The ops that read these values, or reshapes of them."""
    users = []
    for value in values:
        for user in (use.owner.operation for use in value.uses):
            if user.name in RESHAPES:
                values.append(user.result)
            else:
                users.append(user)
    return users


def _may_take(product: _Variant, row: _Variant) -> bool:
    if product.kernel is None or set(product.guard) != set(row.guard):
        return False
    graph = KernelGraph.of(product.kernel)
    return bool(graph.contraction and takes_prologue(graph.contraction.op)) and not graph.reductions


def _joined(row: _Variant, product: _Variant) -> tuple[ir.Operation, list[ir.Value]]:
    """A kernel that computes the results of `row` in place of reading them, and its inputs."""
    assert row.kernel is not None
    assert product.kernel is not None
    joined, spare = (x.clone(ir.InsertionPoint(x)).operation for x in (product.kernel, row.kernel))
    block, inner, inputs = mlir.body_of(joined), mlir.body_of(spare), list(product.inputs)
    lengths = state.marks_of(joined, state.LENGTH)
    for argument, given in zip(inner.arguments, row.inputs):
        if given not in inputs:
            inputs.append(given)
            block.add_argument(argument.type, joined.location)
        argument.replace_all_uses_with(block.arguments[inputs.index(given)])
    start, (*ops, terminator) = mlir.ops_in(block)[0], mlir.ops_in(inner)
    for op in ops:
        op.move_before(start)
    computed = dict(zip(row.call.results, terminator.operands))
    for number in reversed(range(len(inputs))):
        if (value := computed.get(host.storage_of(inputs[number]))) is not None:
            argument = block.arguments[number]
            with ir.InsertionPoint(start), joined.location:
                value = Builder(None).reshape(value, mlir.type_of(argument).shape)
            argument.replace_all_uses_with(value)
            block.erase_argument(number)
            del inputs[number]
    spare.erase()
    if lengths:  # the marks go by the arguments' numbers
        del joined.attributes["arg_attrs"]
    for argument, name in lengths.items():
        state.mark(argument, {state.LENGTH: name})
    update_signature(joined)
    return joined, inputs


def _attach(variant: _Variant, origins: kernels.Origins) -> None:
    call, usual = variant.call, dispatch.inputs_of(variant.call)
    entry = {"guard": kernels.expressions(variant.guard)}
    if variant.kernel is not None:
        entry["kernel"] = ir.FlatSymbolRefAttr.get(dispatch.symbol(variant.kernel))
    if variant.inputs != usual:
        inputs = [*usual, *(x for x in variant.inputs if x not in usual)]
        call = kernels.with_more_inputs(call, inputs[len(usual) :], origins)
        call.attributes[dispatch.TAKES] = ir.DenseI64ArrayAttr.get([*range(len(usual))])
        entry[dispatch.TAKES] = ir.DenseI64ArrayAttr.get([*map(inputs.index, variant.inputs)])
    call.attributes[dispatch.VARIANTS] = ir.ArrayAttr.get([ir.DictAttr.get(entry)])
    call.attributes[dispatch.ONE_TOKEN] = ir.UnitAttr.get()
