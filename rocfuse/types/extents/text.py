"""Reading expressions. Nothing is passed to `eval`.

sum     = ["-"] product {("+" | "-") product}
product = factor {"*" factor}
factor  = number | function "(" sum {"," sum} ")" | name ["[" least ":" typical ":" most "]"]

A name is an identifier or a JSON string. `str` writes an expression without the ranges, and `repr`
with them.
"""

import json
import re
from collections.abc import Mapping
from functools import lru_cache

from rocfuse.support.errors import Error
from rocfuse.types.extents.atoms import FUNCTIONS, LARGEST, Symbol
from rocfuse.types.extents.symbolic import Atom, Call, Monomial, bounds, polynomial

_LONGEST, _DEEPEST, _MOST_FACTORS = 2**16, 32, 32
_MOST_BITS = 2048
_TOKEN = re.compile(r'[0-9]{1,40}|[A-Za-z_][\w.]*|"(?:[^"\\]|\\.)*+"?|\S', re.ASCII)


def parse(text: str, symbols: Mapping[str, Symbol] | None = None) -> int:
    """`symbols` has those that are written without a range."""
    extents = _Reader(text, symbols or {}).all()
    if len(extents) != 1:
        raise Error(f"{text!r} is not one expression")
    return extents[0]


@lru_cache(maxsize=4096)
def parse_list(text: str) -> tuple[int, ...]:
    """Parse comma-separated expressions whose symbols carry their ranges."""
    return tuple(_Reader(text, {}).all())


def checked_symbol(name: str, least: int, typical: int, most: int) -> Symbol:
    if not 0 <= least <= typical <= most <= LARGEST:
        given = f"{least}, {typical} and {most}"
        raise Error(
            f"symbol '{name}' needs 0 <= least <= typical <= most <= {LARGEST}, not {given}"
        )
    return Symbol(name, least, typical, most)


class _Reader:
    def __init__(self, text: str, symbols: Mapping[str, Symbol]) -> None:
        if len(text) > _LONGEST:
            raise Error(f"an expression has more than {_LONGEST} characters")
        self.text, self.symbols = text, symbols
        self.tokens: list[str] = ["", *reversed(_TOKEN.findall(text))]

    def all(self) -> list[int]:
        extents = self._sums(0)
        self._expect("")
        return extents

    def _fault(self, reason: str) -> Error:
        return Error(f"bad expression {self.text[:100]!r}: {reason}")

    def _accept(self, token: str) -> bool:
        if found := self.tokens[-1] == token:
            self.tokens.pop()
        return found

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            raise self._fault(f"expected {repr(token) if token else 'its end'}")

    def _number(self, before: str) -> int:
        self._expect(before)
        if not re.fullmatch("[0-9]+", self.tokens[-1]):
            raise self._fault("expected a number")
        return int(self.tokens.pop())

    def _sums(self, depth: int) -> list[int]:
        if depth > _DEEPEST:
            raise self._fault(f"it nests more than {_DEEPEST} deep")
        sums = [self._sum(depth)]
        while self._accept(","):
            sums.append(self._sum(depth))
        return sums

    def _sum(self, depth: int) -> int:
        terms: dict[Monomial, int] = {}
        sign = -1 if self._accept("-") else 1
        while sign:
            factors = [self._factor(depth)]
            while self._accept("*"):
                factors.append(self._factor(depth))
            if len(factors) > _MOST_FACTORS:
                raise self._fault(f"a product has more than {_MOST_FACTORS} factors")
            atoms = []
            for factor in factors:
                if isinstance(factor, int):
                    sign *= factor
                else:
                    atoms.append(factor)
            monomial = tuple(sorted(atoms, key=lambda atom: atom.key))
            terms[monomial] = terms.get(monomial, 0) + sign
            sign = 1 if self._accept("+") else -1 if self._accept("-") else 0
        total = polynomial(terms)
        if max(map(abs, (*bounds(total), *terms.values()))).bit_length() > _MOST_BITS:
            raise self._fault("its value can be too large")
        return total

    def _factor(self, depth: int) -> Atom | int:
        token = self.tokens[-1]
        if not re.match(r'\w|".', token, re.ASCII):
            raise self._fault("expected a number or a name")
        self.tokens.pop()
        if token.isdigit():
            return int(token)
        atom = self._call(token, depth) if self._accept("(") else self._symbol(token)
        return atom.least if atom.least == atom.most else atom

    def _call(self, function: str, depth: int) -> Call:
        arguments = self._sums(depth + 1)
        self._expect(")")
        if function not in FUNCTIONS or FUNCTIONS[function].arity != len(arguments):
            raise self._fault(f"there is no function {function} of {len(arguments)} arguments")
        return Call(function, *arguments)

    def _symbol(self, token: str) -> Symbol:
        try:
            name = json.loads(token) if token[0] == '"' else token
        except ValueError:
            raise self._fault(f"{token} is not a JSON string") from None
        if self.tokens[-1] == "[":
            symbol = checked_symbol(name, *map(self._number, "[::"))
            self._expect("]")
            return symbol
        if name not in self.symbols:
            raise self._fault(f"there is no symbol '{name}'")
        return self.symbols[name]
