"""One kernel, ready to be launched on NumPy arrays."""

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rocfuse.checking.simulator.atomics import CounterBuffer
from rocfuse.checking.simulator.batch import Batch, coordinates
from rocfuse.checking.simulator.counters import Counters
from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.checking.simulator.global_memory import AddressSpace, GlobalBuffer
from rocfuse.checking.simulator.lds import Lds
from rocfuse.checking.simulator.ordering import Ordering
from rocfuse.checking.simulator.pointers import Pointer
from rocfuse.checking.simulator.races import Touch
from rocfuse.checking.simulator.scheduling import Order, in_order, run_together
from rocfuse.checking.simulator.scratch import ScratchBuffer
from rocfuse.checking.simulator.translation import translate
from rocfuse.checking.simulator.values import uniform
from rocfuse.runtime.format.manifest import Dim3
from rocfuse.types.datatypes import Array

Argument = Array | int | GlobalBuffer | AddressSpace

_MOST_BLOCK_THREADS = 1024
_BATCH_THREADS = 8192
"""This is enough to hide the interpreter's overhead, while values still fit in the cache."""


class SimulatedKernel:
    def __init__(self, target_ir: str) -> None:
        self._translation = translate(target_ir)
        self.name = self._translation.name
        self.parameters = self._translation.parameters

    def launch(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[Argument],
        outputs: Sequence[int],
        written: Sequence[Array | None] | None = None,
        dynamic_lds_bytes: int = 0,
        count: bool = False,
        *,
        workgroups: Iterable[int | Sequence[int]] | None = None,
        names: Sequence[str] | None = None,
        scratch: Sequence[int] = (),
        order: Order = "forward",
        resident: bool = False,
        at_once: int | None = None,
        in_part: Container[int] = (),
    ) -> Counters:
        """Run the grid, changing arrays in place.

        `outputs` are the positions in `args` of the arrays that the kernel must write in full; it
        may write no other. `written` has for each argument None, or a flag for each element: an
        input may be read only where it is set, and an output's is set as it is written.
        `workgroups` picks part of the grid, by linear ids or (x, y, z), and then outputs may be
        left unfinished. `names` are for the arguments in a fault's message.

        `scratch` are the positions of the flags, and of the arrays that the kernel may read and
        write in part, which start unwritten except where `written` is set. `order` is that of the
        workgroups and their atomics. `resident` declares that they all run at once. The
        outputs `in_part` need not be written in full.

        With `at_once`, so many workgroups run together, and the next starts when one ends.
        """
        grid3, block3 = self._extents(grid), self._extents(block)
        self._check_geometry(grid3, block3)
        self._check_positions(len(args), outputs, scratch)
        values = [
            self._bind(
                position,
                f"'{names[position]}'" if names else f"argument {position}",
                arg,
                written[position] if written else None,
                position in outputs,
                position in scratch,
            )
            for position, arg in enumerate(args)
        ]
        self._check_overlap(args, values, outputs, scratch)
        counters, threads = Counters(), math.prod(block3)
        chip, static_bytes = self._translation.chip, self._translation.static_lds_bytes
        known_touches: dict[Any, Touch] = {}
        ordering, takes_turns = Ordering(chip, threads), resident or at_once is not None

        def start(ids: Array) -> Batch:
            lds = Lds(len(ids), threads, static_bytes, dynamic_lds_bytes, known_touches)
            counted = counters if count else None
            return Batch(chip, grid3, block3, ids, lds, counted, ordering, takes_turns)

        # Workgroups in lockstep could not wait for each other, so resident ones run apart.
        most = 1 if takes_turns else max(1, _BATCH_THREADS // threads)
        numbers = self._batches(grid3, most, workgroups, order)
        batches, at_once = map(start, numbers), at_once or (math.prod(grid3) if resident else 1)
        with np.errstate(all="ignore"):
            run_together(self.name, self._translation.code, batches, values, at_once, order)
        if workgroups is None:
            for position in outputs:
                if position not in in_part:
                    self._check_finished(values[position])
            for position, value in enumerate(values):
                memory = value.memory if isinstance(value, Pointer) else None
                if isinstance(memory, CounterBuffer) and position not in self._translation.faults:
                    self._check_zero(memory, "is left at")
        return counters

    def _batches(
        self, grid: Dim3, most: int, workgroups: Iterable[int | Sequence[int]] | None, order: Order
    ) -> Iterator[Array]:
        ids: Sequence[int] = range(math.prod(grid))
        if workgroups is not None:
            ids = list(dict.fromkeys(self._linear_id(grid, chosen) for chosen in workgroups))
        if ids := in_order(ids, order):
            size = math.ceil(len(ids) / math.ceil(len(ids) / most))
            for start in range(0, len(ids), size):
                yield np.array(ids[start : start + size], np.int64)

    def _linear_id(self, grid: Dim3, chosen: int | Sequence[int]) -> int:
        x, y, z = chosen if isinstance(chosen, Sequence) else coordinates(int(chosen), grid)
        if not all(0 <= index < extent for index, extent in zip((x, y, z), grid)):
            raise self._fault(f"workgroup {chosen} is not in the grid {grid}")
        return x + grid[0] * (y + grid[1] * z)

    def _extents(self, extents: Sequence[int]) -> Dim3:
        if len(extents) > 3 or any(extent < 1 for extent in extents):
            raise self._fault(f"{tuple(extents)} is not one to three positive extents")
        x, y, z = (*map(int, extents), 1, 1, 1)[:3]
        return x, y, z

    def _check_geometry(self, grid: Dim3, block: Dim3) -> None:
        known_block, known_grid = self._translation.known_block, self._translation.known_grid
        if math.prod(block) > _MOST_BLOCK_THREADS:
            raise self._fault(f"block {block} has more than {_MOST_BLOCK_THREADS} threads")
        if known_block not in (None, block):
            raise self._fault(f"compiled for block {known_block} but launched with {block}")
        if known_grid and any(extent > known for extent, known in zip(grid, known_grid)):
            raise self._fault(f"compiled for grid {known_grid} but launched with {grid}")

    def _check_positions(self, count: int, outputs: Sequence[int], scratch: Sequence[int]) -> None:
        if count != len(self.parameters):
            raise self._fault(f"takes {len(self.parameters)} arguments, not {count}")
        for what, positions in (("outputs", outputs), ("scratch", scratch)):
            if not all(0 <= i < count and self.parameters[i].shape for i in positions):
                raise self._fault(f"{what} {list(positions)} are not all positions of buffers")
        if both := set(outputs) & set(scratch):
            raise self._fault(f"argument {min(both)} cannot be both an output and scratch")

    def _bind(
        self,
        position: int,
        name: str,
        arg: Argument,
        written: Array | None,
        is_output: bool,
        is_scratch: bool,
    ) -> GlobalBuffer | AddressSpace | Pointer | Array:
        parameter = self.parameters[position]
        dtype = parameter.dtype
        if isinstance(arg, GlobalBuffer | AddressSpace):
            return Pointer(arg) if parameter.is_pointer else arg
        if not parameter.shape:
            bits = 1 if dtype.kind == "b" else 8 * dtype.itemsize
            is_integer = isinstance(arg, int | np.integer) and not parameter.is_float
            if not is_integer or not -(2 ** (bits - 1)) <= int(arg) < 2**bits:
                raise self._fault(f"{name} must be an integer that fits {dtype}")
            return uniform(int(arg) % 2**64, np.uint64).astype(dtype)
        if not isinstance(arg, np.ndarray) or not arg.flags.c_contiguous:
            raise self._fault(f"{name} must be a contiguous array")
        if arg.nbytes % dtype.itemsize:
            raise self._fault(f"{name} has {arg.nbytes} bytes, not a whole number of {dtype}")
        if (is_output or is_scratch) and not arg.flags.writeable:
            role = "an output" if is_output else "scratch"
            raise self._fault(f"{name} is {role}, but its array is read-only")
        data = np.asarray(arg).reshape(-1).view(np.uint8).view(dtype)
        if parameter.is_pointer:
            if not is_scratch:
                raise self._fault(f"{name} points to flags, so it must be scratch")
            flags = CounterBuffer(name, data)
            if position not in self._translation.faults:
                self._check_zero(flags, "starts at")
            return Pointer(flags)
        if written is not None:
            if written.size != data.size or written.dtype != bool or not written.flags.c_contiguous:
                raise self._fault(
                    f"the written mask of {name} must be {data.size} contiguous bools"
                )
            written = written.reshape(-1)
        if is_scratch:
            return ScratchBuffer(name, position, data, written)
        return GlobalBuffer(name, position, data, written, is_output)

    def _check_overlap(
        self,
        args: Sequence[Any],
        values: list[Any],
        outputs: Sequence[int],
        scratch: Sequence[int],
    ) -> None:
        for changed, other in itertools.product((*outputs, *scratch), range(len(args))):
            if other != changed and np.may_share_memory(args[changed], args[other]):
                role = "output" if changed in outputs else "scratch"
                raise self._fault(f"{role} {values[changed].name} overlaps {values[other].name}")

    def _check_zero(self, flags: CounterBuffer, verb: str) -> None:
        if (wrong := np.flatnonzero(flags.values)).size:
            raise self._fault(
                f"flag {wrong[0]} of {flags.name} {verb} {flags.values[wrong[0]]}, but flags "
                "must be zero before and after a launch"
            )

    def _check_finished(self, output: Any) -> None:
        missing, first = output.unwritten()
        if missing:
            raise self._fault(
                f"output {output.name} is left partly unwritten: "
                f"{missing} elements, the first at offset {first}"
            )

    def _fault(self, problem: str) -> SimulationFault:
        return SimulationFault(f"kernel '{self.name}': {problem}")
