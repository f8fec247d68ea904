"""Thread and workgroup ids, barriers, and exchanges between the lanes of a wave."""

import re
from functools import partial

import numpy as np

from rocfuse.checking.simulator.batch import Batch, coordinates
from rocfuse.checking.simulator.chips import Chip
from rocfuse.checking.simulator.faults import Unsupported, Violation, first_true
from rocfuse.checking.simulator.semantics import Constant, Effect, Function, Meaning, Rule
from rocfuse.checking.simulator.values import spread, uniform
from rocfuse.datatypes import Array
from rocfuse.mlir import ir

_SOURCE_LANE: dict[str, Function] = {
    "xor": np.bitwise_xor,
    "down": np.add,
    "up": np.subtract,
    "idx": lambda lane, offset: offset + 0 * lane,
}


def _keyword(op: ir.Operation, name: str) -> str:
    """The `x` of `#gpu<dim x>`."""
    return str(re.findall(r"\w+", str(op.attributes[name]))[-1])


def _position(op: ir.Operation, chip: Chip) -> Meaning:
    axis = "xyz".index(_keyword(op, "dimension"))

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


def _lane_id(batch: Batch) -> Array:
    return np.arange(batch.threads).reshape(1, 1, -1) % batch.chip.wave_size


def _synchronize(orders_global_memory: bool, batch: Batch) -> None:
    arrived = None if batch.mask is None else _whole_workgroups(batch.mask)
    batch.lds.races.barrier(arrived)
    if orders_global_memory:
        everyone = arrived is None or arrived.all()
        batch.last_barriers[slice(None) if everyone else arrived] = batch.ordering.tick()


def _whole_workgroups(mask: Array) -> Array:
    arrived = np.asarray(mask.any(axis=2, keepdims=True))
    if (absent := arrived & ~mask).any():
        problem = "divergent control flow: this thread misses a barrier that others reach"
        raise Violation(problem, *first_true(absent)[1:])
    return arrived.ravel()


def _barrier(op: ir.Operation, chip: Chip) -> Meaning:
    if "scope" in op.attributes and _keyword(op, "scope") != "workgroup":
        raise Unsupported("only a workgroup barrier is supported")
    fenced = str(op.attributes["address_spaces"]) if "address_spaces" in op.attributes else None
    if len(op.operands) or (fenced is not None and "workgroup" not in fenced):
        raise Unsupported("only a plain barrier that orders LDS accesses is supported")
    # NVIDIA has one barrier, which orders all memory whatever the op asks for.
    return Effect(partial(_synchronize, chip.is_nvidia or fenced is None or "global" in fenced))


def _shuffle(op: ir.Operation, chip: Chip) -> Meaning:
    source_lane = _SOURCE_LANE[_keyword(op, "mode")]

    def shuffle(batch: Batch, value: Array, offset: Array, width: Array) -> tuple[Array, Array]:
        lane = _lane_id(batch)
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


def _read_first_lane(batch: Batch, value: Array) -> Array:
    if value.shape[2] == 1:
        return value
    first = batch.by_wave(batch.active).argmax(axis=3, keepdims=True)
    chosen = np.take_along_axis(batch.by_wave(value), first, axis=3)
    return batch.from_waves(chosen.repeat(batch.chip.wave_size, axis=3))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("gpu.thread_id", "gpu.block_id", "gpu.block_dim", "gpu.grid_dim"), _position),
    "gpu.lane_id": lambda op, chip: Effect(_lane_id),
    "gpu.barrier": _barrier,
    "gpu.shuffle": _shuffle,
    "gpu.return": lambda op, chip: Constant(None),
    "rocdl.readfirstlane": lambda op, chip: Effect(_read_first_lane),
    "rocdl.sched.barrier": lambda op, chip: Constant(None),
}
