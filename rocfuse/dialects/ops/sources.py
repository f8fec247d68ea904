"""Ops without operands, whose elements follow from the symbols. Kernels compute them in place."""

from rocfuse.dialects.constants import EXTENTS, IOTA
from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op
from rocfuse.dialects.ops.rules import require
from rocfuse.elements.index import constant, mask_of
from rocfuse.elements.site import Site
from rocfuse.elements.terms import Count, Literal, Term, choose, converted
from rocfuse.types.datatypes import INTEGERS, DType, TensorType
from rocfuse.types.extents.symbolic import Symbolic, surely


def number(dtype: DType, extent: int) -> Term:
    """Turn an extent into a term of `dtype`."""
    if not isinstance(extent, Symbolic):
        return Literal(dtype, extent)
    is_small = surely(extent < 2**31) and surely(extent >= -(2**31))
    return converted(Count(DType.I32 if is_small else DType.I64, constant(extent)), dtype)


def _infer_extents(op: Op) -> list[TensorType]:
    count = len(op["values"])
    require(not op.result.symbols, f"needs a result of fixed shape, not {op.result}")
    require(op.result.size == count, f"has {count} values for {op.result}")
    return [op.result]


def _extents(op: Op, site: Site) -> Element:
    yield from ()
    first, *others = (number(op.result.dtype, value) for value in op["values"])
    for place, term in enumerate(others, 1):
        first = choose(mask_of(site.at.offset - place), term, first)
    return first


def _infer_iota(op: Op) -> list[TensorType]:
    require(op.result.rank == 1, f"needs a result of rank 1, not {op.result}")
    return [op.result]


def _iota(op: Op, site: Site) -> Element:
    yield from ()
    index = site.at.offset * op["step"] + op["start"]
    return converted(Count(DType.I64, index), op.result.dtype)


_PROGRESSION = {"start": Attribute("extent", 0), "step": Attribute("extent", 1)}

ROWS = tuple(
    Definition(name, Kind.SOURCE, (), infer, element, attributes, INTEGERS)
    for name, infer, element, attributes in (
        (EXTENTS, _infer_extents, _extents, {"values": Attribute("extents")}),
        (IOTA, _infer_iota, _iota, _PROGRESSION),
    )
)
