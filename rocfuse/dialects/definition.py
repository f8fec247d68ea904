"""What a row of the op table says, and the view of an op that its rules are given."""

from __future__ import annotations

import enum
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from rocfuse import mlir
from rocfuse.dialects import constants
from rocfuse.dialects.demands import Demand
from rocfuse.dialects.extent_attributes import read_extents
from rocfuse.elements.index import Mask
from rocfuse.elements.position import Position
from rocfuse.elements.site import Read, Site
from rocfuse.elements.spaces import MatmulShape, Rows
from rocfuse.elements.terms import Term
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import ALL_TYPES, Array, DType, TensorType
from rocfuse.types.extents.symbolic import Symbolic


class Unsupported(Error):
    """The op is valid, but rocfuse cannot compile it. The verifier lets it pass."""


class Kind(enum.Enum):
    """An op's fusion class."""

    POINTWISE = "pointwise"
    VIEW = "view"
    """Each element is a copy of one element of an input: an index map."""
    WINDOW = "window"
    """Each element is computed from a few elements at other places."""
    REDUCTION = "reduction"
    CONTRACTION = "contraction"
    RECURRENCE = "recurrence"
    """Each element follows from all of those one step earlier."""
    ORDERED = "ordered"
    """Each element follows from the elements of its row, taken in order, as in a scan or a sort."""
    SOURCE = "source"
    """Each element follows from its place alone: the op has no operands."""


SEQUENTIAL_KINDS = (Kind.RECURRENCE, Kind.ORDERED)
"""Such an op decides how its kernel is walked, so only pointwise ops and views can join it."""


class Trait(enum.Flag):
    """A fact about an op that a pass asks for."""

    NONE = 0
    CHAINED = enum.auto()
    """hip-ep's own pass puts it in a chain."""
    REPLAYABLE = enum.auto()
    """The packing step that has its name gives a kernel's bits, on the types that it takes."""
    KEEPS_AXES = enum.auto()
    """It is a view in which each axis stays the same axis, so it works in any layout."""
    KEEPS_TYPE = enum.auto()
    """Its result goes into memory of a given type, so it is never narrowed."""
    CONVOLUTION = enum.auto()
    SOFTMAX = enum.auto()
    NORM = enum.auto()
    QUANTIZED = enum.auto()
    """It is a product with an operand of a few bits, so its inputs may differ in type."""
    RAW_SUMS = enum.auto()
    """It is a product whose sums are yet to be scaled."""
    # The rest say what an op does to the size of values, which decides what can be narrowed.
    BOUNDED = enum.auto()
    """Its result is small, however large its input is."""
    GROWING = enum.auto()
    """Ordinary inputs can give a large result."""
    SUMMARISING = enum.auto()
    """It reduces rows to values of about the size of their elements."""
    ADDITIVE = enum.auto()
    """It adds its inputs or picks among them, so a large one hides a tiny one."""
    LINEAR = enum.auto()
    """It passes an input on with a factor."""
    MULTIPLYING = enum.auto()
    """One input multiplies or divides another."""
    NEEDS_DIGITS = enum.auto()
    """Its result depends on the low digits of a large input."""
    PRECISE = enum.auto()
    """What reads its result needs every digit, even if that is a contraction."""


@dataclass(frozen=True)
class Attribute:
    type: Literal["i64", "f32", "f64", "string", "bool", "list", "dense_list", "extent", "extents"]
    """An extent is an i64, or a string that holds an expression."""
    default: Any = None
    """None means that the attribute is required."""
    is_extension: bool = False
    """It is newer than its op. No plan depends on it, nor, at its default, does a kernel's key."""
    is_essential: bool = True
    """If false, it changes no result, and so no plan or tuning depends on it."""


@dataclass(frozen=True)
class Syntax:
    """How an op of the form `name(%ctx) ins(...) outs(...)` differs from the usual."""

    separator: str = ":"
    clauses: tuple[str, ...] = ()
    """The last inputs, each optional and written as `keyword(...)` after `ins`."""
    segments: bool = False
    """Whether the generic form carries `operandSegmentSizes`."""


Element = Generator[Read, Term, Term]
"""Yields the input elements that it needs, is sent their terms, and returns its own."""


@dataclass(frozen=True)
class Definition:
    name: str
    kind: Kind
    inputs: tuple[str, ...]
    """`name?` may be absent, `name*` repeats, and `name!` must be a constant."""
    infer: Callable[[Op], list[TensorType]]
    """Checks a static op, raising Error or Unsupported, and gives every result it may have."""
    element: Callable[[Op, Site], Element]
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    dtypes: frozenset[DType] = ALL_TYPES
    """The legal element types of the first input that is not named `condition`."""
    syntax: Syntax = Syntax()
    forward: Callable[[Op, Position], tuple[Position, Mask]] | None = None
    """If no element of the first input is used twice: where one goes, and whether it is kept."""
    rows: Callable[[Op], Rows] | None = None
    product: Callable[[Op], MatmulShape] | None = None
    demand: Callable[[Op], Demand | None] | None = None
    """What is an error in the op's data. Its element rule makes the check, by way of its Site."""
    planned_types: Callable[[Op], list[TensorType]] | None = None
    """If an input is newer than the op: the input types that a plan from before it recorded."""
    is_reshape: bool = False
    """The result is the first input's bytes, so the op needs no kernel."""
    verified: bool = True
    """If false, a form that the row does not describe is unsupported rather than an error."""
    traits: Trait = Trait.NONE

    @property
    def has_context(self) -> bool:
        """Whether operands are a context, the inputs, then a destination for each result."""
        return bool(self.inputs) and not self.name.startswith("tensor.")


@dataclass(eq=False)
class Op:
    """A read-only view of an op that has a row, or of one that is about to be built."""

    definition: Definition
    inputs: list[ir.Value | None]
    """None stands for an optional input that is absent."""
    types: list[TensorType]
    """The types of `inputs`. The entry of an absent input means nothing."""
    attributes: dict[str, Any]
    """The attributes as Python values, defaults included."""
    result_types: list[TensorType]
    """This is empty while the op is being built, unless its builder gave a type."""
    perf_config: ir.Attribute | None = None
    """A config that the user wrote on the op, for its kernel. Rewrites must keep it."""

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def kind(self) -> Kind:
        return self.definition.kind

    @property
    def traits(self) -> Trait:
        return self.definition.traits

    @property
    def result(self) -> TensorType:
        return self.result_types[0]

    @property
    def demand(self) -> Demand | None:
        return self.definition.demand(self) if self.definition.demand else None

    @property
    def is_symbolic(self) -> bool:
        """Whether its shapes, or the inputs that the compiler reads, may hold a symbol."""
        if any(Symbolic in map(type, tensor.shape) for tensor in (*self.result_types, *self.types)):
            return True
        if any(isinstance(x, Symbolic) for x in self.attributes.values()):
            return True
        read = (x for n, x in enumerate(self.inputs) if x is not None and self.is_static_input(n))
        sources = filter(None, map(mlir.defining_op, read))
        return self.kind is Kind.SOURCE or any(x.name == constants.EXTENTS for x in sources)

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def identifying_attributes(self) -> dict[str, Any]:
        declared = self.definition.attributes
        unused = {n for n, x in declared.items() if x.is_extension and self[n] == x.default}
        unused |= {name for name, x in declared.items() if not x.is_essential}
        return {name: value for name, value in self.attributes.items() if name not in unused}

    def has(self, number: int) -> bool:
        return number < len(self.inputs) and self.inputs[number] is not None

    def is_static_input(self, number: int) -> bool:
        """Whether the input is read by the compiler, as axes are, rather than by the kernel."""
        names = self.definition.inputs
        return "!" in names[min(number, len(names) - 1)]

    def data_inputs(self) -> list[ir.Value]:
        return [
            x for n, x in enumerate(self.inputs) if x is not None and not self.is_static_input(n)
        ]

    def constant(self, number: int) -> Array:
        array = constants.inline_value(self.inputs[number])
        if array is None:
            name = self.definition.inputs[number].rstrip("?!")
            raise Unsupported(f"needs a constant for '{name}'")
        return array

    def integers(self, number: int) -> list[int]:
        """Read an input as integers, which may be symbolic."""
        given = self.inputs[number]
        source = None if given is None else mlir.defining_op(given)
        if source is not None and source.name == constants.EXTENTS:
            return list(read_extents("values", source.attributes.get("values")))
        return [int(n) for n in self.constant(number).reshape(-1)]
