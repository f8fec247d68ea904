"""`--update-in-place`: outputs that become the next run's inputs turn into state."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from rocfuse import mlir
from rocfuse.dialects import dispatch, state
from rocfuse.dialects.builder import building_in, update_signature
from rocfuse.dialects.definition import Op
from rocfuse.dialects.graph import has_one_use
from rocfuse.dialects.interface import (
    graph_inputs,
    graph_outputs,
    keep_outputs,
    remove_broadcasting,
)
from rocfuse.dialects.ops.caches import STORE, UPDATE
from rocfuse.dialects.ops.views import pad_widths
from rocfuse.dialects.symbols import substitute_in
from rocfuse.mlir import ir
from rocfuse.passes.infra.base import Pass
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.assumptions import so_that
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import Condition, greatest, of, possibly, surely, symbols_in
from rocfuse.types.state import DEFAULT_CAPACITY


@dataclass(frozen=True)
class UpdateInPlace(Pass):
    """Keep outputs as the next run's inputs, and write only the new rows of a cache."""

    name = "update-in-place"

    outputs: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    """The input that each output becomes."""
    capacity: int = DEFAULT_CAPACITY
    """The most rows that a cache holds. Its length's range may allow fewer."""
    ranged: tuple[str, ...] = ()
    """The symbols whose ranges the user gave, which `capacity` does not limit."""
    functions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(self.outputs) != len(self.inputs) or self.capacity < 1:
            raise Error("state needs an input for each output, and a capacity of at least 1")
        for names in (self.outputs, self.inputs):
            for name in (name for name in names if names.count(name) > 1):
                raise Error(f"state names '{name}' twice")

    def rewrite(self, module: ir.Operation) -> None:
        for function in dispatch.chosen_functions(module, self.functions):
            pairs = state.take_request(function) | dict(zip(self.outputs, self.inputs))
            if pairs and not dispatch.is_body(function):
                whole = replace(self, outputs=tuple(pairs), inputs=tuple(pairs.values()))
                whole._narrow_symbols(function)
                whole._rewrite(function)

    @contextmanager
    def _read(self, function: ir.Operation) -> Iterator[list["_State"]]:
        inputs, outputs = graph_inputs(function), graph_outputs(function)
        for side, names, known in ("input", self.inputs, inputs), ("output", self.outputs, outputs):
            for name in (name for name in names if name not in known):
                raise Error(f"the model has no {side} '{name}'; it has {', '.join(known)}")
        with building_in(mlir.body_of(function)) as build:
            graph = RewriteGraph(mlir.body_of(function), build.context)
            graph.remove_dead_code()
            pairs = zip(self.inputs, self.outputs)
            yield [_State(graph, old, inputs[old], new, outputs[new]) for old, new in pairs]

    def _narrow_symbols(self, function: ir.Operation) -> None:
        """Each step changes types, so the next reads the function anew."""
        for step in (_State.total_as_sum, _State.growing, self._within_capacity):
            with self._read(function) as states:
                found = [step(x) for x in states if x.grows]
            if values := {name: x for own in found for name, x in own.items()}:
                substitute_in(function.parent, values)

    def _within_capacity(self, cache: "_State") -> Mapping[str, int]:
        if cache.length is None:
            return {}
        is_ranged = cache.length.name in self.ranged
        room = cache.length.most if is_ranged else min(cache.length.most, self.capacity)
        growth = [x for x in symbols_in(cache.growth) if of(x) == cache.growth]
        limited = (x for x in (cache.length, *growth) if x.name not in self.ranged)
        return {
            x.name: of(replace(x, typical=min(x.typical, max(room // 2, x.least)), most=room))
            for x in limited
            if x.least < room < x.most
        }

    def _rewrite(self, function: ir.Operation) -> None:
        with self._read(function) as states:
            _require_independent(states, function)
            states.sort(key=lambda x: x.old.arg_number)
            returned = [name for name in graph_outputs(function) if name not in self.outputs]
            returned += (x.output for x in states if x.writer is None and x.new != x.old)
            for each in states:
                each.rewrite()
            keep_outputs(function, returned)
            states[0].graph.remove_dead_code()
        update_signature(function)
        remove_broadcasting(function)  # a cache's batch cannot be repeated on the host


class _State:
    """An output and its input. Without a `writer`, `--commit-state` copies one to the other."""

    def __init__(
        self, graph: RewriteGraph, name: str, old: ir.Value, output: str, new: ir.Value
    ) -> None:
        self.graph, self.name, self.old, self.output, self.new = graph, name, old, output, new
        self.type, after = mlir.type_of(old), mlir.type_of(new)
        self.writer = _writer(graph, old, new)
        self.axis, self.growth = 0, 0
        self.length: Symbol | None = None
        if self.writer is not None:
            self.axis = self.writer["axis" if self.writer.name == UPDATE else "dim"] % after.rank
            self.growth = after.shape[self.axis] - self.type.shape[self.axis]
        self.grows = possibly(self.growth != 0)
        if self.type == after:
            return
        if self.writer is None:
            ways = "it must have that type too, or be the input with rows appended"
            raise self.error(f"is a {after}, but its input is a {self.type}: {ways}")
        extent = self.type.shape[self.axis]
        self.length = next((x for x in symbols_in(extent) if of(x) == extent), None)

    def error(self, complaint: str) -> Error:
        return Error(f"state '{self.output}' (input '{self.name}') {complaint}")

    def total_as_sum(self) -> Mapping[str, int]:
        """GroupQueryAttention pads its cache to a total that the model does not relate to it.

        A dynamic length is taken to reach that total, and any other to be at least as large.
        """
        assert self.writer is not None
        if self.writer.name != UPDATE:
            return {}
        past, rows = self.type.shape[self.axis], self.writer.types[1].shape[self.axis]
        totals = (x for x in symbols_in(self.growth) if x not in symbols_in(past + rows))
        end = past + self.growth
        sums = {x.name: past + rows for x in totals if end in (of(x), greatest(of(x), past))}
        return sums if sums and self.length else so_that(Condition(-self.growth)) or {}

    def growing(self) -> Mapping[str, int]:
        """Kernels may take the new length to be at least 1, so none needs a variant for 0."""
        is_settled = self.length is None or surely(self.growth >= 1)
        return {} if is_settled else so_that(Condition(self.growth - 1)) or {}

    def rewrite(self) -> None:
        fields = {"output": self.output}
        if self.length is not None:
            grows = {"axis": self.axis, "length": of(self.length), "growth": self.growth}
            state.declare(self.old, self.name, **fields, **grows)
            self._give_capacity(self.length)
        else:
            state.declare(self.old, self.name, **fields)
        if self.writer is not None:
            self._store_rows()

    def _give_capacity(self, length: Symbol) -> None:
        """The argument becomes the whole buffer. Its users get the rows that it holds."""
        users = [(use.owner.operation, use.operand_number) for use in self.old.uses]
        self.old.set_type(mlir.tensor_type(self.type.with_extent(self.axis, length.most)))
        for user, number in users:
            with ir.InsertionPoint(user), user.location:
                user.operands[number] = self._first(self.old, of(length))

    def _store_rows(self) -> None:
        """Earlier rewrites may have replaced the writer's operands, so they are read anew."""
        build, op, node = self.graph.build, self.writer, self.graph.node(self.new)
        assert op is not None and node is not None
        operands, extent = list(node.operation.operands), mlir.type_of(self.old).shape[self.axis]
        with self.graph.before(node):
            if op.name == UPDATE:
                rows, places = operands[2:4]
            else:
                rows = build.concat(operands[1:], self.axis)
                places = build.extents([self.type.shape[self.axis]], (1,) * self.type.rank)
            where = {"axis": self.axis, "circular": op.attributes.get("circular", False)}
            stored = build.op(STORE, rows, places, extent=extent, into=self.name, **where)
            new = self._first(state.stored(self.old, stored), op.result.shape[self.axis])
            if op.attributes.get("clears"):
                new = self._cleared(new, places, op.types[1].shape[self.axis])
            self.graph.replace(self.new, new)

    def _cleared(self, cache: ir.Value, places: ir.Value, count: int) -> ir.Value:
        """The buffer keeps the rows after the new ones, but what reads it now gets zeros there."""
        tensor, build = mlir.type_of(cache), self.graph.build
        extent = tensor.shape[self.axis]
        shape = [extent if axis == self.axis else 1 for axis in range(tensor.rank)]
        rows = build.reshape(build.iota(extent, start=-count), shape)
        is_kept = build.op("hip.less", rows, build.cast(places, DType.I64))
        return build.op("hip.where", is_kept, cache, build.scalar(0, tensor.dtype))

    def _first(self, buffer: ir.Value, count: int) -> ir.Value:
        """Unlike a slice, a pad has just this extent, though only the host knows that it fits."""
        shape, build = mlir.type_of(buffer).shape, self.graph.build
        widths = [0] * 2 * len(shape)
        widths[len(shape) + self.axis] = count - shape[self.axis]
        is_whole = count == shape[self.axis]
        return buffer if is_whole else build.op("hip.pad", buffer, build.integers(widths))


def _writer(graph: RewriteGraph, old: ir.Value, new: ir.Value) -> Op | None:
    """The op that makes `new` by writing rows into `old`, if it can do that in place.

    Appending spares the rows that others may read. An update does not, so it must be alone.
    """
    if (concat := graph.producer(new, "tensor.concat")) is not None:
        return concat if concat.inputs[0] == old and len(concat.inputs) > 1 else None
    if (update := graph.producer(new, UPDATE)) is None or not has_one_use(old):
        return None
    cache = update.inputs[0]
    if (pad := graph.producer(cache, "hip.pad")) is not None and has_one_use(cache):
        is_longer = _adds_zero_rows(graph, pad, update["axis"]) and not update["circular"]
        cache = pad.inputs[0] if is_longer else cache
    return update if cache == old else None


def _adds_zero_rows(graph: RewriteGraph, pad: Op, axis: int) -> bool:
    """Whether it shows just what a buffer has after its rows."""
    before, after = pad_widths(pad)
    fill = graph.number(pad.inputs[2]) if pad.has(2) else 0
    is_zero = pad["mode"] == "constant" and fill == 0 and math.copysign(1, fill) > 0
    return is_zero and surely(after.pop(axis) >= 0) and all(n == 0 for n in before + after)


def _require_independent(states: list[_State], function: ir.Operation) -> None:
    """The host must know each length before a run, and the size of each buffer for all runs."""
    lengths = {x.length: x.growth for x in states if x.length is not None}
    given = {s for x in graph_inputs(function).values() for s in mlir.type_of(x).symbols}
    for x in states:
        others = [n for axis, n in enumerate(x.type.shape) if x.length is None or axis != x.axis]
        for symbol in (s for s in symbols_in(*others) if s in lengths):
            raise x.error(f"has an axis of '{symbol.name}', which grows, but is not appended to")
        if x.length is None and x.grows:
            axis, extent = x.axis, x.type.shape[x.axis]
            needs = f"axis {axis} of its input must be a dynamic dimension, not {extent}"
            raise x.error(f"grows from run to run, so {needs}")
        if x.length is None:
            continue
        if not {*symbols_in(x.growth)} <= given - lengths.keys() or not surely(x.growth >= 1):
            raise x.error(f"grows by {x.growth}, but the other inputs' shapes must decide that")
        if possibly(x.growth != lengths[x.length]):
            other = f"another cache of the length '{x.length.name}' by {lengths[x.length]}"
            raise x.error(f"grows by {x.growth}, and {other}")
