"""Graphs with symbolic extents: building them, pinning them, and choosing values to run them at."""

import random

from support.graphs import graph

from rocfuse import mlir
from rocfuse.dialects.symbols import substitute_in
from rocfuse.dialects.syntax.printer import print_module
from rocfuse.dialects.syntax.reader import parse
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents import text
from rocfuse.types.extents.assumptions import so_that
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import Undecided, of
from rocfuse.types.extents.values import substitute

MOST = 2**20


def symbol(name, typical=16, least=0, most=MOST):
    return of(Symbol(name, least, typical, most))


def typed(spelling, *symbols):
    """From "b, n + 1, 8: f32"."""
    extents, dtype = spelling.split(":")
    known = {s.name: s for s in TensorType(symbols, DType.I1).symbols}
    shape = tuple(text.parse(x, known) for x in extents.split(",") if x.strip())
    return TensorType(shape, DType(dtype.strip()))


def settled(build, *extents):
    """`build(*extents)`, with their ranges narrowed until nothing that it asks is left open."""
    while True:
        try:
            return build(*extents)
        except Undecided as error:
            if (values := so_that(error.condition)) is None:
                raise
            extents = [substitute(n, values) for n in extents]


def symbolic_graph(body, *inputs, **symbols):
    """The inputs are spelled as for `typed`."""
    return graph(body, *(typed(x, *symbols.values()) for x in inputs))


def pinned(module, values):
    """A copy, by way of the text, with these values for its symbols."""
    copy = parse(print_module(module), "pinned.mlir", mlir.new_context())
    substitute_in(copy.operation, values)
    return copy


def values_for(symbols, seed, mixtures=3):
    """The typical ones, the least, ones, each symbol at its least, and mixtures of small ones."""
    draw = random.Random(seed).choice
    wishes = [{s: s.typical for s in symbols}, dict.fromkeys(symbols, 0), dict.fromkeys(symbols, 1)]
    wishes += [{s: 0 if s == empty else min(s.typical, 5) for s in symbols} for empty in symbols]
    for _ in range(mixtures):
        wishes.append({s: draw((1, 2, 3, 8, s.least + 1, s.typical + 1)) for s in symbols})
    clamped = ({s.name: min(max(n, s.least), s.most) for s, n in x.items()} for x in wishes)
    return list({repr(values): values for values in clamped}.values())
