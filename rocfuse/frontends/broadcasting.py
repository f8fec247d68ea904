"""Finding the inputs' open extents that may be 1 in a run, and are then broadcast.

Adding [m, 4] to [n, 4] makes m and n one symbol, so that kernels pay nothing for the choice. A run
in which only one of them is 1 repeats that input before it starts. That is right only if no op
can tell the copies from the one element, as a sum along the axis could. To find out, the model is
imported once more, with each such name as a *stand-in*: a symbol that is either 1 or the merged
extent. Broadcasting two stand-ins gives a third, which is 1 only if both are.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import count

from rocfuse import mlir
from rocfuse.dialects import constants, table
from rocfuse.dialects.definition import Kind, Op
from rocfuse.dialects.interface import graph_inputs
from rocfuse.dialects.ops.rules import Unbroadcastable, Unequal, joining
from rocfuse.dialects.symbols import symbols_of
from rocfuse.elements.index import ZERO, Var
from rocfuse.elements.position import Position
from rocfuse.elements.site import Read, Site
from rocfuse.elements.terms import Load, Term
from rocfuse.frontends.conditions import relying_on
from rocfuse.frontends.symbols import Symbols, Unproved
from rocfuse.mlir import ir
from rocfuse.runtime.format.manifest import Broadcasting
from rocfuse.support.errors import Error
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import Undecided, bounds, of, symbols_in, typical

Import = Callable[[Symbols], AbstractContextManager[ir.Operation]]
"""Imports the model with those symbols, and lends its function."""

_TRACED = (Kind.POINTWISE, Kind.VIEW, Kind.WINDOW, Kind.REDUCTION, Kind.CONTRACTION)
"""The kinds of op whose element rules show all that they read."""


def find_broadcasting(symbols: Symbols, imported: Import) -> Broadcasting | None:
    """`symbols` are settled. A name that the model needs at its full extent is given up."""
    extents = symbols.broadcast_names()
    while extents:
        stand_ins = _StandIns(extents)
        try:
            trial = imported(symbols.trial(stand_ins.own))
            with joining(stand_ins.joined), relying_on(symbols.conditions), trial as function:
                return _broadcasting(function, stand_ins)
        except Unproved as unproved:
            if not (groups := stand_ins.groups(_in_the_way(unproved.error))):
                return None
            smallest = min(groups, key=len)
            del extents[list(extents)[min(smallest)]]
        except Error:
            return None
    return None


def _in_the_way(error: Undecided | Unequal) -> list[Symbol]:
    if isinstance(error, Undecided):
        return symbols_in(error.condition.slack)
    # A stand-in can be broadcast to a full extent, so it is the target that must give way.
    return (
        symbols_in(error.a) if isinstance(error, Unbroadcastable) else symbols_in(error.a, error.b)
    )


class _StandIns:
    def __init__(self, extents: dict[str, int]) -> None:
        self._extents = list(extents.values())
        self._groups: dict[int, frozenset[int]] = {}
        """The numbers of the names that each stand-in joins."""
        self.own = {name: self._of(frozenset([n])) for n, name in enumerate(extents)}

    def __contains__(self, extent: int) -> bool:
        return extent in self._groups

    def groups(self, symbols: Iterable[Symbol]) -> list[frozenset[int]]:
        return [self._groups[of(symbol)] for symbol in symbols if of(symbol) in self]

    def joined(self, a: int, b: int) -> int | None:
        """The settled import has shown that extents which meet are equal, unless one is 1."""
        if a in self and b in self:
            return self._of(self._groups[a] | self._groups[b])
        return b if a in self else a if b in self else None

    def _of(self, group: frozenset[int]) -> int:
        extent = self._extents[min(group)]
        low, high = bounds(extent)
        name = "rocfuse.either." + ".".join(map(str, sorted(group)))
        stand_in = of(Symbol(name, min(low, 1), typical(extent), max(high, 2)))
        self._groups[stand_in] = group
        return stand_in


def _broadcasting(function: ir.Operation, stand_ins: _StandIns) -> Broadcasting | None:
    inputs = {name: mlir.describe(x.type) for name, x in graph_inputs(function).items()}
    shapes = {name: tensor.shape for name, tensor in inputs.items() if tensor}
    axes = tuple(
        tuple((name, n) for name, shape in shapes.items() for n, x in enumerate(shape) if x == own)
        for own in stand_ins.own.values()
    )
    ops = mlir.ops_in(mlir.body_of(function))
    needs = set(stand_ins.groups(symbol for op in ops for symbol in _observed(op, stand_ins)))
    if all(frozenset([n]) in needs for n in range(len(axes))):
        return None
    return Broadcasting(axes, tuple(sorted(tuple(sorted(group)) for group in needs)))


def _observed(operation: ir.Operation, stand_ins: _StandIns) -> list[Symbol]:
    """The symbols that the op would notice being 1. Without a row, that is all of them."""
    if operation.name in (*constants.EMPTY_OPS, constants.EXTENTS):
        return []
    tensors = filter(None, (mlir.describe(x.type) for x in operation.operands))
    own = [*symbols_of(operation), *(symbol for tensor in tensors for symbol in tensor.symbols)]
    sources = filter(None, map(mlir.defining_op, operation.operands))
    numbers = [s for x in sources if x.name == constants.EXTENTS for s in symbols_of(x)]
    op = table.try_view(operation) if stand_ins.groups(own) else None
    if op is None or op.kind not in _TRACED:
        return own + numbers
    if op.name == "hip.expand" or op.definition.is_reshape:  # the result's type has its shape
        source = mlir.defining_op(op.inputs[0])
        numbers = symbols_of(source) if source and source.name == constants.EXTENTS else []
    extents = [n for tensor in (*op.types, *op.result_types) for n in tensor.shape]
    computed = [n for n in extents if n not in stand_ins]
    attributes = [x for x in op.attributes.values() if not isinstance(x, str | tuple)]
    return numbers + symbols_in(*computed, *attributes, *_told_apart(op, stand_ins))


def _told_apart(op: Op, stand_ins: _StandIns) -> Iterator[int]:
    """The axes along which the element rule does more than read at the result's own place."""
    for number, result in enumerate(op.result_types):
        places = [Var(f"axis{n}", extent) for n, extent in enumerate(result.shape)]
        at = Position.at(result.shape, (var.index for var in places))
        reads, term = _traced(op, Site(at, number, (), count()))
        used = set(term.variables)
        for read in reads:
            used.update(var for condition in read.mask for var in condition.variables)
            for extent, index in zip(read.position.shape, read.position.axes):
                if extent not in stand_ins or index not in at.axes or index == ZERO:
                    used.update(index.variables)
                    yield extent
        yield from (var.extent for var in places if var in used)


def _traced(op: Op, site: Site) -> tuple[list[Read], Term]:
    """The rule is sent terms without variables, so any in its own term are the rule's doing."""
    rule, reads = op.definition.element(op, site), []
    try:
        reads.append(next(rule))
        while True:
            number = reads[-1].input
            reads.append(rule.send(Load(op.types[number].dtype, number, ZERO)))
    except StopIteration as finished:
        return reads, finished.value
