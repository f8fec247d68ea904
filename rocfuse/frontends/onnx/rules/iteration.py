"""Repeating a body, which `Loop` and `Scan` share. It is compiled once, or else unrolled."""

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import onnx

from rocfuse.dialects import control
from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.onnx.loading import dtype_of
from rocfuse.frontends.onnx.node import (
    Calls,
    Node,
    Outline,
    SubgraphCall,
    Unrolling,
    Value,
    as_tensor,
)
from rocfuse.frontends.symbols import TYPICAL_EXTENT
from rocfuse.frontends.vocabulary import folding
from rocfuse.frontends.vocabulary.functions import ControlOp, Function, live_tensors, recomputed
from rocfuse.frontends.vocabulary.operations import cast, expand, reshape, stack
from rocfuse.frontends.vocabulary.read_backs import ReadBack
from rocfuse.frontends.vocabulary.tensors import Tensor, constant, integers, placeholder
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.atoms import LARGEST, Symbol
from rocfuse.types.extents.symbolic import Symbolic, least, possibly, surely, typical

_FEW_TRIPS = 8
"""So few are unrolled: the trips then fuse with each other, and the host has nothing to do."""
MOST_UNROLLED = 1024
_MOST_OPS_TO_SPARE_WAITS = 2048
_KNOWN_TRIPS = f"a number of trips that is known when compiling, and at most {MOST_UNROLLED}"

Outputs = Generator[SubgraphCall | Outline, Any, list[Value] | None]
"""The last carried values and then the stacks, or None if the body's problems are reported."""


@dataclass(frozen=True)
class Iteration:
    body: onnx.GraphProto
    """It gives a condition if it `is_conditional`, the carried values, and then rows to stack."""
    is_conditional: bool
    wanted: Collection[int]
    """The numbers of the body's outputs that are needed."""
    carried: Sequence[Value]
    scanned: Sequence[Tensor]
    arguments: Callable[[Tensor, Sequence[Value], Sequence[Tensor]], list[Value]]
    """The body's arguments, from the trip's number, the carried values and the scanned ones."""

    @property
    def outputs(self) -> range:
        """The numbers of the body's outputs that are the node's too."""
        return range(self.is_conditional, len(self.body.output))

    @property
    def states(self) -> dict[int, Value]:
        """The first value of each carried output that is needed."""
        return {n: x for n, x in zip(self.outputs, self.carried) if n in self.wanted}

    @property
    def rows(self) -> list[int]:
        return [n for n in self.outputs[len(self.carried) :] if n in self.wanted]

    def trip(
        self, number: Tensor, carried: Sequence[Value], scanned: Sequence[Tensor]
    ) -> SubgraphCall:
        return SubgraphCall(self.body, self.arguments(number, carried, scanned), self.wanted)


def iterate(node: Node, iteration: Iteration, trips: int) -> Outputs:
    """Make `trips` trips, or fewer if the body ends the loop."""
    is_fixed = not isinstance(trips, Symbolic)
    has_sequence = any(isinstance(x, tuple) for x in iteration.states.values())
    if has_sequence or surely(trips <= (1 if iteration.is_conditional else _FEW_TRIPS)):
        if is_fixed and (outputs := (yield from _unrolled(iteration, trips))) is not None:
            return outputs
        require(not has_sequence, f"carries a sequence, so it needs {_KNOWN_TRIPS}")
    body = yield from _compiled(iteration, is_trial=is_fixed)
    if body is not None:
        trips, body = _with_known_trips(body, trips)
    if is_fixed and (body is None or _chooses_unrolling(node.unrolling, body, trips)):
        if (outputs := (yield from _unrolled(iteration, trips))) is not None:
            return outputs
        body = body or (yield from _compiled(iteration, is_trial=False))
    return None if body is None else _loop(node, iteration, body, trips)


# Compiling the body once


@dataclass(frozen=True)
class _Body:
    """The function's own arguments are the states, and last the trip's number."""

    function: Function
    """It gives the next value of each of those, and then the rows."""
    condition: Tensor | None
    changes_shapes: bool


def _compiled(iteration: Iteration, is_trial: bool) -> Generator[Outline, Any, _Body | None]:
    """An extent that a trip changes becomes a symbol of the body's own, and that starts again."""
    states = [*map(as_tensor, iteration.states.values()), integers(0)]
    names = [iteration.body.output[n].name for n in iteration.states]
    open_extents: list[dict[int, Symbol]] = [{} for _ in states]
    while True:
        function = yield Outline(
            iteration.body,
            iteration.wanted,
            partial(_trip, iteration),
            list(zip(states, open_extents)),
            iteration.scanned,
            may_fail=is_trial,
        )
        if function is None:
            return None
        is_settled = True
        for name, first, old, new, axes in zip(
            names, states, function.own, function.results, open_extents
        ):
            if not _can_follow(function, old, new, axes):
                change = f"changes '{name}' from {first.type} to {new.type}"
                require(is_trial, f"{change}, so it needs {_KNOWN_TRIPS}")
                return None
            for axis, (m, n) in enumerate(zip(old.shape, new.shape)):
                if axis not in axes and possibly(m != n):
                    usual = max(typical(n), TYPICAL_EXTENT)
                    axes[axis], is_settled = Symbol(f"{name}.{axis}", 0, usual, LARGEST), False
        if is_settled:
            *results, condition = function.results
            return _Body(replace(function, results=results), condition, any(open_extents))


def _trip(iteration: Iteration, node: Node) -> Calls:
    """`node` has the function's arguments for its inputs."""
    inputs, count = node.tensors(), len(iteration.states)
    states, number = dict(zip(iteration.states, inputs)), inputs[count]
    carried = [states.get(n) or placeholder() for n in iteration.outputs[: len(iteration.carried)]]
    outputs = yield replace(iteration.trip(number, carried, inputs[count + 1 :]), trip=number)
    condition = as_tensor(outputs[0]) if iteration.is_conditional else constant(True)
    require(condition.size == 1, f"needs one value for its condition, not {condition.type}")
    return [
        *(as_tensor(outputs[n]) for n in states),
        number + 1,
        *(as_tensor(outputs[n]) for n in iteration.rows),
        cast(reshape(condition, ()), DType.I64),
    ]


def _can_follow(function: Function, old: Tensor, new: Tensor, axes: Collection[int]) -> bool:
    """An axis that changes must not have been assumed to have one extent."""
    is_open = all(function.outside(old.shape[axis]) is None for axis in axes)
    return is_open and (old.rank, old.dtype) == (new.rank, new.dtype)


def _with_known_trips(body: _Body, trips: int) -> tuple[int, _Body]:
    """Drop a condition that follows from constants alone, as `i < 10` does."""
    function, condition = body.function, body.condition
    assert condition is not None
    if condition.known is not None:
        return trips if condition.known else least(trips, 1), replace(body, condition=None)
    following = dict(zip(function.own, function.results))
    needed = {condition}
    while more := {following[x] for x in live_tensors(needed, {}) if x in following} - needed:
        needed |= more
    values = {x: x.passed for x in function.own if x.passed and x.passed.known is not None}
    for count in range(1, 1 + (0 if body.changes_shapes else MOST_UNROLLED)):
        new = recomputed(needed, values)
        if new[condition].known is None:
            break
        if not new[condition].known or surely(trips <= count):
            return least(trips, count), replace(body, condition=None)
        values = {x: new[y] for x, y in following.items() if y in new}
    return trips, body


def _chooses_unrolling(unrolling: Unrolling, body: _Body, trips: int) -> bool:
    if body.condition is not None or trips > MOST_UNROLLED:
        return False
    is_chosen = unrolling.is_preferred or _is_better_unrolled(body, trips)
    unrolling.was_declined |= not is_chosen
    return is_chosen


def _is_better_unrolled(body: _Body, trips: int) -> bool:
    function = body.function
    if trips * len(function.origins) <= _MOST_OPS_TO_SPARE_WAITS and _waits_in_vain(function):
        return True
    folds = all(x.elements is not None for x in function.operands) and all(
        x.weights is None and surely(x.size <= folding.MOST_ELEMENTS)
        for x in live_tensors(function.results, function.origins)
    )
    # A bound between a growing extent and a symbol would be split between the two.
    return trips <= _FEW_TRIPS or folds or (body.changes_shapes and function.assumes)


def _waits_in_vain(function: Function) -> bool:
    """Whether it reads back only what follows from the trip's number, as for `x[i : i + 1]`."""
    read = [x.scalar for x in function.origins if isinstance(x, ReadBack)]
    unknown = {x for x in live_tensors(read, {}) if x.step is None and x.known is None}
    return unknown == {function.own[-1]}


def _loop(node: Node, iteration: Iteration, body: _Body, trips: int) -> list[Value]:
    function, count = body.function, len(iteration.states)
    conditions = [] if body.condition is None else [body.condition]
    rows = function.results[count + 1 :]
    others = [*function.results[:count], *rows, *conditions]
    if function.own[count] in live_tensors(others, function.origins):
        count += 1
    own, following = function.own[:count], function.results[:count]
    function = replace(function, own=own, results=[*following, *rows, *conditions])
    one_of = partial(node.read_backs.one_of, name=node.label)

    @cache
    def last(first: int, old: int, new: int) -> int:
        return first if old == new else one_of([first, new])

    @cache
    def of_row(extent: int) -> int:
        return one_of([0, extent]) if (found := function.outside(extent)) is None else found

    results = [
        Tensor(TensorType(tuple(map(last, first.shape, old.shape, new.shape)), new.dtype))
        for first, old, new in zip(function.operands, own, following)
    ]
    made = one_of([0, trips]) if conditions and rows else trips
    stacks = [Tensor(TensorType((made, *map(of_row, x.shape)), x.dtype)) for x in rows]
    settings = {"trips": trips, "carried": count, "conditional": bool(conditions)}
    node.scope.record([ControlOp(control.LOOP, [function], results + stacks, settings)], node.label)
    found = dict(zip(iteration.states, results)) | dict(zip(iteration.rows, stacks))
    return [found.get(n) or _no_rows(placeholder().type) for n in iteration.outputs]


# Unrolling


def _unrolled(iteration: Iteration, trips: int) -> Outputs:
    """None if the number of trips turns out to be unknown, or too large."""
    carried, rows = iteration.carried, list[list[Value]]()
    while len(rows) < trips:
        if rows and iteration.is_conditional:
            if (goes_on := as_tensor(rows[-1][0]).known) is None or goes_on.size != 1:
                return None
            if not goes_on.item():
                break
        if len(rows) == MOST_UNROLLED:
            return None
        rows.append((yield iteration.trip(integers(len(rows)), carried, iteration.scanned)))
        carried = [rows[-1][n] for n in iteration.outputs[: len(carried)]]
    numbers = iteration.outputs[len(carried) :]
    if rows:
        return [*carried, *(stack([as_tensor(row[n]) for row in rows], 0) for n in numbers)]
    # The types come from converting one trip, or failing that from the model.
    samples = [expand(x.like(0), (1, *x.shape[1:])) for x in iteration.scanned]
    trip = iteration.trip(integers(0), carried, samples)
    row = yield replace(trip, wanted=iteration.rows, may_fail=True, is_certain=False)
    types = {
        n: as_tensor(row[n]).type if row else _declared(iteration.body.output[n])
        for n in iteration.rows
    }
    return [*carried, *(_no_rows(types.get(n, placeholder().type)) for n in numbers)]


def _declared(output: onnx.ValueInfoProto) -> TensorType:
    """An open extent is 0, as in onnxruntime."""
    tensor = output.type.tensor_type
    require(tensor.elem_type, f"makes no trips, and the type of '{output.name}' is unknown")
    shape = tuple(max(d.dim_value, 0) for d in tensor.shape.dim)
    return TensorType(shape, dtype_of(tensor.elem_type))


def _no_rows(row: TensorType) -> Tensor:
    return expand(constant(0, row.dtype), (0, *row.shape))
