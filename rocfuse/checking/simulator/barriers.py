"""Barriers, and the end of a kernel, by which every wave must have passed as many as the others.

The hardware only counts arrivals. So when some waves pass a barrier that the others skip, they
are *skewed*: from then on, each of their barriers pairs with the next one of the others. An access
is ordered before another thread's if its thread had passed fewer barriers. With a skew of one,
that is sure once two barriers of the whole workgroup lie between them in the program.
"""

from functools import partial

import numpy as np

from rocfuse.checking.simulator.batch import Batch, Skew
from rocfuse.checking.simulator.chips import Chip
from rocfuse.checking.simulator.faults import Unsupported, Violation, first_true
from rocfuse.checking.simulator.semantics import Effect, Meaning, Rule, describe, keyword
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array

_MISSED = "divergent control flow: this thread misses a barrier that others reach"


def _synchronize(origin: str, fences_global_memory: bool, batch: Batch) -> None:
    if batch.mask is None and batch.skew is None:
        together = np.ones(1, np.bool_)
        batch.lds.races.barrier(together)
    else:
        together = _count_arrivals(origin, fences_global_memory, batch)
    # NVIDIA has one barrier, which orders all memory whatever the op asks for.
    if fences_global_memory or batch.chip.is_nvidia:
        np.copyto(batch.last_barriers, batch.ordering.tick(), where=together)


def _count_arrivals(origin: str, fences_global_memory: bool, batch: Batch) -> Array:
    """Pass a barrier. The result flags the workgroups whose threads all meet at this very one."""
    arriving = batch.active if batch.ended is None else batch.active | batch.ended
    ahead = np.zeros_like(arriving) if batch.skew is None else batch.skew.ahead
    arriving, ahead = np.broadcast_arrays(arriving, ahead)
    waves = batch.by_wave(arriving).any(axis=3, keepdims=True)
    _refuse(batch.from_waves(waves.repeat(batch.chip.wave_size, axis=3)) & ~arriving, _MISSED)
    if fences_global_memory:
        reached = arriving.any(axis=2, keepdims=True)
        _refuse(reached & ~arriving, _MISSED)
        if batch.skew is not None:
            problem = "a barrier cannot order global memory while the waves are skewed"
            _refuse(reached & _behind(ahead), f"{problem}: {_lag(batch.skew)}")
    counts = ahead.astype(np.int8) + arriving
    problem = "divergent control flow: this thread falls two barriers behind others"
    _refuse(counts.max(axis=2, keepdims=True) - counts > 1, problem)

    whole, was_skewed = np.ravel(arriving.all(axis=2)), np.ravel(ahead.any(axis=2))
    ahead = counts > counts.min(axis=2, keepdims=True)
    batch.lds.races.keep_for_another_barrier(whole & was_skewed)
    batch.lds.races.barrier(whole)
    batch.lds.races.drop_kept(~np.ravel(ahead.any(axis=2)))
    batch.skew = Skew(ahead, batch.skew.origin if batch.skew else origin) if ahead.any() else None
    together: Array = whole & ~was_skewed
    return together


def _behind(ahead: Array) -> Array:
    behind: Array = ahead.any(axis=2, keepdims=True) & ~ahead
    return behind


def _lag(skew: Skew) -> str:
    return f"this thread is one barrier behind others, which began at the {skew.origin}"


def _refuse(threads: Array, problem: str) -> None:
    if threads.any():
        raise Violation(problem, *first_true(threads)[1:])


def _barrier(op: ir.Operation, chip: Chip) -> Meaning:
    if "scope" in op.attributes and keyword(op, "scope") != "workgroup":
        raise Unsupported("only a workgroup barrier is supported")
    fenced = str(op.attributes["address_spaces"]) if "address_spaces" in op.attributes else None
    if len(op.operands) or (fenced is not None and "workgroup" not in fenced):
        raise Unsupported("only a plain barrier that orders LDS accesses is supported")
    return Effect(partial(_synchronize, describe(op), fenced is None or "global" in fenced))


def _end(batch: Batch) -> None:
    if batch.skew is not None:
        problem = f"divergent control flow: the kernel ends while {_lag(batch.skew)}"
        _refuse(_behind(batch.skew.ahead), problem)
    # AMD may hand the LDS to another workgroup while such a load is still to write it.
    if not batch.chip.is_nvidia:
        batch.lds.require_no_copies()


def _end_waves(batch: Batch) -> None:
    if len(batch.frames) != 1 or len(batch.workgroups) != 1 or batch.mask is None:
        raise Violation(
            "only some waves of a resident workgroup can end early, in one plain branch"
        )
    batch.whole_waves()
    batch.ended = batch.active
    batch.frames[0].frame.outer_mask = ~batch.ended
    batch.clocks_of(0).retire(batch.ended[0, 0])


RULES: dict[str, Rule] = {
    "gpu.barrier": _barrier,
    "gpu.return": lambda op, chip: Effect(_end),
    **dict.fromkeys(("llvm.amdgcn.endpgm", "llvm.nvvm.exit"), lambda op, chip: Effect(_end_waves)),
}
