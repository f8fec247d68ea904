"""What a kernel's offsets say about how its buffers are best walked."""

import math
from collections.abc import Iterable

from rocfuse.elements.index import DivMod, Index, Var
from rocfuse.elements.terms import Load, Term, terms_under
from rocfuse.lowering.analysis.formulas import Formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.lanes import at_lane, lane_variable
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.types.extents.symbolic import least, possibly, typical

_SHARE_OF_THE_CACHE = 1 / 32
"""This is small because a model has dozens of large weights, which share the cache."""


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def power_of_two_below(number: int) -> int:
    """The largest power of two that is at most `number`, or 1."""
    return 1 << max(number, 1).bit_length() - 1


def power_of_two_above(number: int) -> int:
    return 1 << (max(number, 1) - 1).bit_length()


def largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if number % n == 0)


def runs_along(offset: Index, var: Var) -> bool:
    """Whether neighbouring values of `var` are mostly neighbours in memory."""
    return any(
        factor == 1
        and (
            atom == var
            or (isinstance(atom, DivMod) and atom.divisor == 1 and runs_along(atom.of, var))
        )
        for atom, factor in offset.factors.items()
    )


def least_step(offset: Index, var: Var) -> float:
    """How far apart in memory neighbouring values of `var` mostly are."""
    steps = (
        abs(typical(n)) for atom, n in offset.factors.items() if runs_along(Index({atom: 1}), var)
    )
    return min(steps, default=math.inf)


def vector_width(offset: Index, var: Var, most: int, *, aligned: bool) -> int:
    """The most steps of `var` that always stay contiguous, and start at a multiple if `aligned`."""
    width = most
    while width > 1:
        lane = lane_variable(width)
        chunk = Var("chunk", ceil_div(var.extent, width))
        vectors = offset.substitute({var: chunk.index * width + lane.index})
        is_aligned = at_lane(vectors, lane, 0).alignment % width == 0
        if vectors.stride(lane) == 1 and (is_aligned or not aligned):
            break
        width //= 2
    return width


def footprint(load: Load) -> int:
    """Roughly the bytes that a load touches, to rank loads by."""
    elements = math.prod(atom.high - atom.low + 1 for atom in load.offset.factors)
    span = load.offset.high - load.offset.low + 1
    return min(typical(elements), typical(span)) * load.dtype.bytes


def loads_under(terms: Iterable[Term]) -> list[Load]:
    return [term for term in terms_under(terms) if isinstance(term, Load)]


def widest_vector(loads: Iterable[Load], var: Var, *stored: Term) -> int:
    """The lanes that fill one access of the widest type streamed along `var`."""
    streamed = [*stored, *(load for load in loads if runs_along(load.offset, var))]
    return VECTOR_BYTES // max((term.dtype.bytes for term in streamed), default=4)


def read_once(
    graph: KernelGraph, term: Term, variables: Iterable[Var], target: Architecture
) -> frozenset[int]:
    """The large arguments that are read no more than once as `variables` run through `term`.

    Such weights would only push out of the cache what is needed again. Small ones are left alone,
    since all of a small model's may stay in it from run to run.
    """
    walked = {var for var in variables if possibly(var.extent > 1)}
    count = typical(math.prod(var.extent for var in walked))
    least_bytes = max(typical_gpu(target.name).cache_mib * _SHARE_OF_THE_CACHE, 1) * 2**20
    return frozenset(
        load.argument
        for load in loads_under([term])
        if walked <= set(load.variables)
        and (cells := count // load.in_a_cell) <= typical(graph.argument_types[load.argument].size)
        and cells * graph.argument_types[load.argument].dtype.bytes >= least_bytes
    )


def bytes_read(graph: KernelGraph, formulas: Formulas) -> int:
    """What must come from memory, counting a byte that is read many times once."""
    touched = [0] * len(graph.arguments)
    for load in formulas.loads:
        elements = math.prod(var.extent for var in load.variables)
        touched[load.argument] += elements * load.dtype.bytes
    return sum(least(count, tensor.bytes) for count, tensor in zip(touched, graph.argument_types))
