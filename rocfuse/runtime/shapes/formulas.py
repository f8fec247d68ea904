"""A template's expressions, parsed once and then evaluated for one shape after another."""

from collections.abc import Callable, Mapping
from functools import partial

from rocfuse.runtime.format.template import Formula, Template, TypeForm
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.atoms import FUNCTIONS, Symbol
from rocfuse.types.extents.symbolic import Atom, Symbolic, terms_of
from rocfuse.types.extents.text import checked_symbol, parse

_Key = Formula | tuple[str]
"""A formula, or a part that formulas may have in common."""
_Rule = Callable[["Evaluation"], int]


class Evaluation(dict[_Key, int]):
    """The value of each formula, worked out when it is first asked for."""

    def __init__(self, rules: Mapping[_Key, _Rule], symbols: Mapping[str, int]) -> None:
        self._rules, self.symbols = rules, symbols

    def __missing__(self, key: _Key) -> int:
        value = self[key] = key if isinstance(key, int) else self._rules[key](self)
        return value

    def type(self, form: TypeForm) -> TensorType:
        return TensorType(tuple([self[n] for n in form.shape]), form.dtype)


class ShapeExpressions:
    def __init__(self, template: Template) -> None:
        self.symbols = {
            x.name: checked_symbol(x.name, x.least, x.typical, x.most) for x in template.symbols
        }
        if len(self.symbols) < len(template.symbols):
            raise Error("two symbols have one name")
        texts = dict.fromkeys(x for x in template.formulas() if isinstance(x, str))
        self._parsed = {text: parse(text, self.symbols) for text in texts}
        self._rules: dict[_Key, _Rule] = {}
        for text, expression in self._parsed.items():
            self._rules[text] = self._sum(expression)

    def expression(self, formula: Formula) -> int:
        return self._parsed[formula] if isinstance(formula, str) else formula

    def type(self, form: TypeForm) -> TensorType:
        return TensorType(tuple(map(self.expression, form.shape)), form.dtype)

    def at(self, values: Mapping[str, int]) -> Evaluation:
        return Evaluation(self._rules, values)

    def _sum(self, expression: int) -> _Rule:
        terms = terms_of(expression).items()
        return partial(_add_up, [(n, [self._atom(x) for x in atoms]) for atoms, n in terms])

    def _atom(self, atom: Atom) -> _Key:
        if (key := (atom.key,)) in self._rules:
            return key
        if not isinstance(atom, Symbol):
            arguments = [self._argument(x) for x in atom.arguments]
            apply = FUNCTIONS[atom.function].apply
            self._rules[key] = lambda known: apply(*[known[x] for x in arguments])
        elif self.symbols.get(atom.name) == atom:
            self._rules[key] = lambda known: known.symbols[atom.name]
        else:
            raise Error(f"{atom.key} is not one of its symbols")
        return key

    def _argument(self, expression: int) -> _Key:
        if not isinstance(expression, Symbolic):
            return expression
        if (key := (f"({expression!r})",)) not in self._rules:
            self._rules[key] = self._sum(expression)
        return key


def _add_up(terms: list[tuple[int, list[_Key]]], known: Evaluation) -> int:
    total = 0
    for product, factors in terms:
        for factor in factors:
            product *= known[factor]
        total += product
    return total
