"""A Program's state: the inputs that take their values from its last run.

The device has the true lengths, which a run advances only if it meets no bad data. The host counts
along, so that it can check a run without waiting. After a failure it asks the device again.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rocfuse.runtime.arguments import host_array, listed
from rocfuse.runtime.faults import DataError
from rocfuse.runtime.shapes.planner import Planner, spelled
from rocfuse.runtime.shapes.state import Limit
from rocfuse.runtime.state_storage import HostStorage, Runner, Storage
from rocfuse.support.errors import Error, memory_errors
from rocfuse.types.datatypes import Array, DType, Shape, TensorType
from rocfuse.types.state import FAILED, length_buffer

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Stride:
    """What lets a run on the same inputs be repeated with no more than a look at the lengths."""

    buffers: object
    places: Mapping[str, Any]
    limits: Sequence[Limit]


class State:
    """It starts as zeros, with empty caches. Any thread may use it."""

    def __init__(self, planner: Planner) -> None:
        self.layout = planner.state
        """This is not public."""
        self._lock = threading.RLock()
        self._lengths = dict.fromkeys(self.layout.caches, 0)
        self._storage: Storage = HostStorage()
        self._held: dict[str, TensorType] = {}
        """The buffers that have contents. The others get their shape from the next run."""
        self._ready_for: object = None
        self._runner: Runner | None = None
        self._known_fault: DataError | None = None
        self._is_in_doubt = False

    def __repr__(self) -> str:
        lengths = spelled(self._lengths)
        return f"<rocfuse.State of {listed(self.layout.forms, 3)}{lengths and ', with '}{lengths}>"

    @property
    def types(self) -> dict[str, TensorType]:
        """The inputs that it stands for."""
        return dict(self.layout.types)

    @property
    def lengths(self) -> dict[str, int]:
        """The rows in the caches, by symbol, once the queued runs have ended well."""
        with self._lock:
            self._recover()
            return dict(self._lengths)

    def reset(self) -> None:
        """Start again. The next run may have another batch size."""
        with self._lock:
            try:
                self._wait()
            finally:
                self._lengths = dict.fromkeys(self._lengths, 0)
                self._held, self._ready_for, self._is_in_doubt = {}, None, False
                self._known_fault = self._runner.last_fault(False) if self._runner else None

    @memory_errors()
    def read(self) -> dict[str, Array]:
        """Wait for the queued runs, and copy out what the next one would get, by input name."""
        with self._lock:
            self._wait()
            self._recover()
            return {name: self._contents(name) for name in self.layout.forms}

    @memory_errors()
    def write(self, tensors: Mapping[str, Any]) -> None:
        """Replace some inputs with host arrays. Caches of one length must change together."""
        if not isinstance(tensors, Mapping):
            raise Error(f"the state must be a dict by input name, not {type(tensors).__name__}")
        types = self.layout.types
        for name in (name for name in tensors if name not in types):
            raise Error(f"no state {name!r} (the program's state: {listed(types)})")
        arrays = {
            name: host_array(x, types[name], f"state {name!r}") for name, x in tensors.items()
        }
        with self._lock:
            self._wait()
            self._recover()
            lengths = self._lengths_with(arrays)
            for name, array in arrays.items():
                self._fill(name, array)
            self._lengths = lengths
            self._write_words()

    # The rest is not public.

    def copy(self, planner: Planner) -> "State":
        other = State(planner)
        with self._lock:
            other.write({name: x for name, x in self.read().items() if name in self._held})
        return other

    def solve(self, planner: Planner, shapes: Mapping[str, Shape]) -> Mapping[str, int]:
        """The symbols' values in a run on inputs of these shapes."""
        own = {name: self._shape(name, x) for name, x in planner.solved_state.items()}
        return planner.solve({**shapes, **own})

    @contextmanager
    def turn(
        self, planner: Planner, runner: Runner | None, shapes: Mapping[str, Shape]
    ) -> Iterator[tuple[Mapping[str, int], Mapping[str, Any]]]:
        """Give one run its symbols' values and its buffers. Without a runner it is on the host."""
        with self._lock:
            if runner is not self._runner:
                self.move_to(runner)
            self._recover(look=True)
            values = self.solve(planner, shapes)
            lengths = planner.state.lengths_after(values)
            if (buffers := planner.state.buffers_at(values)) is not self._ready_for:
                self._make_room(buffers, values)
            self._is_in_doubt = True
            yield values, self._storage.places
            self._require_no_new_fault()
            self._lengths, self._is_in_doubt = lengths, False

    def stride(self, planner: Planner, values: Mapping[str, int]) -> Stride:
        """Call this in the turn of the run that is to be repeated."""
        return Stride(self._ready_for, self._storage.places, planner.limits(values))

    def repeat(self, stride: Stride, runner: Runner, launch: Callable[[], T | None]) -> T | None:
        """A short `turn`. It gives None if that is not enough, or if `launch` declines."""
        with self._lock:
            if (
                runner is not self._runner
                or self._is_in_doubt
                or stride.buffers is not self._ready_for
                or stride.places is not self._storage.places
                or runner.last_fault(False) is not self._known_fault
            ):
                return None
            lengths = self._lengths
            for name, least, most, _ in stride.limits:
                if not least <= lengths[name] <= most:
                    return None
            self._is_in_doubt = True
            if (results := launch()) is not None:
                self._require_no_new_fault()
                for name, _, _, growth in stride.limits:
                    lengths[name] += growth
            self._is_in_doubt = False
            return results

    def _require_no_new_fault(self) -> None:
        """One that another thread has found meanwhile holds this run back too."""
        fault = self._runner.last_fault(False) if self._runner else None
        if fault is not None and fault is not self._known_fault:
            raise DataError(fault.message, fault.where)

    def require_fit(self, planner: Planner) -> None:
        """Raises Error unless another Program can work on it."""
        ours, theirs = self.layout.outline(), planner.state.outline()
        for name in (name for name in ours | theirs if ours.get(name) != theirs.get(name)):
            one, other = (x.get(name, "missing") for x in (theirs, ours))
            raise Error(f"cannot share state {name!r}: it is {one} here, and {other} there")

    def freeze(self) -> None:
        """Keep the runs of this turn from advancing it, so that their launches can be repeated."""
        if FAILED in self._held:
            self._storage.put(FAILED, np.array(1, np.int64))

    @memory_errors()
    def move_to(self, runner: Runner | None) -> None:
        """If that fails, as for want of memory, it stays where it was."""
        with self._lock:
            self._wait()
            self._recover()
            old = self._storage
            new = runner.storage(old) if runner else HostStorage()
            for name, tensor in self._held.items() if new is not old else ():
                new.put(name, old.get(name, tensor))
            self._storage, self._runner = new, runner
            self._known_fault = runner.last_fault(False) if runner else None

    def leave(self, runner: Runner) -> None:
        """Come back to the host if `runner`, which is closing, has it. Raises what `wait` does."""
        with self._lock:
            if runner is not self._runner:
                return
            try:
                self._wait()
            except DataError:
                self.move_to(None)
                raise
            except Error:  # a kernel's crash, which its run has reported, leaves nothing to save
                self._runner, self._storage = None, HostStorage()
                self.reset()
            self.move_to(None)

    def _wait(self) -> None:
        if self._runner is not None:
            self._runner.wait()

    def _recover(self, look: bool = False) -> None:
        """Undo what failed runs have left: the host's count, and rows past the true lengths."""
        fault = self._runner.last_fault(look) if self._runner else None
        if fault is self._known_fault and not self._is_in_doubt:
            return
        self._is_in_doubt = True
        self._wait()
        for name in self._lengths:
            if (word := length_buffer(name)) in self._held:
                self._lengths[name] = int(self._storage.get(word, self._held[word]))
        for name, form in self.layout.forms.items():
            if form.length is not None and name in self._held:
                self._fill(name, self._contents(name))
        self._write_words()
        self._known_fault, self._is_in_doubt = fault, False

    def _make_room(self, buffers: Mapping[str, TensorType], values: Mapping[str, int]) -> None:
        for name, tensor in buffers.items():
            if self._held.get(name, tensor).shape != tensor.shape:
                wanted = self.layout.types[name].at(values).shape
                raise Error(
                    f"state {name!r} has shape {self._type(name).shape}, expected {wanted} for "
                    f"{spelled(values)}; reset the state to change its shape"
                )
        for name, tensor in buffers.items():
            if name not in self._held:
                self._storage.clear(name, tensor)
                self._held[name] = tensor
        self._ready_for = buffers

    def _type(self, name: str) -> TensorType:
        """That of its contents. Before it has any, an axis that is open has its typical extent."""
        form, tensor = (
            self.layout.forms[name],
            self._held.get(name) or self.layout.buffers[name].typical,
        )
        return (
            tensor
            if form.length is None
            else tensor.with_extent(form.axis, self._lengths[form.length])
        )

    def _shape(self, name: str, solved: TensorType) -> Shape:
        if name not in self._held and any(x.name not in self._lengths for x in solved.symbols):
            raise Error(
                f"no input gives the shape of state {name!r}, so write it before the first run"
            )
        return self._type(name).shape

    def _contents(self, name: str) -> Array:
        tensor = self._type(name)
        if name not in self._held:
            return np.zeros(tensor.shape, tensor.dtype.numpy)
        return np.array(self._storage.get(name, self._held[name])[_corner(tensor.shape)])

    def _fill(self, name: str, array: Array) -> None:
        """The rows past a cache's length are zeros."""
        form, tensor = (
            self.layout.forms[name],
            TensorType(array.shape, self.layout.types[name].dtype),
        )
        if form.length is not None:
            tensor = tensor.with_extent(form.axis, self.layout.symbols[form.length].most)
        whole = np.zeros(tensor.shape, tensor.dtype.numpy)
        whole[_corner(array.shape)] = array
        self._storage.put(name, whole)
        self._held[name], self._ready_for = tensor, None

    def _write_words(self) -> None:
        words = {FAILED: 0} | {length_buffer(name): n for name, n in self._lengths.items()}
        for name in words.keys() & self.layout.buffers.keys():
            self._storage.put(name, np.array(words[name], np.int64))
            self._held[name] = TensorType((), DType.I64)

    def _lengths_with(self, arrays: Mapping[str, Array]) -> dict[str, int]:
        found: dict[str, tuple[int, str]] = {}
        for name, form in self.layout.forms.items():
            if form.length is None:
                continue
            rows = arrays[name].shape[form.axis] if name in arrays else self._lengths[form.length]
            if rows > (room := self.layout.symbols[form.length].most):
                raise Error(f"state {name!r} has {rows} rows, but the cache has room for {room}")
            if (first := found.setdefault(form.length, (rows, name)))[0] != rows:
                raise Error(
                    f"state {name!r} would have {rows} rows and {first[1]!r} {first[0]}, "
                    f"but both have the length {form.length!r}"
                )
        return {name: rows for name, (rows, _) in found.items()}


def turn_of(
    state: State | None, planner: Planner, runner: Runner | None, shapes: Mapping[str, Shape]
) -> AbstractContextManager[tuple[Mapping[str, int], Mapping[str, Any]]]:
    """`State.turn`, for a Program that may have no state."""
    return (
        state.turn(planner, runner, shapes) if state else nullcontext((planner.solve(shapes), {}))
    )


def _corner(shape: Shape) -> tuple[slice, ...]:
    return tuple(map(slice, shape))
