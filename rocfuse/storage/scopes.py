"""The shapes that a kernel with symbols is launched at. A measurement holds only for those."""

import json
from dataclasses import dataclass

from rocfuse.errors import Error
from rocfuse.extents.atoms import Symbol
from rocfuse.runtime import schema
from rocfuse.runtime.template import Formula

Guard = tuple[Formula, ...]
"""It holds where all of these are at least zero."""


@dataclass(frozen=True)
class Place:
    """Among a dispatch's variants. The guards for 32 bits depend on configs, and are left out."""

    guard: Guard
    earlier: tuple[Guard, ...]


@dataclass(frozen=True)
class Scope:
    symbols: tuple[Symbol, ...]
    """As the Program has them. The kernel's own have narrower ranges and other typical values."""
    is_narrow: bool
    places: tuple[Place, ...]
    """Several, if equal kernels are to become one."""

    def __str__(self) -> str:
        return json.dumps(self, default=schema.encode)

    @staticmethod
    def parse(text: str) -> "Scope":
        try:
            data = json.loads(text)
        except (TypeError, ValueError, RecursionError):
            raise Error("invalid program: a kernel's tuning_scope is not JSON text") from None
        scope: Scope = schema.decode(Scope, data, "tuning_scope")
        return scope
