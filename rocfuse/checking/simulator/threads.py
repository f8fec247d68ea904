"""Thread and workgroup ids, hints to the scheduler, and exchanges between the lanes of a wave."""

import numpy as np

from rocfuse.checking.simulator.batch import Batch, coordinates
from rocfuse.checking.simulator.chips import Chip
from rocfuse.checking.simulator.faults import Unsupported, Violation, first_true
from rocfuse.checking.simulator.semantics import Constant, Effect, Function, Meaning, Rule, keyword
from rocfuse.checking.simulator.values import spread, type_of, uniform
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array

_TIMING = (
    *("rocdl.sched.barrier", "rocdl.s.setprio", "rocdl.s.sleep"),
    *("rocdl.s.waitcnt", "rocdl.s.wait.dscnt"),
)
"""These ops only affect timing. The simulator never relies on them to order accesses."""
_SOURCE_LANE: dict[str, Function] = {
    "xor": np.bitwise_xor,
    "down": np.add,
    "up": np.subtract,
    "idx": lambda lane, offset: offset + 0 * lane,
}


def _position(op: ir.Operation, chip: Chip) -> Meaning:
    axis = "xyz".index(keyword(op, "dimension"))

    def thread_id(batch: Batch) -> Array:
        if batch.block[axis] == 1:
            return uniform(0)
        ids: Array = coordinates(np.arange(batch.threads), batch.block)[axis]
        return ids.reshape(1, 1, -1)

    def block_id(batch: Batch) -> Array:
        ids: Array = coordinates(batch.workgroups, batch.grid)[axis]
        return uniform(ids[0]) if (ids == ids[0]).all() else ids.reshape(1, -1, 1)

    functions: dict[str, Function] = {
        "gpu.thread_id": thread_id,
        "gpu.block_id": block_id,
        "gpu.block_dim": lambda batch: uniform(batch.block[axis]),
        "gpu.grid_dim": lambda batch: uniform(batch.grid[axis]),
    }
    return Effect(functions[op.name])


def _shuffle(op: ir.Operation, chip: Chip) -> Meaning:
    source_lane = _SOURCE_LANE[keyword(op, "mode")]

    def shuffle(batch: Batch, value: Array, offset: Array, width: Array) -> tuple[Array, Array]:
        lane = batch.lanes
        _require_first_lanes(batch, width)
        source = source_lane(lane, offset)
        valid = (source >= 0) & (source < width)
        thread = np.arange(batch.threads) + np.where(valid, source - lane, 0)
        value = spread(value, (*value.shape[:2], batch.threads))
        if thread.shape[1] == 1:
            return value.take(thread.ravel(), axis=2, mode="clip"), valid
        return np.take_along_axis(value, np.minimum(thread, batch.threads - 1), axis=2), valid

    return Effect(shuffle)


def _require_first_lanes(batch: Batch, width: Array) -> None:
    """In a wave that reaches a shuffle, exactly the first `width` lanes must be active."""
    wave_size = batch.chip.wave_size
    if width.size == 1 and width.item() == wave_size:
        batch.whole_waves()
        return
    active, widths = batch.by_wave(batch.active), batch.by_wave(width)[..., :1]
    wrong = (active != (np.arange(wave_size) < widths)) | (widths > wave_size)
    if (wrong := wrong & active.any(axis=3, keepdims=True)).any():
        _, group, wave, lane = first_true(wrong)
        problem = "divergent control flow: the active lanes are not the shuffle's first `width`"
        raise Violation(problem, group, wave * wave_size + lane)


def _ballot(op: ir.Operation, chip: Chip) -> Meaning:
    """A bit for each lane, which is set if the lane is active and its condition holds."""
    dtype = type_of(op.result).dtype
    if dtype.itemsize * 8 != chip.wave_size:
        raise Unsupported("the result must have one bit for each lane of a wave")

    def ballot(batch: Batch, condition: Array) -> Array:
        bits = np.packbits(batch.by_wave(condition & batch.active), axis=3, bitorder="little")
        words = np.ascontiguousarray(bits).view(dtype)
        return batch.from_waves(words.repeat(chip.wave_size, axis=3))

    return Effect(ballot)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("gpu.thread_id", "gpu.block_id", "gpu.block_dim", "gpu.grid_dim"), _position),
    "gpu.lane_id": lambda op, chip: Effect(lambda batch: batch.lanes),
    "gpu.shuffle": _shuffle,
    "llvm.readsteadycounter": lambda op, chip: Effect(lambda batch: uniform(batch.ordering.now)),
    "rocdl.ballot": _ballot,
    "rocdl.readfirstlane": lambda op, chip: Effect(Batch.first_lane),
    **dict.fromkeys(_TIMING, lambda op, chip: Constant(None)),
}
