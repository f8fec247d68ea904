"""The shapes that a kernel with symbols is launched at. A measurement holds only for those."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from rocfuse.runtime.format import schema
from rocfuse.runtime.format.template import Formula
from rocfuse.support.errors import Error
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.text import parse
from rocfuse.types.extents.values import substitute

Guard = tuple[Formula, ...]
"""A guard holds where all of these are >= 0."""


@dataclass(frozen=True)
class Place:
    """A kernel's place among a dispatch's variants, less the config-dependent 32-bit guards."""

    guard: Guard
    earlier: tuple[Guard, ...]


@dataclass(frozen=True)
class Scope:
    symbols: tuple[Symbol, ...]
    """The Program's symbols. The kernel's own have narrower ranges and other typical values."""
    is_narrow: bool
    places: tuple[Place, ...]
    """There are several if equal kernels will be merged."""

    def __str__(self) -> str:
        return json.dumps(self, default=schema.encode)

    def slacks(self, guard: Guard) -> list[int]:
        """Parse one of its guards into expressions over its symbols."""
        symbols = {symbol.name: symbol for symbol in self.symbols}
        return [parse(x, symbols) if isinstance(x, str) else x for x in guard]

    def picks(self, values: Mapping[str, int]) -> bool:
        """Whether a run at these values takes this variant."""

        def holds(guard: Guard) -> bool:
            return all(substitute(slack, values) >= 0 for slack in self.slacks(guard))

        return any(holds(x.guard) and not any(map(holds, x.earlier)) for x in self.places)

    @staticmethod
    def parse(text: str) -> "Scope":
        try:
            data = json.loads(text)
        except (TypeError, ValueError, RecursionError):
            raise Error("invalid program: a kernel's tuning_scope is not JSON text") from None
        scope: Scope = schema.decode(Scope, data, "tuning_scope")
        return scope
