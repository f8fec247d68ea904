"""A Program's expressions as one C function, with a case for each.

Python's integers have no limit. C's arithmetic is used where the symbols' ranges prove it safe, and
otherwise functions that notice an overflow.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from rocfuse.export.text import comment, numbers
from rocfuse.support.errors import Error
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import Atom, Call, Symbolic, bounds, symbols_in, terms_of

FUNCTIONS = ("div", "min", "max", "log2", "reciprocal")
"""Those that rocfuse.c has."""
_LIMIT = 2**63


class Extents:
    def __init__(self, symbols: Mapping[str, Symbol]) -> None:
        self.symbol_numbers = {name: number for number, name in enumerate(symbols)}
        self._numbers: dict[str, int] = {}
        self._cases: list[str] = []
        self._is_small: dict[str, bool] = {}

    def __len__(self) -> int:
        return len(self._cases)

    def of(self, extent: int) -> str:
        """An `rf_extent`."""
        if not isinstance(extent, Symbolic) and extent >= 0:
            return _literal(extent)
        return f"E({self._number(extent)})"

    def list(self, extents: Iterable[int]) -> str:
        return numbers(map(self.of, extents))

    def scalar(self, extent: int) -> str:
        """A kernel takes the 64 bits of a scalar, so this alone may be an unsigned number."""
        if not isinstance(extent, Symbolic):
            return self.of(extent - 2 * _LIMIT if extent >= _LIMIT else extent)
        match list(extent.terms.items()):
            case [((Call(function="reciprocal") as call,), 1)]:
                return f"E({self._call(call)})"
        return self.of(extent)

    def symbols_in(self, extent: int, but: Symbol | None = None) -> str:
        return numbers(self.symbol_numbers[x.name] for x in symbols_in(extent) if x != but)

    def function(self) -> str:
        cases = "".join(f"    {case}\n" for case in self._cases)
        return (
            "static int64_t expression(rf_values *v, int number) {\n"
            f"  (void)v;\n  switch (number) {{\n{cases}    default: return 0;\n  }}\n}}"
        )

    def _case(self, key: str, code: str, spelling: str) -> int:
        number = self._numbers[key] = len(self._cases)
        self._cases.append(f"case {number}: return {code}; {comment(spelling)}")
        return number

    def _number(self, extent: int) -> int:
        match list(terms_of(extent).items()):
            case [((Call() as call,), 1)]:
                self._atom(call)
        if (key := repr(extent)) in self._numbers:
            return self._numbers[key]
        return self._case(key, self._code(extent), str(extent))

    def _call(self, call: Call) -> int:
        if call.key in self._numbers:
            return self._numbers[call.key]
        if call.function not in FUNCTIONS:
            raise Error(f"cannot export an extent that uses the function {call.function!r}")
        arguments = ", ".join(map(self._code, call.arguments))
        return self._case(call.key, f"rocfuse_{call.function}({arguments})", str(call))

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return f"SYMBOL({self.symbol_numbers[atom.name]})"
        if atom.function == "reciprocal" and bounds(atom.arguments[1])[1] > 62:
            raise Error(f"cannot export arithmetic on {atom}, which needs 64 bits")
        return f"VALUE({self._call(atom)})"

    def _code(self, extent: int) -> str:
        if extent == -_LIMIT:
            return "INT64_MIN"
        terms = [(n, [*map(self._atom, atoms)]) for atoms, n in terms_of(extent).items()]
        if not self._is_safe(extent):
            products = [_nested("MUL", _factors(n, atoms)) for n, atoms in terms]
            return _nested("ADD", products)
        signed = (f" {'-' if n < 0 else '+'} {' * '.join(_factors(abs(n), x))}" for n, x in terms)
        text = "".join(signed)
        return text[3:] if text[1] == "+" else "-" + text[3:]

    def _is_safe(self, extent: int) -> bool:
        """Whether no part of it can overflow, in whatever order it is worked out."""
        if (key := repr(extent)) not in self._is_small:
            terms = terms_of(extent)
            calls = {atom for atoms in terms for atom in atoms if isinstance(atom, Call)}
            most = sum(
                abs(n) * math.prod(max(-x.least, x.most, 1) for x in atoms)
                for atoms, n in terms.items()
            )
            parts = (argument for call in calls for argument in call.arguments)
            self._is_small[key] = most < _LIMIT and all(map(self._is_safe, parts))
        return self._is_small[key]


def _literal(number: int) -> str:
    if abs(number) >= _LIMIT:
        raise Error(f"cannot export an extent with the number {number}, which needs over 63 bits")
    return str(number)


def _factors(coefficient: int, atoms: Sequence[str]) -> list[str]:
    return [*atoms] if coefficient == 1 and atoms else [_literal(coefficient), *atoms]


def _nested(macro: str, operands: Sequence[str]) -> str:
    """A balanced tree, since compilers limit the depth of parentheses."""
    if (half := len(operands) // 2) == 0:
        return operands[0]
    return f"{macro}({_nested(macro, operands[:half])}, {_nested(macro, operands[half:])})"
