"""`--commit-state`: kernels load the lengths of caches, and a run's last launch advances them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rocfuse import mlir
from rocfuse.dialects import constants, dispatch, state, table
from rocfuse.dialects.builder import Builder, building_in, update_signature
from rocfuse.dialects.interface import graph_inputs, graph_outputs, keep_outputs
from rocfuse.dialects.ops.caches import STORE
from rocfuse.dialects.symbols import symbols_of
from rocfuse.explain.records import Origin
from rocfuse.mlir import ir
from rocfuse.passes.fusion.by_cost.state import MOST_BUFFERS
from rocfuse.passes.infra import leftovers
from rocfuse.passes.infra.base import DEFAULT_ARCH, Pass
from rocfuse.passes.infra.kernels import Origins, with_more_inputs
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import architecture
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.symbolic import possibly, symbols_in
from rocfuse.types.state import FAILED, length_buffer

_WORD = TensorType((), DType.I64)


class _Change(NamedTuple):
    buffer: ir.Value
    new: ir.Value | None
    """The value to copy. Without one, the buffer is a length, and becomes `length`."""
    length: int = 0


@dataclass(frozen=True)
class CommitState(Pass):
    """Pass kernels the lengths of caches, and advance the state when a run ends well."""

    name = "commit-state"

    arch: str = DEFAULT_ARCH
    functions: tuple[str, ...] = ()

    def rewrite(self, module: ir.Operation) -> leftovers.Leftovers:
        return self._apply(module, {})

    def run_and_explain(self, module: ir.Module, origins: Origins) -> None:
        """Do what `run` does, and keep `origins` true of the dispatches that it makes."""
        with module.context, module.operation.location:
            leftovers.warn(self.name, self._apply(module.operation, origins))

    def _apply(self, module: ir.Operation, origins: Origins) -> leftovers.Leftovers:
        left = []
        for function in dispatch.chosen_functions(module, self.functions):
            if not state.declared_in(function) or _is_committed(function):
                continue
            if unfused := list(leftovers.computing_ops(function)):
                left += [
                    leftovers.refusal(op, "is in no kernel; run --fuse first") for op in unfused
                ]
            else:
                self._commit(function, origins)
        return left

    def _commit(self, function: ir.Operation, origins: Origins) -> None:
        declared, outputs = state.declared_in(function), graph_outputs(function)
        grown = {
            symbol.name: fields["length"] + fields["growth"]
            for fields in declared.values()
            for symbol in symbols_in(fields["length"])
        }
        lengths = {name: _add_word(function, length_buffer(name)) for name in grown}
        copied = {x: own["output"] for x, own in declared.items() if own["output"] in outputs}
        changes = [_Change(x, outputs[name]) for x, name in copied.items()]
        changes += (_Change(lengths[name], None, length) for name, length in grown.items())
        if not changes:
            return
        failed = _add_word(function, FAILED)
        with building_in(mlir.body_of(function)) as build:
            for group in _groups(changes):
                origins[self._dispatch(function, build, failed, group)] = Origin((), ())
        keep_outputs(function, [name for name in outputs if name not in copied.values()])
        _pass_lengths(function, lengths, origins)
        _have_faults_set_failed(function)

    def _dispatch(
        self, function: ir.Operation, build: Builder, failed: ir.Value, changes: Sequence[_Change]
    ) -> ir.Value:
        inputs = [failed, *(x.new for x in changes if x.new is not None)]
        kernel = _new_kernel(function, inputs, architecture(self.arch).name)
        with ir.InsertionPoint(mlir.body_of(kernel)), function.location:
            _fill(mlir.body_of(kernel).arguments, changes)
        update_signature(kernel)
        types = list(kernel.attributes["function_type"].value.results)
        attributes = {
            "kernel": ir.FlatSymbolRefAttr.get(dispatch.symbol(kernel)),
            "kernel_binary": ir.StringAttr.get(""),
            **dict.fromkeys(("grid_size", "block_size"), mlir.i64(0)),
            state.COMMITS: ir.UnitAttr.get(),
        }
        with ir.InsertionPoint(mlir.ops_in(mlir.body_of(function))[-1]), function.location:
            operands = [build.context, *inputs, *map(constants.empty, types)]
            op = ir.Operation.create(dispatch.DISPATCH, types, operands, attributes)
            for change, result in zip(changes, op.results):
                state.stored(change.buffer, result)
        return op.results[0]


def _is_committed(function: ir.Operation) -> bool:
    return any(not fields["output"] for fields in state.declared_in(function).values())


def _add_word(function: ir.Operation, name: str) -> ir.Value:
    if name in (*graph_inputs(function), *graph_outputs(function)):
        raise Error(f"a model with state cannot have an input or output named '{name}'")
    word = mlir.body_of(function).add_argument(mlir.tensor_type(_WORD), function.location)
    state.declare(word, name)
    update_signature(function)
    return word


def _groups(changes: Sequence[_Change]) -> list[list[_Change]]:
    """Changes of one size share a kernel. One thread then reads each length and writes it."""
    by_size = defaultdict(list)
    for change in changes:
        if possibly((size := mlir.type_of(change.buffer).size) != 0):
            by_size[size].append(change)
    most = (MOST_BUFFERS - 1) // 2
    return [own[n : n + most] for own in by_size.values() for n in range(0, len(own), most)]


def _new_kernel(caller: ir.Operation, inputs: Sequence[ir.Value], arch: str) -> ir.Operation:
    taken = set(map(dispatch.symbol, dispatch.functions_in(caller.parent)))
    name = next(x for n in range(len(taken) + 1) if (x := f"commit_{n}") not in taken)
    attributes = {
        "sym_name": ir.StringAttr.get(name),
        dispatch.ARCH: ir.StringAttr.get(arch),
        dispatch.KERNEL: ir.UnitAttr.get(),
    }
    with ir.InsertionPoint(caller), caller.location:
        kernel = ir.Operation.create("func.func", attributes=attributes, regions=1)
        kernel.regions[0].blocks.append(*(x.type for x in inputs))
    return kernel


def _fill(arguments: Sequence[ir.Value], changes: Sequence[_Change]) -> None:
    """Each buffer is seen as a cache of one row. A failed run's row lands past its end."""
    build = Builder(mlir.create("ub.poison", (), ir.Type.parse(table.CONTEXT_TYPE)))
    failed, *values = arguments
    place, results = build.reshape(failed, (1, 1)), []
    for change in changes:
        new = build.extents([change.length], ()) if change.new is None else values.pop(0)
        row = build.reshape(new, (1, mlir.type_of(new).size))
        results.append(build.op(STORE, row, place, axis=0, extent=1))
    mlir.create("func.return", results)


def _kernels_beside(function: ir.Operation) -> dict[str, ir.Operation]:
    return {dispatch.symbol(x): x for x in dispatch.kernels_in(function.parent)}


def _pass_lengths(
    function: ir.Operation, lengths: Mapping[str, ir.Value], origins: Origins
) -> None:
    kernels, loaded = _kernels_beside(function), dict[str, list[str]]()
    for op in filter(dispatch.is_dispatch, mlir.own_ops(function)):
        if (name := dispatch.callee(op)) not in loaded and name in kernels:
            loaded[name] = [x.name for x in symbols_of(kernels[name]) if x.name in lengths]
            for symbol in loaded[name]:
                word = mlir.body_of(kernels[name]).add_argument(lengths[symbol].type, op.location)
                state.mark(word, {state.LENGTH: ir.StringAttr.get(symbol)})
            update_signature(kernels[name])
        if words := [lengths[symbol] for symbol in loaded.get(name, ())]:
            with_more_inputs(op, words, origins)


def _have_faults_set_failed(function: ir.Operation) -> None:
    kernels = _kernels_beside(function)
    for each in dispatch.chosen_functions(function.parent, [dispatch.symbol(function)]):
        for op in mlir.own_ops(each):
            if dispatch.is_dispatch(op) and dispatch.checks_of(op):
                kernels[dispatch.callee(op)].attributes[state.SETS_FAILED] = ir.UnitAttr.get()
