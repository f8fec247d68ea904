"""A Program's state as C tables."""

from collections.abc import Callable, Iterator

from rocfuse.export.extents import Extents
from rocfuse.export.text import braces
from rocfuse.runtime.shapes.planner import Planner
from rocfuse.types.state import length_buffer


def state_rows(planner: Planner) -> Iterator[str]:
    """An `rf_state` for each."""
    layout, lengths = planner.state, list(planner.state.caches)
    for name, form in layout.forms.items():
        solved = planner.solved_state.get(name)
        must_be_written = solved is not None and any(x.name not in lengths for x in solved.symbols)
        length = "RF_NONE" if form.length is None else lengths.index(form.length)
        yield braces(length, form.axis, must_be_written)


def length_rows(planner: Planner, extents: Extents, number: Callable[[str], int]) -> Iterator[str]:
    """An `rf_length` for each. `number` gives a buffer's."""
    for name, form in planner.state.caches.items():
        growth = extents.of(planner.state.growths[name])
        yield braces(
            extents.symbol_numbers[name], growth, number(length_buffer(name)), number(form.buffer)
        )
