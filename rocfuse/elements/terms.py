"""Terms: the formula for one element, with every layout op already folded into load offsets."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Index, Mask, Var, never_holds
from rocfuse.elements.value import Value
from rocfuse.support.traversal import bottom_up
from rocfuse.types.datatypes import DType


@dataclass(eq=False, repr=False)
class Term:
    dtype: DType
    operands: tuple[Term, ...] = field(init=False, default=())
    variables: tuple[Var, ...] = field(init=False, default=())
    """The variables that the value depends on."""

    def _depend_on(
        self, terms: Iterable[Term] = (), indices: Iterable[Index] = (), bound: Var | None = None
    ) -> None:
        used = sorted({v for index in indices for v in index.variables}, key=lambda v: v.digest)
        self.operands = (*terms, *(v.term for v in used if isinstance(v, Lookup)))
        free = {v for v in used if not isinstance(v, Lookup)}
        free.update(v for operand in self.operands for v in operand.variables)
        self.variables = tuple(sorted((v for v in free if v != bound), key=lambda v: v.digest))


class Lookup(Var):
    """An index that is read from a tensor, as in a gather. `term` stays in `range(extent)`."""

    def __init__(self, name: str, extent: int, term: Term) -> None:
        super().__init__(name, extent)
        self.term = term


@dataclass(eq=False, repr=False)
class Literal(Term):
    number: float


@dataclass(eq=False, repr=False)
class Load(Term):
    """An element of a kernel argument, or zero where `mask` fails."""

    argument: int
    offset: Index
    mask: Mask = ()

    def __post_init__(self) -> None:
        self._depend_on(indices=(self.offset, *self.mask))

    @property
    def in_a_cell(self) -> int:
        """How many of its values lie at one offset."""
        return 1


@dataclass(eq=False, repr=False)
class Count(Term):
    """An index used as a number."""

    index: Index

    def __post_init__(self) -> None:
        self._depend_on(indices=[self.index])


@dataclass(eq=False, repr=False)
class Apply(Term):
    """`function(hardware, *inputs)`. 16-bit floats arrive as f32, and the result is converted."""

    function: Callable[..., Value]
    inputs: tuple[Term, ...]

    def __post_init__(self) -> None:
        self._depend_on(self.inputs)


@dataclass(eq=False, repr=False)
class Choose(Term):
    mask: Mask
    then: Term
    otherwise: Term

    def __post_init__(self) -> None:
        self._depend_on((self.then, self.otherwise), self.mask)


@dataclass(eq=False, repr=False)
class Checked(Term):
    """`value`, which the kernel records as a fault of check `number` where `fails` and `mask`."""

    number: int
    value: Term
    fails: Term
    mask: Mask

    def __post_init__(self) -> None:
        self._depend_on((self.value, self.fails), self.mask)


@dataclass(eq=False, repr=False)
class After(Term):
    """`value`, once `others` have been computed for the sake of the checks in them."""

    value: Term
    others: tuple[Term, ...]

    def __post_init__(self) -> None:
        self._depend_on((*self.others, self.value))


@dataclass(eq=False, repr=False)
class Moved(Term):
    """`value`, which as a result is stored at `offset` of its buffer, and only where `mask`."""

    value: Term
    offset: Index
    mask: Mask

    def __post_init__(self) -> None:
        self._depend_on([self.value], (self.offset, *self.mask))


@dataclass(frozen=True)
class Monoid:
    identity: Callable[[DType], float]
    combine: Callable[[Value, Value], Value]


@dataclass(eq=False, repr=False)
class Fold(Term):
    """`body` combined over every value of `var`."""

    monoid: Monoid
    var: Var
    body: Term
    steps: Term | None = None
    """An i64, at most the extent. From it on `body` is the identity, so a loop may stop there."""

    def __post_init__(self) -> None:
        self._depend_on(filter(None, (self.body, self.steps)), bound=self.var)


@dataclass(eq=False, repr=False)
class Bisection(Fold):
    """The sum of a `body` that is 1 up to some value of `var` and then 0: a binary search."""


@dataclass(eq=False, repr=False)
class Dot(Term):
    """The sum of `a * b` over every value of `var`."""

    var: Var
    a: Term
    b: Term

    def __post_init__(self) -> None:
        self._depend_on((self.a, self.b), bound=self.var)


@dataclass(eq=False, repr=False)
class SoftmaxWeight(Term):
    """The softmax over `key` of `score * scale`, masked. Only the attention schedule emits it."""

    key: Var
    score: Dot
    scale: float
    mask: Term | None
    """This is added to the scaled score. If boolean, it hides the key where it is false."""
    keep: Term | None
    """Where this is false, `score` counts as zero."""
    last_key: Index | None
    """Keys after this one are hidden."""
    fill: float
    """The score that a hidden key gets."""
    adds_fill: bool
    """Whether the keys after `last_key` keep their scaled score, and have `fill` added to it."""
    floor: float
    """Lower scores are raised to it. A `fill` that is not added is no lower."""
    zero_hidden_rows: bool
    """Whether the weights are zeros when every score is -inf, and not NaN."""
    zero_nan_rows: bool
    """Whether they are zeros whenever they would be NaN."""

    def __post_init__(self) -> None:
        indices = filter(None, (self.key.index, self.last_key))
        self._depend_on(filter(None, (self.score, self.mask, self.keep)), indices)


def apply(dtype: DType, function: Callable[..., Value], *inputs: Term) -> Term:
    return Apply(dtype, function, inputs)


def _unchanged(_: Hardware, x: Value) -> Value:
    return x


def converted(term: Term, dtype: DType) -> Term:
    return term if term.dtype == dtype else apply(dtype, _unchanged, term)


def choose(mask: Mask, then: Term, otherwise: Term) -> Term:
    if never_holds(mask):
        return otherwise
    # A masked load is zero already, and a bare load can be copied to LDS without registers.
    zero_filled = (
        isinstance(otherwise, Literal)
        and repr(float(otherwise.number)) == "0.0"
        and all(isinstance(x, Load) and set(mask) <= set(x.mask) for x in alternatives(then))
    )
    return then if not mask or zero_filled else Choose(then.dtype, mask, then, otherwise)


def alternatives(term: Term) -> list[Term]:
    """The terms between which only masks choose, such as a concat's parts, or else `term` alone."""
    found = bottom_up([term], lambda x: (x.then, x.otherwise) if isinstance(x, Choose) else ())
    return [x for x in found if not isinstance(x, Choose)]


def keeping_checks(value: Term, others: Iterable[Term]) -> Term:
    """`value`, with the checks under `others` made even if it has no use for those terms."""
    checking = [x for x in others if any(isinstance(y, Checked) for y in terms_under([x]))]
    used = set(terms_under([value])) if checking else set()
    lost = tuple(x for x in checking if x not in used)
    return After(value.dtype, value, lost) if lost else value


def terms_under(roots: Iterable[Term]) -> list[Term]:
    """Every term that `roots` use, each after its operands."""
    return list(bottom_up(roots, lambda term: term.operands))
