"""The words that an option can take, both in `rocfuse.compile` and in a pass."""

from collections.abc import Sequence

from rocfuse.support.errors import Error

PLANNERS = ("graph", "chains", "none")
FUSIONS = (*PLANNERS, "persistent")
NUMERICS = ("exact", "fast")
RECURRENCES = ("auto", "fused", "per-step")


def require_choice(what: str, given: object, known: Sequence[str]) -> None:
    if not isinstance(given, str) or given not in known:
        raise Error(f"unknown {what} '{given}'; known: {', '.join(known)}")
