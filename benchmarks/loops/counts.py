"""What the main loop of a kernel's assembly does."""

import math
import re
from collections import deque
from dataclasses import dataclass, replace
from itertools import groupby

from loops.listing import LOADS, kind_of, loops_with

_PASSES = 8
"""More passes round a loop than any load stays in flight."""
_MARKS = {
    "matrix": "M",
    "load": "G",
    "direct_load": "D",
    "lds_read": "r",
    "lds_write": "w",
    "lds_other": "x",
    "spill": "S",
    "reload": "S",
    "invalidation": "I",
    "barrier": "|",
    "priority": "p",
}


@dataclass(frozen=True)
class Loop:
    instructions: list[str]
    trips: int
    """How many slices one pass multiplies, which is more than one if the loop is unrolled."""
    matrix: int
    """16x16 matrix instructions in a trip."""
    cover: int
    """The fewest of those between a global load and the wait for it."""
    valu: float
    """For each 16x16 matrix instruction."""
    copies: float
    """In a trip."""
    invalidations: float
    """In a trip."""
    scratch_bytes: int
    """Of the whole kernel."""

    def outline(self) -> str:
        marks = (
            _MARKS.get(kind_of(x)) if (left := _loads_left_by(x)) is None else f"!({left})"
            for x in self.instructions
        )
        runs = ((mark, len(list(run))) for mark, run in groupby(filter(None, marks)))
        return " ".join(mark + (str(count) if count > 1 else "") for mark, count in runs)


def main_loop(assembly: str, slice_products: int) -> Loop:
    """`slice_products` is the number of multiplications that a wave does for one slice."""
    scratch_bytes = _scratch_bytes(assembly)
    paths = loops_with("matrix", assembly)
    # On gfx90a a loop of f32 instructions stands by, for what the 16-bit ones would flush.
    narrow = [path for path in paths if any(re.match(r"v_mfma\S*f16", x) for x in path)]
    loops = (_measure(path, slice_products, scratch_bytes) for path in narrow or paths)
    return min(loops, key=lambda x: (not _count(x.instructions, *LOADS), x.valu))


def unpacking_loop(assembly: str, slice_products: int, slice_weights: float) -> Loop:
    """Its `valu` is for each weight, of which a lane has `slice_weights` in a trip."""
    if loops_with("matrix", assembly):
        loop = main_loop(assembly, slice_products)
        return replace(loop, valu=loop.valu * loop.matrix / slice_weights)
    [path] = loops_with("load", assembly)
    valu, copies = _count(path, "valu") / slice_weights, sum(map(_copies, path))
    return Loop(path, 1, 0, 0, valu, copies, _count(path, "invalidation"), _scratch_bytes(assembly))


def _scratch_bytes(assembly: str) -> int:
    return int(re.findall(r"\.amdhsa_private_segment_fixed_size (\d+)", assembly)[0])


def _measure(path: list[str], slice_products: int, scratch_bytes: int) -> Loop:
    products = sum(math.prod(_shape(x)) for x in path if kind_of(x) == "matrix")
    trips, matrix = max(1, round(products / slice_products)), sum(map(_weight, path))
    return Loop(
        path,
        trips,
        matrix // trips,
        _cover(path),
        _count(path, "valu") / matrix,
        sum(map(_copies, path)) / trips,
        _count(path, "invalidation") / trips,
        scratch_bytes,
    )


def _count(path: list[str], *kinds: str) -> int:
    return sum(kind_of(instruction) in kinds for instruction in path)


def _shape(instruction: str) -> list[int]:
    return [int(extent) for extent in re.findall(r"_(\d+)x(\d+)x(\d+)", instruction)[0]]


def _weight(instruction: str) -> int:
    return _shape(instruction)[0] // 16 if kind_of(instruction) == "matrix" else 0


def _copies(instruction: str) -> int:
    """A move of a constant or between lanes is no copy. A dual instruction may hold two."""
    move = r"v_(dual_|pk_|accvgpr_)?(mov|read|write)_b\d+(_e\d+)? \S+, [va][\[\d]"
    return len(re.findall(move, instruction))


def _loads_left_by(instruction: str) -> int | None:
    """How many loads may still be in flight after a wait, or None if it is no wait for loads."""
    if found := re.match(r"s_waitcnt .*vmcnt\((\d+)\)|s_wait_loadcnt (\w+)", instruction):
        return int(found[1] or found[2], 0)
    if found := re.match(r"s_wait_loadcnt_dscnt (\w+)", instruction):
        return int(found[1], 0) >> 8
    return None


def _cover(path: list[str]) -> int:
    is_cdna = any(instruction.startswith("v_mfma") for instruction in path)
    counted = (*LOADS, "reload", "store", "spill") if is_cdna else (*LOADS, "reload")
    in_flight: deque[tuple[str, int]] = deque()
    done, gaps = 0, []
    for instruction in path * _PASSES:
        done += _weight(instruction)
        if (kind := kind_of(instruction)) in counted:
            in_flight.append((kind, done))
        elif (left := _loads_left_by(instruction)) is not None:
            while len(in_flight) > left:
                kind, issued = in_flight.popleft()
                gaps += [done - issued] * (kind in LOADS)
    return min(gaps, default=0)
