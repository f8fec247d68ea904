"""How offsets and masks vary across the elements that one thread handles as a vector."""

from dataclasses import dataclass

from rocfuse.elements.index import Atom, DivMod, Index, Mask, Var, constant, mask_of
from rocfuse.types.extents.symbolic import Symbolic, typical

_SHORTEST_RUN = 8
"""A run of fewer vectors than this breaks too often to be worth a branch."""


def lane_variable(lanes: int) -> Var:
    return Var("lane", lanes)


def at_lane(index: Index, lane: Var, number: int) -> Index:
    return index.substitute({lane: constant(number)})


def mask_at_lane(mask: Mask, lane: Var, number: int) -> Mask:
    return mask_of(*(at_lane(condition, lane, number) for condition in mask))


def varies(lane: Var, *indices: Index) -> bool:
    return any(lane in index.variables for index in indices)


def _fixed_stride(index: Index, lane: Var) -> int | None:
    stride = index.stride(lane)
    return None if isinstance(stride, Symbolic) else stride


def split_mask(mask: Mask, lane: Var) -> tuple[Mask, Mask]:
    """Split a mask into the conditions that all lanes agree on, and the rest."""
    shared, own = [], []
    for condition in mask:
        # A bound that falls between vectors loses the lane when counted in vectors.
        step = abs(_fixed_stride(condition, lane) or 0) * lane.extent
        coarse = condition // step if step else condition
        if varies(lane, coarse):
            own.append(condition)
        else:
            shared.append(coarse)
    return mask_of(*shared), tuple(own)


def for_all_lanes(mask: Mask, lane: Var) -> Mask:
    shared, own = split_mask(mask, lane)
    conditions = list(shared)
    for condition in own:
        stride = _fixed_stride(condition, lane)
        tightest = range(lane.extent) if stride is None else [0 if stride > 0 else lane.high]
        conditions += [at_lane(condition, lane, number) for number in tightest]
    return mask_of(*conditions)


@dataclass(frozen=True)
class Run:
    """Where `unbroken` holds, lane `n` is at `start + n * stride`."""

    start: Index
    stride: int
    unbroken: Mask


def run_of(offset: Index, lane: Var) -> Run | None:
    """Express `offset` as a run over lanes, assuming that no division in it carries."""
    unbroken: list[Index] = []

    def without_carry(atom: Atom, operand: Index) -> Index:
        if isinstance(atom, Var):
            return atom.index
        if isinstance(atom, DivMod) and operand.stride(lane) == 1:
            period = (
                atom.modulus if atom.divisor == 1 and atom.modulus is not None else atom.divisor
            )
            if typical(period) >= _SHORTEST_RUN * lane.extent:
                first = at_lane(operand, lane, 0)
                unbroken.append(period - lane.extent - first % period)
                return atom.over(first) + (lane.index if atom.divisor == 1 else 0)
        return atom.over(operand)

    if offset.stride(lane) is None:
        offset = offset.rewrite(frozenset([lane]), without_carry)
    stride = offset.stride(lane)
    return None if stride is None else Run(at_lane(offset, lane, 0), stride, mask_of(*unbroken))


def strands_of(offset: Index, lane: Var) -> list[Index]:
    """If the lanes take turns among a few contiguous runs, the lanes of each, over a shorter lane.

    A channel shuffle reads so. For any other offset the list is empty.
    """
    for count in (n for n in (2, 4) if lane.extent % (2 * n) == 0):
        short = lane_variable(lane.extent // count)
        strands = [short.index * count + first for first in range(count)]
        if all(offset.substitute({lane: x}).stride(short) == 1 for x in strands):
            return strands
    return []


def contiguous_runs(cells: list[Index]) -> list[tuple[int, int]]:
    """The first slot and the length of each run of neighbouring cells."""
    starts = [n for n, cell in enumerate(cells) if n == 0 or cell != cells[n - 1] + 1]
    return [(start, end - start) for start, end in zip(starts, [*starts[1:], len(cells)])]
