"""What a rule is, and the view of an ONNX node that it is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from rocfuse.dialects.ops.rules import require, require_fixed
from rocfuse.frontends.onnx.draws import Draws
from rocfuse.frontends.onnx.initializers import Initializers
from rocfuse.frontends.onnx.loading import dtype_of
from rocfuse.frontends.symbols import TYPICAL_EXTENT
from rocfuse.frontends.vocabulary.functions import Scope
from rocfuse.frontends.vocabulary.operations import cast, widened
from rocfuse.frontends.vocabulary.read_backs import ReadBacks, scalars_of
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array, DType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import Symbolic, possibly, surely

MOST_SCALARS = 1024
"""The longest list that may come from data."""
_TYPICAL_SIZE_BITS = 14
"""A shape of several unknown extents is taken to have no more elements than this gives."""

Value = Tensor | tuple[Tensor, ...]
"""An ONNX sequence exists only while importing, as a tuple."""

Results = Tensor | list[Value] | list[Tensor]


@dataclass(frozen=True)
class SubgraphCall:
    """A request to convert a subgraph or a function's body; the answer is its outputs."""

    body: onnx.GraphProto | onnx.FunctionProto
    arguments: Sequence[Value | None]
    wanted: Collection[int] | None = None
    """The numbers of the outputs that the rule reads, if they are not the node's own."""
    may_fail: bool = False
    """If so, a body that cannot be converted is answered with no outputs."""
    is_certain: bool = True
    """This is false for a branch that may not be taken."""
    trip: Tensor | None = None
    """The trip's number, in a loop body that is compiled once."""


@dataclass(frozen=True)
class Outline:
    """A request to make a `Function` of a subgraph. The answer is None if that fails."""

    body: onnx.GraphProto
    wanted: Collection[int]
    convert: Callable[[Node], Calls]
    """It gives the results. The inputs of its node stand for `carried` and then `shared`."""
    carried: Sequence[tuple[Tensor, Mapping[int, Symbol]]] = ()
    """The first value of each argument that changes, and a symbol for each axis that does."""
    shared: Sequence[Tensor] = ()
    may_fail: bool = False
    """If so, a failure is not reported."""


Calls = Generator[SubgraphCall | Outline, Any, Results | None]
"""A rule that converts subgraphs. It gives None if their problems leave it nothing to give."""


@dataclass(frozen=True)
class Rule:
    convert: Callable[[Node], Results | Calls]
    choices: Mapping[str, Collection[Any]] = field(default_factory=dict)
    """The supported values of attributes, which are checked even when the inputs are unknown."""
    defaults: Mapping[str, Any] | None = None
    """Every attribute that the op may have, if ONNX has no schema for it."""
    covers: Callable[[Node], bool] = lambda _: True
    """A node that the rule does not cover is expanded by ONNX's own definition of its op."""
    unread: Callable[[Mapping[str, Any], int, list[int]], Collection[int]] = lambda *_: ()
    """The inputs that are not needed, given the attributes, their count and the wanted outputs."""


@dataclass
class Unrolling:
    """What one import does with the loops that it may either unroll or compile once."""

    is_preferred: bool = False
    was_declined: bool = False


@dataclass
class Node:
    op_type: str
    version: int
    """The opset in which the op last changed."""
    inputs: list[Value | None]
    output_names: Sequence[str]
    """The name is empty for an output that nothing reads."""
    attributes: Mapping[str, Any]
    """The attributes as Python values, with the schema's defaults."""
    schema: onnx.defs.OpSchema | None
    initializers: Initializers
    scope: Scope
    label: str
    """The node's name in messages, and that of a symbol that it defines."""
    is_certain: bool = True
    """Whether every run needs it. If not, a bad constant is an error only in a run that does."""
    owner: str | None = None
    """The type of the standard op whose definition it is part of."""
    draws: Draws = field(default_factory=Draws)
    unrolling: Unrolling = field(default_factory=Unrolling)

    def __getitem__(self, attribute: str) -> Any:
        require(attribute in self.attributes, f"needs the attribute '{attribute}'")
        return self.attributes[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def dtype(self, attribute: str, default: DType) -> DType:
        return dtype_of(self[attribute]) if self.get(attribute) else default

    @property
    def read_backs(self) -> ReadBacks:
        return self.scope.read_backs

    @property
    def x(self) -> Tensor:
        return self.input(0)

    def has(self, number: int) -> bool:
        return number < len(self.inputs) and self.inputs[number] is not None

    def wants(self, output: int) -> bool:
        return output < len(self.output_names) and bool(self.output_names[output])

    @property
    def wanted(self) -> list[int]:
        return [number for number, name in enumerate(self.output_names) if name]

    def input(self, number: int) -> Tensor:
        require(self.has(number), f"needs {self._role(number)}")
        value = self.inputs[number]
        if not isinstance(value, Tensor):
            raise Error(f"needs a tensor for {self._role(number)}, not a sequence")
        return value

    def optional(self, number: int) -> Tensor | None:
        return self.input(number) if self.has(number) else None

    def tensors(self) -> list[Tensor]:
        return [self.input(number) for number in range(len(self.inputs))]

    def present(self, first: int) -> list[Value]:
        """The inputs from `first` on, which may be sequences."""
        values = [value for value in self.inputs[first:] if value is not None]
        require(len(values) == len(self.inputs[first:]), "lacks an input")
        return values

    def constant(self, number: int) -> Array:
        """An input that shapes the program, as axes do, and so must be known now."""
        return self.initializers.evaluate(self.input(number), self._role(number))

    def scalar(self, number: int) -> Any:
        require(self.input(number).size == 1, f"needs one value for {self._role(number)}")
        return self.constant(number).item()

    def extent(self, number: int) -> int:
        """Read an input as one integer, which may be symbolic."""
        if self.input(number).dtype.is_float or possibly(self.input(number).size != 1):
            return int(self.scalar(number))
        return _extent(self.elements(number).item())

    def elements(self, number: int) -> Array:
        """A constant, or expressions over the symbols."""
        return self.initializers.elements(self.input(number), self._role(number))

    def integers(self, number: int, attribute: str | None = None) -> list[int] | None:
        """An input, or the attribute that older opsets have in its place; None if neither."""
        if not self.has(number):
            return list(self[attribute]) if attribute in self.attributes and attribute else None
        return self.required_integers(number)

    def required_integers(self, number: int) -> list[int]:
        self._require_list(number, 2**20)
        return [_extent(n) for n in self.elements(number).flat]

    def _require_list(self, number: int, longest: int) -> None:
        x = self.input(number)
        is_list = x.rank <= 1 and surely(x.size <= longest) and not x.dtype.is_float
        require(is_list, f"needs a list of integers for {self._role(number)}, not {x.type}")

    def is_data(self, *numbers: int) -> bool:
        """Whether one of these inputs is present, and has values that only a run can tell."""
        present = (self.input(number) for number in numbers if self.has(number))
        return any(self.initializers.folded(x).elements is None for x in present)

    def scalars(self, number: int) -> list[Tensor]:
        """A list of integers, one by one. Only those that depend on data are not known."""
        self._require_list(number, MOST_SCALARS)
        require_fixed(self.input(number).shape, f"a length of {self._role(number)}")
        return list(map(self.initializers.folded, scalars_of(self.input(number))))

    def extents(self, number: int) -> list[int]:
        """`required_integers`, where those that depend on data are read back."""
        if not self.is_data(number):
            return self.required_integers(number)
        return self.read_back_all(self.scalars(number), self._role(number))

    def read_back(
        self,
        scalar: Tensor,
        what: str,
        least: int = 0,
        most: int | None = None,
        typical: int | None = None,
    ) -> int:
        """One integer as an extent. If data decides it, it is a symbol that a read-back defines."""
        scalar = self.initializers.folded(scalar)
        return self.read_backs.extent(scalar, self.label, what, least, most, typical)

    def read_back_all(self, scalars: list[Tensor], what: str, most: int | None = None) -> list[int]:
        unknown = sum(x.elements is None for x in scalars)
        typical = min(TYPICAL_EXTENT, 2 ** (_TYPICAL_SIZE_BITS // max(unknown, 1)))
        return [
            self.read_back(x, f"element {number} of {what}", most=most, typical=typical)
            for number, x in enumerate(scalars)
        ]

    def expect(self, scalar: Tensor, extent: int, what: str) -> None:
        """Make it an error, now or in a run, for one integer to differ from `extent`."""
        self.read_backs.expect(self.initializers.folded(scalar), extent, what)

    def _role(self, number: int) -> str:
        formals = self.schema.inputs if self.schema else []
        return f"'{formals[number].name}'" if number < len(formals) else f"input {number}"

    def widened(self) -> Node:
        """The node with f32 in place of its 16-bit float inputs."""
        inputs = [widened(x) if isinstance(x, Tensor) else x for x in self.inputs]
        return replace(self, inputs=inputs)


def as_tensor(value: Value | None) -> Tensor:
    if not isinstance(value, Tensor):
        raise Error("needs a tensor where it has a sequence or nothing")
    return value


def _extent(element: Any) -> int:
    return element if isinstance(element, Symbolic) else int(element)


def in_f32(convert: Callable[[Node], Tensor]) -> Callable[[Node], Tensor]:
    """Wrap a rule of several steps, so that 16-bit floats are rounded once, at the end."""
    return lambda node: cast(convert(node.widened()), node.x.dtype)


Rules = Mapping[str, Rule | Callable[[Node], Results | Calls]]
