"""The language of formulas: Python's expressions and assignments, read and never executed."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rocfuse.support.errors import Error

LONGEST_TEXT = 10_000
DEEPEST_NESTING = 100


@dataclass(frozen=True)
class Slot:
    """A value of a formula: the inputs are numbered first, and then the calls."""

    number: int


Argument = Slot | float | str


@dataclass(frozen=True)
class FormulaCall:
    function: str
    arguments: tuple[Argument, ...]
    keywords: Mapping[str, Argument]


_CONSTANTS = {"inf": math.inf, "nan": math.nan, "pi": math.pi}
# fmt: off
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow",
    ast.BitAnd: "and", ast.BitOr: "or", ast.USub: "neg", ast.Invert: "not",
    ast.Lt: "less", ast.LtE: "less_equal", ast.Eq: "equal",
}
_MIRRORED = {ast.Gt: "less", ast.GtE: "less_equal"}
_ON_NUMBERS: Mapping[str, Callable[..., float]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv,
    "neg": operator.neg, "pow": math.pow, "sqrt": math.sqrt, "log": math.log, "exp": math.exp,
}
# fmt: on


@functools.lru_cache(maxsize=256)
def parse(text: str, inputs: tuple[str, ...]) -> tuple[tuple[FormulaCall, ...], Argument]:
    """The calls in order, and the result. Arithmetic on numbers alone is done here."""
    if len(text) > LONGEST_TEXT:
        raise Error(f"is longer than {LONGEST_TEXT} characters")
    text = "\n".join(map(str.strip, text.splitlines()))
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError) as problem:
        raise Error(f"cannot be read: {getattr(problem, 'msg', problem)}") from None
    except (RecursionError, MemoryError):
        raise Error(f"nests deeper than {DEEPEST_NESTING} levels") from None
    if not statements or not isinstance(last := statements.pop(), ast.Expr):
        raise Error("must end with an expression")
    reader = _Reader(text, inputs)
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                reader.names[name] = reader.read(value, 0)
            case _:
                raise Error("can have only 'name = expression' before its last expression")
    result = reader.read(last.value, 0)
    return tuple(reader.calls), result


class _Reader:
    def __init__(self, text: str, inputs: Sequence[str]) -> None:
        self._text = text
        self.calls: list[FormulaCall] = []
        self.names: dict[str, Argument] = {**_CONSTANTS}
        self.names.update((name, Slot(number)) for number, name in enumerate(inputs))
        self._first_call = len(inputs)

    def read(self, node: ast.expr, depth: int) -> Argument:
        if depth > DEEPEST_NESTING:
            raise Error(f"nests deeper than {DEEPEST_NESTING} levels")

        def call(function: str, *operands: ast.expr, **keywords: ast.expr) -> Argument:
            arguments = tuple(self.read(operand, depth + 1) for operand in operands)
            named = {key: self.read(value, depth + 1) for key, value in keywords.items()}
            return self._add(FormulaCall(function, arguments, named))

        match node:
            case ast.Constant(str() as text):
                return text
            case ast.Constant(int() | float() as number):
                return _within_range(number)
            case ast.Name(name):
                if name not in self.names:
                    raise Error(f"uses the unknown name '{name}'")
                return self.names[name]
            case ast.UnaryOp(kind, x) if type(kind) in _OPERATORS:
                return call(_OPERATORS[type(kind)], x)
            case ast.BinOp(a, kind, b) if type(kind) in _OPERATORS:
                return call(_OPERATORS[type(kind)], a, b)
            case ast.Compare(a, [relation], [b]) if type(relation) in _OPERATORS:
                return call(_OPERATORS[type(relation)], a, b)
            case ast.Compare(a, [relation], [b]) if type(relation) in _MIRRORED:
                return call(_MIRRORED[type(relation)], b, a)
            case ast.Compare(a, [ast.NotEq()], [b]):
                return self._add(FormulaCall("not", (call("equal", a, b),), {}))
            case ast.IfExp(condition, then, otherwise):
                return call("where", condition, then, otherwise)
            case ast.Call(ast.Name(name), operands, keywords):
                named = {keyword.arg or "**": keyword.value for keyword in keywords}
                if not named.keys() & {"function", "**"}:
                    return call(name, *operands, **named)
        raise Error(f"cannot have {str(ast.get_source_segment(self._text, node))[:60]!r}")

    def _add(self, call: FormulaCall) -> Argument:
        numbers: list[Any] = [x for x in call.arguments if isinstance(x, int | float)]
        is_known = len(numbers) == len(call.arguments) and not call.keywords
        if is_known and call.function in _ON_NUMBERS:
            # What Python refuses, such as 1 / 0, is left to the op.
            with suppress(ArithmeticError, ValueError, TypeError):
                return _within_range(_ON_NUMBERS[call.function](*numbers))
        self.calls.append(call)
        return Slot(self._first_call + len(self.calls) - 1)


def _within_range(number: float) -> float:
    """Python's integers have no limit, so repeated squaring could fill the memory."""
    if isinstance(number, int) and abs(number) >= 2**1000:
        raise Error("has a number that is too large")
    return number
