"""What the symbols' values make of a Program's state."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.format.template import Formula
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import of, possibly, symbols_in, terms_of
from rocfuse.types.extents.values import substitute


class Limit(NamedTuple):
    """The values that a length may have at the start of a run, and what that run adds."""

    length: str
    least: int
    most: int
    growth: int


class StateLayout:
    def __init__(
        self,
        manifest: Manifest,
        symbols: Mapping[str, Symbol],
        expression: Callable[[Formula], int],
    ) -> None:
        self.forms = {form.buffer: form for form in manifest.state or ()}
        self.buffers = manifest.types("state")
        """The types of the whole buffers, with the lengths' words and the word for failure."""
        for name, tensor in self.buffers.items() if manifest.template else ():
            shape = manifest.template.types[name].shape  # type: ignore[union-attr]
            self.buffers[name] = TensorType(tuple(map(expression, shape)), tensor.dtype)
        self.symbols = symbols
        self.caches = {x.length: x for x in reversed(self.forms.values()) if x.length is not None}
        """For each length, the first cache that has it."""
        self.growths = {name: expression(form.growth) for name, form in self.caches.items()}
        self.types = {name: self.buffers[name] for name in self.forms}
        """The types that the model has for these inputs."""
        for name, form in self.forms.items():
            if form.length is not None:
                length = symbols[form.length]
                if possibly(self.buffers[name].shape[form.axis] != length.most):
                    raise Error(f"invalid program: its cache {name!r} has another capacity")
                self.types[name] = self.buffers[name].with_extent(form.axis, of(length))
        sizing = symbols_in(*(n for tensor in self.buffers.values() for n in tensor.shape))
        self._sizing = [symbol.name for symbol in sizing]
        self._sized = lru_cache(8)(self._buffers_of)

    def to_solve_with(self, inputs: Mapping[str, TensorType]) -> dict[str, TensorType]:
        """The state that gives symbols their values, with 0 for each axis that gives none."""
        found = {}
        for name, form in self.caches.items():
            blank = TensorType((0,) * self.types[form.buffer].rank, self.types[form.buffer].dtype)
            found[form.buffer] = blank.with_extent(form.axis, of(self.symbols[name]))
        known = {symbol for x in (*inputs.values(), *found.values()) for symbol in x.symbols}
        for name, tensor in self.types.items():
            if not known.issuperset(tensor.symbols):
                found[name] = tensor
                known.update(tensor.symbols)
        return found

    def outline(self) -> dict[str, str]:
        """What Programs must agree on to share it. Each run checks the other extents."""
        outline = dict.fromkeys(self.buffers, "a word")
        for name, form in self.forms.items():
            outline[name] = f"{self.types[name].dtype} of rank {self.types[name].rank}"
            if form.length is not None:
                room = self.symbols[form.length].most
                outline[name] += f" with {form.length!r} of {room} rows on axis {form.axis}"
        return outline

    def limits(self, values: Mapping[str, int], slacks: Iterable[int]) -> list[Limit]:
        """Ranges in which `slacks` stay >= 0 and the run fits, if only the lengths change."""
        others = {name: value for name, value in values.items() if name not in self.caches}
        growths = {name: substitute(growth, others) for name, growth in self.growths.items()}
        low = {name: self.symbols[name].least for name in growths}
        high = {name: self.symbols[name].most - growth for name, growth in growths.items()}
        for slack in (substitute(slack, others) for slack in slacks):
            for symbol in symbols_in(slack):
                name, scale = symbol.name, terms_of(slack).get((symbol,), 0)
                if symbols_in(rest := slack - scale * of(symbol)):
                    low[name] = high[name] = values[name]
                elif scale > 0:
                    low[name] = max(low[name], -(rest // scale))
                else:
                    high[name] = min(high[name], rest // -scale)
        return [Limit(name, low[name], high[name], growth) for name, growth in growths.items()]

    def buffers_at(self, values: Mapping[str, int]) -> Mapping[str, TensorType]:
        """The same object comes back for all lengths."""
        return self._sized(*[values[name] for name in self._sizing])

    def _buffers_of(self, *numbers: int) -> Mapping[str, TensorType]:
        values = dict(zip(self._sizing, numbers))
        return {name: tensor.at(values) for name, tensor in self.buffers.items()}

    def lengths_after(self, values: Mapping[str, int]) -> dict[str, int]:
        """Raises Error if the run would not fit."""
        lengths = {}
        for name, growth in self.growths.items():
            held, added, room = values[name], substitute(growth, values), self.symbols[name].most
            if not 0 <= held + added <= room:
                raise Error(
                    f"the cache {self.caches[name].buffer!r} is full: it holds {held} of {room} "
                    f"rows, and this run adds {added}; reset the state, or compile with a higher "
                    f"maximum for the symbol {name!r}"
                )
            lengths[name] = held + added
        return lengths
