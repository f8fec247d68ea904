"""A template's expressions, parsed once and then evaluated for one shape after another."""

from collections.abc import Callable, Iterable, Mapping

from rocfuse.runtime.format.template import Formula, Template, TypeForm
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.atoms import FUNCTIONS, Symbol
from rocfuse.types.extents.symbolic import Atom, Symbolic
from rocfuse.types.extents.text import checked_symbol, parse

_Terms = list[tuple[int, list[Formula]]]
_Rule = tuple[Callable[..., int], list[Formula]] | tuple[None, _Terms]
"""A function and its arguments, or a sum of products. The parts are named by their own text."""


class Evaluation(dict[Formula, int]):
    """The value of each formula, worked out when it is first asked for."""

    def __init__(self, rules: Mapping[Formula, _Rule], given: Mapping[Formula, int]) -> None:
        super().__init__(given)
        self._rules = rules

    def __missing__(self, key: Formula) -> int:
        rule = self._rules.get(key)
        if rule is None:
            return int(key)
        if rule[0] is not None:
            value = rule[0](*map(self.__getitem__, rule[1]))
        else:
            value = 0
            for product, factors in rule[1]:
                for factor in factors:
                    product *= self[factor]
                value += product
        self[key] = value
        return value

    def type(self, form: TypeForm) -> TensorType:
        return TensorType(tuple([self[n] for n in form.shape]), form.dtype)


class ShapeExpressions:
    def __init__(self, template: Template, others: Iterable[Formula] = ()) -> None:
        self.symbols = {
            x.name: checked_symbol(x.name, x.least, x.typical, x.most) for x in template.symbols
        }
        if len(self.symbols) < len(template.symbols):
            raise Error("two symbols have one name")
        formulas = dict.fromkeys((*template.formulas(), *others))
        self._parsed = {x: parse(x, self.symbols) for x in formulas if isinstance(x, str)}
        self._numbers: dict[Formula, int] = {x: x for x in formulas if isinstance(x, int)}
        self._rules: dict[Formula, _Rule] = {}
        for text, expression in self._parsed.items():
            key = self._key(expression)
            if text != key:
                self._rules[text] = self._rules.get(key, (None, [(1, [key])]))

    def expression(self, formula: Formula) -> int:
        return self._parsed[formula] if isinstance(formula, str) else formula

    def type(self, form: TypeForm) -> TensorType:
        return TensorType(tuple(map(self.expression, form.shape)), form.dtype)

    def at(self, values: Mapping[str, int]) -> Evaluation:
        known = Evaluation(self._rules, self._numbers)
        known.update((x.key, values[name]) for name, x in self.symbols.items() if name in values)
        return known

    def _key(self, expression: int) -> Formula:
        """Add the rules for an expression and its parts, which formulas may have in common."""
        if not isinstance(expression, Symbolic):
            return self._numbers.setdefault(expression, expression)
        if (key := repr(expression)) not in self._rules:
            terms = [(n, list(map(self._atom, atoms))) for atoms, n in expression.terms.items()]
            if terms != [(1, [key])]:
                self._rules[key] = None, terms
        return key

    def _atom(self, atom: Atom) -> Formula:
        if isinstance(atom, Symbol):
            if self.symbols.get(atom.name) != atom:
                raise Error(f"{atom.key} is not one of its symbols")
        elif atom.key not in self._rules:
            arguments = list(map(self._key, atom.arguments))
            self._rules[atom.key] = FUNCTIONS[atom.function].apply, arguments
        return atom.key
