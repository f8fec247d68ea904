"""Loads in which each lane names a run of elements, and the wave deals them out another way.

The layouts must not be derived from the lowering's, or a wrong one would agree with itself.
"""

import numpy as np

from rocfuse.checking.simulator.addressing import Access, Region
from rocfuse.checking.simulator.batch import Batch
from rocfuse.checking.simulator.chips import Chip, Family
from rocfuse.checking.simulator.faults import Unsupported
from rocfuse.checking.simulator.global_memory import GlobalBuffer
from rocfuse.checking.simulator.memory import load_global, touch_lds
from rocfuse.checking.simulator.semantics import (
    Effect,
    Meaning,
    Rule,
    integer_attribute,
)
from rocfuse.checking.simulator.values import spread, type_of
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array


def _deal(batch: Batch, runs: Array, lanes: Array, items: Array) -> Array:
    """Item i of lane l is item `items[i, l]` of the run that lane `lanes[i, l]` has named.

    The tables repeat every so many lanes, which is their second extent.
    """
    count, period = len(runs), lanes.shape[1]
    by_thread = spread(runs, (count, runs.shape[1], batch.threads)).transpose(1, 2, 0)
    firsts = np.arange(0, batch.threads, period)[:, np.newaxis]
    picks = (lanes[:, np.newaxis] + firsts) * count + items[:, np.newaxis]
    picks = picks.reshape(len(lanes), -1)[:, : batch.threads]
    taken: Array = by_thread.reshape(len(by_thread), -1).take(picks, axis=1, mode="clip")
    return taken.swapaxes(0, 1)


def _read_for_wave(
    batch: Batch, view: Region, access: Access, index: Array, mask: Array | None
) -> Array:
    batch.whole_waves()
    touch = touch_lds("read", batch, view, access, index, mask)
    batch.lds.races.read(touch, by_whole_wave=True)
    return batch.lds.load(touch)


def _load_matrix(op: ir.Operation, chip: Chip) -> Meaning:
    """Lane 8t + r gives the address of row r of tile t; each lane gets four bytes of a tile."""
    dtype, tiles = type_of(op.result).dtype, integer_attribute(op, "numTiles")
    transposes, run = op.attributes["transpose"].value, 4 // dtype.itemsize
    is_typed = run in ((2,) if transposes else (2, 4)) and dtype == type_of(op.operands[0]).dtype
    if not is_typed or tiles not in (1, 2, 4):
        raise Unsupported("only 1, 2 or 4 tiles of 16-bit elements, or of bytes in order, are read")
    access = Access(dtype, 4 * run, 16)
    tile, item, lane = np.ix_(range(tiles), range(run), range(32))
    row, column, tile = np.broadcast_arrays(lane // 4, lane % 4 * run + item, tile)
    if transposes:
        row, column = column, row
    lanes, items = (8 * tile + row).reshape(-1, 32), column.reshape(-1, 32)

    def load_matrix(batch: Batch, view: Region, index: Array) -> Array:
        mask = batch.mask if tiles == 4 else batch.active & (batch.lanes < 8 * tiles)
        return _deal(batch, _read_for_wave(batch, view, access, index, mask), lanes, items)

    return Effect(load_matrix)


def _halves(op: ir.Operation, chip: Chip, family: Family, count: int, alignment: int) -> Access:
    if chip.family is not family:
        raise Unsupported(f"{chip.name} has no such instruction")
    result = type_of(op.result)
    is_typed = result.dtype.itemsize == 2 and result.dtype == type_of(op.operands[0]).dtype
    if not is_typed or result.shape != (count,):
        raise Unsupported(f"only {count} elements of the memref's own 16-bit type are supported")
    return Access(result.dtype, count, alignment)


def _transpose_from_lds(op: ir.Operation, chip: Chip) -> Meaning:
    """In `ds_read_b64_tr_b16`, 16 lanes read four rows, and each lane gets a column."""
    access = _halves(op, chip, Family.CDNA4, count=4, alignment=8)
    row, column = np.indices((4, 16))
    lanes, items = 4 * row + column // 4, column % 4

    def load(batch: Batch, view: Region, index: Array) -> Array:
        return _deal(batch, _read_for_wave(batch, view, access, index, batch.mask), lanes, items)

    return Effect(load)


def _transpose_from_global(op: ir.Operation, chip: Chip) -> Meaning:
    """In `global_load_tr_b128`, each of 8 lanes addresses a row and gets a column."""
    access = _halves(op, chip, Family.RDNA4, count=8, alignment=2)
    row, column = np.indices((8, 8))

    def load(batch: Batch, buffer: GlobalBuffer, index: Array) -> Array:
        batch.whole_waves()
        return _deal(batch, load_global(batch, buffer, access, index, batch.mask), row, column)

    return Effect(load)


RULES: dict[str, Rule] = {
    "nvgpu.ldmatrix": _load_matrix,
    "amdgpu.transpose_load": _transpose_from_lds,
    "amdgpu.global_transpose_load": _transpose_from_global,
}
