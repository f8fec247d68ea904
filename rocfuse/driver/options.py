"""The arguments of a compile, checked. All that is here is part of a Program's key in the cache."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rocfuse.frontends.pinned import PinnedValue, PinnedValues
from rocfuse.support import files
from rocfuse.support.choices import FUSIONS, NUMERICS, RECURRENCES, require_choice
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import architecture
from rocfuse.types.datatypes import Shape
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.text import checked_symbol

if TYPE_CHECKING:
    from rocfuse.frontends.host_ops import Pointwise


@dataclass(frozen=True)
class Options:
    arch: str
    fusion: str | None
    """None leaves the choice to the tuning database."""
    numerics: str
    shapes: Mapping[str, Shape]
    symbols: Mapping[str, Symbol]
    dtype: str | None
    plan: Path | None
    ops: Sequence["Pointwise"]
    recurrence: str
    values: PinnedValues
    state: Mapping[str, str]
    """For each output that is kept, the input that it becomes."""

    @staticmethod
    def of(
        arch: str = "gfx942",
        fusion: str | None = None,
        numerics: str = "exact",
        shapes: object = None,
        symbols: object = None,
        dtype: str | None = None,
        plan: object = None,
        ops: Sequence["Pointwise"] = (),
        recurrence: str = "auto",
        values: object = None,
        state: object = None,
    ) -> "Options":
        """Check the arguments of `rocfuse.compile`, which may be of any type."""
        target = architecture(arch)
        require_choice("numerics", numerics, NUMERICS)
        require_choice("fusion planner", "graph" if fusion is None else fusion, FUSIONS)
        require_choice("recurrence path", recurrence, RECURRENCES)
        if not isinstance(dtype, str | None):
            raise Error(f"dtype must be 'f16' or 'bf16', not {dtype!r}")
        pinned = {name: _shape(name, shape) for name, shape in _by_name("shapes", shapes).items()}
        plan_file = None if plan is None else files.as_path(plan, "plan")
        return Options(
            target.name,
            fusion,
            numerics,
            pinned,
            ranges_of(symbols),
            dtype,
            plan_file,
            tuple(ops) if isinstance(ops, Sequence) else ops,  # so that its repr shows its rows
            recurrence,
            values_of(values),
            _state(state),
        )


def ranges_of(symbols: object) -> dict[str, Symbol]:
    """Read the `symbols=` argument, sorted by name."""
    given = sorted(_by_name("symbols", symbols).items(), key=lambda item: ascii(item[0]))
    return {name: _symbol(name, numbers) for name, numbers in given}


def values_of(values: object) -> dict[str, PinnedValue]:
    """Read the `values=` argument, sorted by name."""
    given = sorted(_by_name("values", values).items(), key=lambda item: ascii(item[0]))
    return {name: PinnedValue.of(name, value) for name, value in given}


def _state(state: object) -> dict[str, str]:
    given = _by_name("state", state)
    pairs = {a: b for a, b in given.items() if isinstance(a, str) and isinstance(b, str)}
    if len(pairs) < len(given):
        raise Error("state must map the names of outputs to the names of inputs")
    return dict(sorted(pairs.items()))


def _symbol(name: str, given: Any) -> Symbol:
    try:
        least, typical, most = _integers(given, f"symbol '{name}'")
    except (TypeError, ValueError):
        raise Error(f"symbol '{name}' needs three integers: least, typical and most") from None
    return checked_symbol(name, least, typical, most)


def _by_name(what: str, given: object) -> Mapping[str, object]:
    if not isinstance(given, Mapping | None):
        raise Error(f"{what} must be a mapping from names, not a {type(given).__name__}")
    return given or {}


def _shape(name: str, given: Any) -> Shape:
    try:
        return _integers(given, f"the shape given for '{name}'")
    except TypeError:
        raise Error(f"the shape given for '{name}' is not a sequence of integers") from None


def _integers(given: Any, what: str) -> tuple[int, ...]:
    """Python refuses to print a huge one, as a key or a message would."""
    numbers = tuple(map(operator.index, given))
    if any(n.bit_length() > 128 for n in numbers):
        raise Error(f"{what} has a number that is too large")
    return numbers
