"""One kernel, ready to be launched on NumPy arrays."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rocfuse.checking.simulator.batch import Batch, coordinates
from rocfuse.checking.simulator.counters import Counters
from rocfuse.checking.simulator.faults import SimulationFault, Violation
from rocfuse.checking.simulator.global_memory import GlobalBuffer
from rocfuse.checking.simulator.lds import Lds
from rocfuse.checking.simulator.races import Touch
from rocfuse.checking.simulator.translation import translate
from rocfuse.checking.simulator.values import uniform
from rocfuse.datatypes import Array
from rocfuse.runtime.manifest import Dim3

_MOST_BLOCK_THREADS = 1024
_BATCH_THREADS = 8192
"""Enough to hide the interpreter's overhead, and few enough for values to stay in the cache."""


class SimulatedKernel:
    def __init__(self, target_ir: str) -> None:
        self._translation = translate(target_ir)
        self.name = self._translation.name

    def launch(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[Array | int],
        outputs: Sequence[int],
        written: Sequence[Array | None] | None = None,
        dynamic_lds_bytes: int = 0,
        count: bool = False,
        *,
        workgroups: Iterable[int | Sequence[int]] | None = None,
        names: Sequence[str] | None = None,
    ) -> Counters:
        """Run the grid, changing arrays in place.

        `outputs` are the positions in `args` of the arrays that the kernel must write in full; it
        may write no other. `written` has for each argument None, or a flag for each element: an
        input may be read only where it is set, and an output's is set as it is written.
        `workgroups` picks part of the grid, by linear ids or (x, y, z), and then outputs may be
        left unfinished. `names` are for the arguments in a fault's message.
        """
        grid3, block3 = self._extents(grid), self._extents(block)
        self._check_geometry(grid3, block3)
        if len(args) != (wanted := len(self._translation.parameters)):
            raise self._fault(f"takes {wanted} arguments, not {len(args)}")
        if not all(0 <= i < wanted and self._translation.parameters[i].shape for i in outputs):
            raise self._fault(f"outputs {list(outputs)} are not all positions of buffers")
        values = [
            self._bind(
                position,
                f"'{names[position]}'" if names else f"argument {position}",
                arg,
                written[position] if written else None,
                position in outputs,
            )
            for position, arg in enumerate(args)
        ]
        self._check_overlap(args, values, outputs)
        counters, threads = Counters(), math.prod(block3)
        chip, static_bytes = self._translation.chip, self._translation.static_lds_bytes
        known_touches: dict[Any, Touch] = {}
        with np.errstate(all="ignore"):
            for ids in self._batches(grid3, max(1, _BATCH_THREADS // threads), workgroups):
                lds = Lds(len(ids), threads, static_bytes, dynamic_lds_bytes, known_touches)
                self._run(Batch(chip, grid3, block3, ids, lds, counters if count else None), values)
        if workgroups is None:
            for position in outputs:
                self._check_finished(values[position])
        return counters

    def _run(self, batch: Batch, arguments: list[Any]) -> None:
        code = self._translation.code
        registers = [batch, *arguments, *code.registers[1 + len(arguments) :]]
        closures, position, end = code.closures, 0, len(code.closures)
        try:
            while position < end:
                position = closures[position](registers) or position + 1
        except Violation as violation:
            workgroup = coordinates(int(batch.workgroups[violation.group]), batch.grid)
            wave, lane = divmod(violation.thread, batch.chip.wave_size)
            raise self._fault(
                f"{code.origins[position]}, workgroup {workgroup}, thread {violation.thread} "
                f"(wave {wave}, lane {lane}): {violation.problem}"
            ) from None

    def _batches(
        self, grid: Dim3, most: int, workgroups: Iterable[int | Sequence[int]] | None
    ) -> Iterator[Array]:
        ids: Sequence[int] = range(math.prod(grid))
        if workgroups is not None:
            ids = list(dict.fromkeys(self._linear_id(grid, chosen) for chosen in workgroups))
        if ids:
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

    def _bind(
        self, position: int, name: str, arg: Array | int, written: Array | None, is_output: bool
    ) -> GlobalBuffer | Array:
        parameter = self._translation.parameters[position]
        dtype = parameter.dtype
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
        if is_output and not arg.flags.writeable:
            raise self._fault(f"{name} is an output, but its array is read-only")
        data = np.asarray(arg).reshape(-1).view(np.uint8).view(dtype)
        if written is not None:
            if written.size != data.size or written.dtype != bool or not written.flags.c_contiguous:
                raise self._fault(
                    f"the written mask of {name} must be {data.size} contiguous bools"
                )
            written = written.reshape(-1)
        return GlobalBuffer(name, position, data, written, is_output)

    def _check_overlap(
        self, args: Sequence[Array | int], values: list[Any], outputs: Sequence[int]
    ) -> None:
        for output, other in itertools.product(outputs, range(len(args))):
            if other != output and np.may_share_memory(args[output], args[other]):
                raise self._fault(f"output {values[output].name} overlaps {values[other].name}")

    def _check_finished(self, output: Any) -> None:
        missing, first = output.unwritten()
        if missing:
            raise self._fault(
                f"output {output.name} is left partly unwritten: "
                f"{missing} elements, the first at offset {first}"
            )

    def _fault(self, problem: str) -> SimulationFault:
        return SimulationFault(f"kernel '{self.name}': {problem}")
