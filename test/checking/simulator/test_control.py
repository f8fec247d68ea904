"""Divergent branches and loops, and exchanges between lanes."""

import numpy as np
import pytest
from support.simulated_kernels import kernel

from rocfuse.checking.simulator.faults import SimulationFault

GRID = 5


def run(body, block=64, chip="gfx1100"):
    """`body` makes the index %r; the result has a row for each workgroup."""
    body += f"""
        %row = arith.muli %bid, %c{block} : index
        %to = arith.addi %row, %tid : index
        memref.store %r, %out[%to] : memref<?xindex, 1>"""
    out = np.zeros((GRID, block), np.int64)
    kernel("%out: memref<?xindex, 1>", body, chip).launch([GRID], [block], [out], [0])
    return out.tolist()


def table(function, block=64):
    return [[function(bid, tid) for tid in range(block)] for bid in range(GRID)]


@pytest.mark.filterwarnings("error")
def test_nested_branches_with_garbage_in_inactive_lanes():
    body = """%nonzero = arith.cmpi ne, %tid, %c0 : index
        %r = scf.if %nonzero -> index {
          %low = arith.cmpi ult, %tid, %bid : index
          %inner = scf.if %low -> index { scf.yield %c7 : index } else {
            %q = arith.divui %c100, %tid : index
            scf.yield %q : index
          }
          scf.yield %inner : index
        } else { scf.yield %bid : index }"""
    assert run(body) == table(lambda b, t: b if t == 0 else 7 if t < b else 100 // t)


@pytest.mark.parametrize("start", ["%c3", "%bid", "%tid"])
@pytest.mark.parametrize("stop", ["%c0", "%c20", "%bid", "%tid"])
def test_loops_with_any_mix_of_bounds(start, stop):
    body = f"""%sum:2 = scf.for %i = {start} to {stop} step %c2
            iter_args(%a = %c1, %b = %bid) -> (index, index) {{
          %fixed = arith.muli %tid, %c3 : index
          %inner = scf.for %j = %i to %c9 step %c4 iter_args(%s = %a) -> index {{
            %outer = arith.addi %i, %fixed : index
            %term = arith.addi %outer, %j : index
            %next = arith.addi %s, %term : index
            scf.yield %next : index
          }}
          scf.yield %b, %inner : index, index
        }}
        %r = arith.subi %sum#0, %sum#1 : index"""

    def model(bid, tid):
        values = {"%c0": 0, "%c3": 3, "%c20": 20, "%bid": bid, "%tid": tid}
        a, b = 1, bid
        for i in range(values[start], values[stop], 2):
            a, b = b, a + sum(i + 3 * tid + j for j in range(i, 9, 4))
        return a - b

    assert run(body) == table(model)


def test_a_loop_that_would_hang():
    with pytest.raises(SimulationFault, match=r"scf.for .* thread 0 .* step is not positive"):
        run("scf.for %i = %c0 to %c4 step %tid {}\n%r = arith.constant 0 : index")


def shuffled(mode, offset, width, guard="ult, %c0, %c1"):
    return f"""%mine = arith.index_cast %tid : index to i32
        %offset = arith.index_cast {offset} : index to i32
        %width = arith.constant {width} : i32
        %taking_part = arith.cmpi {guard} : index
        %r = scf.if %taking_part -> index {{
          %theirs, %valid = gpu.shuffle {mode} %mine, %offset, %width : i32
          %wide = arith.index_cast %theirs : i32 to index
          %checked = arith.select %valid, %wide, %c999 : index
          scf.yield %checked : index
        }} else {{ scf.yield %c0 : index }}"""


@pytest.mark.parametrize(("chip", "wave"), [("gfx942", 64), ("gfx1201", 32), ("sm_90", 32)])
def test_shuffles_stay_within_a_wave(chip, wave):
    for mode, offset, model in [
        ("xor", "%c17", lambda b, t: t ^ 17),
        ("down", "%c3", lambda b, t: t + 3 if t % wave + 3 < wave else 999),
        ("up", "%c3", lambda b, t: t - 3 if t % wave >= 3 else 999),
        ("idx", "%bid", lambda b, t: t - t % wave + b),
    ]:
        assert run(shuffled(mode, offset, wave), 128, chip) == table(model, 128), mode


def test_a_shuffle_may_be_skipped_by_whole_waves():
    body = shuffled("xor", "%c1", 32, guard="uge, %tid, %c32")
    assert run(body) == table(lambda b, t: t ^ 1 if t >= 32 else 0)


def test_a_narrow_shuffle_takes_the_first_lanes():
    assert run(shuffled("xor", "%c1", 16), block=16) == table(lambda b, t: t ^ 1, 16)


@pytest.mark.parametrize(
    ("body", "block", "thread"),
    [
        (shuffled("xor", "%c1", 32, guard="ult, %tid, %c40"), 64, 40),
        (shuffled("xor", "%c1", 32), 48, 48),
        (shuffled("xor", "%c1", 16), 64, 16),
        (shuffled("xor", "%c1", 64), 64, 0),
    ],
)
def test_a_shuffle_with_the_wrong_lanes(body, block, thread):
    with pytest.raises(SimulationFault, match=f"gpu.shuffle .* thread {thread} .* divergent"):
        run(body, block)


def test_a_ballot_has_a_bit_for_each_active_lane_that_agrees():
    body = """%late = arith.cmpi uge, %tid, %bid : index
        %early = arith.cmpi ult, %tid, %c40 : index
        %r = scf.if %late -> index {
          %votes = rocdl.ballot %early : i32
          %wide = arith.index_castui %votes : i32 to index
          scf.yield %wide : index
        } else { scf.yield %c999 : index }"""
    assert run(body) == table(lambda b, t: 999 if t < b else 2**32 - 2**b if t < 32 else 0xFF)


def test_readfirstlane_takes_the_first_active_lane():
    body = """%mine = arith.index_cast %tid : index to i32
        %late = arith.cmpi uge, %tid, %bid : index
        %r = scf.if %late -> index {
          rocdl.sched.barrier none
          %first = rocdl.readfirstlane %mine : i32
          %wide = arith.index_cast %first : i32 to index
          scf.yield %wide : index
        } else { scf.yield %c999 : index }"""
    assert run(body) == table(lambda b, t: 999 if t < b else b if t < 32 else 32)
