"""The limits on its symbols within which a narrow kernel is right."""

import math

from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import Atom, Call, of, symbols_in, terms_of

_COARSE = 1024


class Guard:
    """A launch checks every slack, so those that follow from another are left out."""

    def __init__(self) -> None:
        self.slacks: list[int] = []
        self._seen: set[int] = set()

    def assume(self, slack: int) -> None:
        """Assume that the expression is >= 0."""
        if slack in self._seen:
            return
        self._seen.add(slack)
        new = _as_limit(slack) if _counts_up(slack) else slack
        if not any(_implies(old, new) for old in self.slacks):
            self.slacks = [*(old for old in self.slacks if not _implies(new, old)), new]


def _counts_up(slack: int) -> bool:
    return all(atom.least >= 0 for atoms in terms_of(slack) for atom in atoms)


def _as_limit(slack: int) -> int:
    """A constant less some sizes. It is at most `slack`, so it is the stricter of the two."""
    kept = ((atoms, n) for atoms, n in terms_of(slack).items() if n < 0 or not atoms)
    return sum(n * math.prod(map(_rounded_up, atoms)) for atoms, n in kept)


def _rounded_up(atom: Atom) -> int:
    """The same for the quotients of neighbouring numbers, which unrolled code has many of."""
    if isinstance(atom, Symbol) or atom.function != "div" or not symbols_in(atom.arguments[1]):
        return of(atom)
    number, divisor = atom.arguments
    offset = terms_of(number).get((), 0)
    return of(Call("div", number - offset + max(offset + -offset % _COARSE, _COARSE), divisor))


def _implies(strict: int, loose: int) -> bool:
    """Whether each size takes at least as large a share of the limit in `strict` as in `loose`."""
    ours, theirs = terms_of(strict), terms_of(loose)
    our_limit, their_limit = ours.get((), 0), theirs.get((), 0)
    if min(our_limit, their_limit) <= 0 or not (_counts_up(strict) and _counts_up(loose)):
        return strict == loose
    # The sizes' factors are negative, so the lesser quotient is the larger share.
    return all(
        ours.get(x, 0) * their_limit <= theirs.get(x, 0) * our_limit for x in {*ours, *theirs}
    )
