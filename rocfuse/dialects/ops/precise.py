"""`rocfuse.precise`: a value that narrowing must leave in f32, with the op that reads it."""

from rocfuse.dialects.definition import Definition, Element, Kind, Op, Trait
from rocfuse.elements.site import Site
from rocfuse.types.datatypes import DType

PRECISE = "rocfuse.precise"


def _element(_: Op, site: Site) -> Element:
    return (yield site.read(0, site.at))


ROWS = (
    Definition(
        PRECISE,
        Kind.POINTWISE,
        ("x",),
        lambda op: [op.types[0]],
        _element,
        dtypes=frozenset({DType.F32}),
        traits=Trait.NEEDS_DIGITS | Trait.PRECISE,
    ),
)
