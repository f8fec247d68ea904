"""`rocfuse.formula`: a pointwise op that carries its own definition, in terms of the other ones.

A host's op becomes one of these. Since the IR then says all there is to know, no table has to be
shared with worker processes, caches or saved Programs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rocfuse.dialects import formula_text
from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op, Trait
from rocfuse.dialects.formula_text import Argument, FormulaCall, Slot
from rocfuse.dialects.ops import pointwise
from rocfuse.dialects.ops.rules import broadcast, require, require_broadcasts_to
from rocfuse.elements.site import Site, answered
from rocfuse.elements.terms import Literal, Term
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType, TensorType

NAME = "rocfuse.formula"
MOST_INPUTS = 8

_ROWS = {row.name: row for row in pointwise.ROWS}
FUNCTIONS = {
    name.partition(".")[2]: row
    for name, row in _ROWS.items()
    if name not in ("hip.cast", "hip.miopen.add", "hip.pow", "rocfuse.bit_cast")
}
"""What a formula can call, besides the casts."""
CASTS = {str(dtype): dtype for dtype in _ROWS["hip.cast"].dtypes}

T = TypeVar("T")


def function_named(name: str) -> Definition:
    if name in CASTS:
        return _ROWS["hip.cast"]
    if name not in FUNCTIONS:
        raise Error(f"calls the unknown function '{name}'")
    return FUNCTIONS[name]


@dataclass(frozen=True)
class FormulaStep:
    op: Op
    """A view of a pointwise op that is in no module. All its tensors have the result's shape."""
    operands: tuple[Slot | float, ...]


class Formula:
    """A checked formula as steps. 16-bit floats are widened first, and rounded once at the end."""

    def __init__(self, op: Op) -> None:
        self.steps: list[FormulaStep] = []
        self._shape = op.result.shape if op.result_types else ()
        self._dtypes = [tensor.dtype for tensor in op.types]
        self._stored: dict[Slot, DType] = {}
        """The 16-bit type that a value in f32 is rounded to, should it be the result."""
        self._usual = next((t for t in self._dtypes if not t.is_bool), DType.I1)
        """The type of numbers that meet no other."""
        names = tuple(op["names"].split())
        require(len(set(names)) == len(names) == len(op.types), "needs a name for each input")
        try:
            calls, result = formula_text.parse(op["formula"], names)
            slots = [self._widened(Slot(n)) for n in range(len(names))]
            for call in calls:
                slots.append(self._call(call, slots))
            if not isinstance(result, Slot):
                raise Error("does not depend on its inputs")
        except Error as error:
            raise Error(f"has a formula that {error.message}") from None
        last = slots[result.number]
        self.dtype = self._declared(last)
        self._result = self._cast(last, self.dtype)

    def evaluate(
        self,
        inputs: Sequence[T],
        number: Callable[[float, DType], T],
        apply: Callable[[Op, list[T]], T],
    ) -> T:
        values = list(inputs)
        for step in self.steps:
            operands = [
                values[x.number] if isinstance(x, Slot) else number(x, tensor.dtype)
                for x, tensor in zip(step.operands, step.op.types)
            ]
            values.append(apply(step.op, operands))
        return values[self._result.number]

    def _declared(self, x: Slot) -> DType:
        return self._stored.get(x, self._dtypes[x.number])

    def _widened(self, x: Slot) -> Slot:
        dtype = self._dtypes[x.number]
        wide = self._cast(x, dtype.widened)
        self._stored[wide] = dtype
        return wide

    def _cast(self, x: Slot, dtype: DType) -> Slot:
        return x if self._dtypes[x.number] == dtype else self._converted(x, dtype, dtype)

    def _converted(self, x: Slot | float, given: DType, dtype: DType) -> Slot:
        return self._add(_ROWS["hip.cast"], [x], given, {"to": 0}, [TensorType(self._shape, dtype)])

    def _call(self, call: FormulaCall, slots: list[Slot]) -> Slot:
        row, arguments, keywords = function_named(call.function), call.arguments, call.keywords
        least = sum("?" not in name for name in row.inputs)
        if not least <= len(arguments) <= len(row.inputs):
            raise Error(f"gives '{call.function}' {len(arguments)} input(s), not {least}")
        given = [slots[x.number] if isinstance(x, Slot) else x for x in arguments]
        dtype = CASTS.get(call.function) or self._common_type(given[row.inputs[0] == "condition" :])
        if call.function == "pow" and dtype.is_float and not isinstance(given[1], Slot):
            # A known exponent has a shorter and more accurate form.
            row, keywords = _ROWS["hip.pow"], {**keywords, "exponent": given.pop()}
        wide = dtype.widened
        operands = [x if isinstance(x, Slot) else _number(x, wide) for x in given]
        try:
            if call.function in CASTS:
                require(not keywords, "takes no attributes")
                return self._widened(self._converted(operands[0], wide, dtype))
            result = self._add(row, operands, wide, _attributes(row, dict(keywords)), [])
        except Error as error:
            raise Error(f"calls '{call.function}', which {error.message}") from None
        if self._dtypes[result.number] is wide:
            self._stored[result] = dtype
        return result

    def _common_type(self, data: Sequence[Argument]) -> DType:
        """Unlike floats meet in f32. For other mixtures this is one of them, and the op objects."""
        found = [self._declared(x) for x in data if isinstance(x, Slot)]
        first, *others = [dtype for dtype in found if not dtype.is_bool] or [self._usual]
        return first if set(others) <= {first} else first.widened

    def _add(
        self,
        row: Definition,
        operands: Sequence[Slot | float],
        numbers: DType,
        attributes: dict[str, Any],
        results: list[TensorType],
    ) -> Slot:
        dtypes = [self._dtypes[x.number] if isinstance(x, Slot) else numbers for x in operands]
        data = dtypes[row.inputs[0] == "condition"]
        require(data in row.dtypes, f"does not take {data}")
        present: list[Any] = list(operands)  # a rule asks no more of an input than that it is there
        op = Op(row, present, [TensorType(self._shape, t) for t in dtypes], attributes, results)
        op.result_types = row.infer(op)
        self.steps.append(FormulaStep(op, tuple(operands)))
        self._dtypes.append(op.result.dtype)
        return Slot(len(self._dtypes) - 1)


def _number(x: float | str, dtype: DType) -> float:
    if isinstance(x, str):
        raise Error(f"has the text {x!r} for a number")
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return float(dtype.numpy.type(float(x)))
    least = -(2 ** (dtype.bits - 1)) if dtype.is_signed else 0
    if not least <= x < least + 2**dtype.bits or x != int(x):
        raise Error(f"has the number {x}, which is no {dtype}")
    return int(x)


def _attributes(row: Definition, given: dict[str, Argument]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, declared in row.attributes.items():
        value = values[name] = given.pop(name, declared.default)
        is_text = declared.type == "string"
        is_right = isinstance(value, str if is_text else int | float)
        require(is_right, f"needs {'a string' if is_text else 'a known number'} for '{name}'")
        if declared.type == "f64":
            values[name] = float(values[name])
    require(not given, f"has no attribute '{next(iter(given), '')}'")
    return values


def _infer(op: Op) -> list[TensorType]:
    shape = broadcast([tensor.shape for tensor in op.types])
    if op.result_types:
        require_broadcasts_to(shape, op.result.shape, "inputs")
        shape = op.result.shape
    return [TensorType(shape, Formula(op).dtype)]


def _element(op: Op, site: Site) -> Element:
    def apply(step: Op, operands: list[Term]) -> Term:
        return answered(step.definition.element(step, site), lambda read: operands[read.input])

    inputs = []
    for number, tensor in enumerate(op.types):
        inputs.append((yield site.read(number, site.at.broadcast_from(tensor.shape))))
    return Formula(op).evaluate(inputs, lambda x, dtype: Literal(dtype, x), apply)


ROWS = (
    Definition(
        NAME,
        Kind.POINTWISE,
        ("x0", *(f"x{number}?" for number in range(1, MOST_INPUTS))),
        _infer,
        _element,
        {
            "formula": Attribute("string"),
            "names": Attribute("string", "x"),
            "origin": Attribute("string", ""),
        },
        # It is there only if the host asked for its op to be fused, and it may hold any function.
        traits=Trait.CHAINED | Trait.GROWING,
    ),
)
