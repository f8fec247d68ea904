"""AMD's moves between lanes. The expected lanes are written out, as the ISA guides draw them."""

import numpy as np
import pytest
from support.simulated_kernels import kernel

from rocfuse.checking.simulator.faults import SimulationFault

OLD = 1000
"""A lane's old value is this much more than its number."""
PAIR = "!llvm.struct<(i32, i32)>"


def moved(statement, chip="gfx942", block=64, active=None):
    """`statement` makes %r from %x, the thread's number, and %old, in `active` threads."""
    body = f"""%x = arith.index_cast %tid : index to i32
        %old = arith.index_cast %more : index to i32
        %is_active = arith.cmpi ult, %tid, %c{active or block} : index
        %y = scf.if %is_active -> i32 {{
          {statement}
          scf.yield %r : i32
        }} else {{ scf.yield %old : i32 }}
        memref.store %y, %out[%tid] : memref<?xi32, 1>"""
    body = f"%more = arith.addi %tid, %c{OLD} : index\n{body}"
    out = np.zeros(block, np.int32)
    kernel("%out: memref<?xi32, 1>", body, chip).launch([1], [block], [out], [0])
    return out.tolist()


def dpp(control, rows=15, banks=15, bound="false"):
    return f"%r = rocdl.update.dpp %old, %x with {control}, {rows}, {banks}, {bound} : i32"


def permlanex16(low, high, fetches_inactive=0):
    return f"""%low = arith.constant {low:#x} : i32
        %high = arith.constant {high:#x} : i32
        %r = rocdl.permlanex16 %old, %x, %low, %high, {fetches_inactive}, 0 : i32, i32"""


def swap(size, result):
    return f"""%both = rocdl.permlane{size}.swap %old, %x, 0, 0 : (i32, i32) -> {PAIR}
        %r = llvm.extractvalue %both[{result}] : {PAIR}"""


def swizzle(pattern):
    return f"""%pattern = arith.constant {pattern} : i32
        %r = rocdl.ds_swizzle %x, %pattern : (i32, i32) -> i32"""


def rows(*firsts):
    return [first + lane for first in firsts for lane in range(16)]


@pytest.mark.parametrize(
    ("chip", "control", "row"),
    [
        ("gfx942", 0b00_00_11_01, "1300 5744 9b88 dfcc"),
        ("gfx90a", 0x123, "def0 1234 5678 9abc"),
        ("gfx950", 0x140, "fedc ba98 7654 3210"),
        ("gfx942", 0x141, "7654 3210 fedc ba98"),
        ("gfx1030", 0x165, "5476 1032 dcfe 98ba"),
    ],
)
def test_dpp_permutes_each_row(chip, control, row):
    lanes = [int(digit, 16) for digit in row.replace(" ", "")]
    assert moved(dpp(control), chip, 128) == [t // 16 * 16 + lanes[t % 16] for t in range(128)]


def test_a_lane_that_reads_past_its_row_keeps_its_value_or_gets_zero():
    assert moved(dpp(0x102))[16:32] == [*range(18, 32), OLD + 30, OLD + 31]
    assert moved(dpp(0x112, bound="true"))[16:32] == [0, 0, *range(16, 30)]


def test_masks_keep_rows_and_banks_from_being_written():
    expected = [OLD + t for t in range(64)]
    expected[36:40] = [43, 42, 41, 40]
    assert moved(dpp(0x140, rows=0b0100, banks=0b0010, bound="true")) == expected


def test_permlanex16_picks_from_the_other_row():
    lanes = [0, 0, 0, 0, 1, 2, 3, 15, 9, 8, 7, 6, 5, 4, 4, 4]
    expected = [first + lane for first in (16, 0, 48, 32) for lane in lanes]
    assert moved(permlanex16(0xF3210000, 0x44456789), "gfx1201") == expected


def test_swaps_trade_odd_groups_of_the_first_for_even_groups_of_the_second():
    assert moved(swap(16, 0), "gfx950") == rows(OLD, 0, OLD + 32, 32)
    assert moved(swap(16, 1), "gfx950") == rows(OLD + 16, 16, OLD + 48, 48)
    assert moved(swap(32, 0), "gfx950") == rows(OLD, OLD + 16, 0, 16)
    assert moved(swap(32, 1), "gfx950") == rows(OLD + 32, OLD + 48, 32, 48)


def test_a_swizzle_stays_within_32_lanes():
    assert moved(swizzle(0x401F)) == rows(16, 0, 48, 32)
    assert moved(swizzle(1 << 10 | 2 << 5 | 0b11000)) == [t // 8 * 8 + 3 for t in range(64)]


def test_inactive_lanes_do_no_harm_unless_they_are_read():
    assert moved(dpp(0xB1), active=6)[:7] == [1, 0, 3, 2, 5, 4, OLD + 6]
    assert moved(dpp(0x104, banks=1), active=8)[:5] == [4, 5, 6, 7, OLD + 4]


@pytest.mark.parametrize(
    ("statement", "chip", "options", "thread", "source"),
    [
        (dpp(0xB1, bound="true"), "gfx942", {"active": 7}, 6, 7),
        (dpp(0x168), "gfx1100", {"block": 44}, 36, 12),
        (permlanex16(0x76543210, 0xFEDCBA98), "gfx1030", {"active": 20}, 4, 20),
        (swap(32, 0), "gfx950", {"active": 63}, 31, 63),
        (swizzle(0x401F), "gfx90a", {"active": 48}, 32, 48),
    ],
)
def test_reading_an_inactive_lane_is_a_fault(statement, chip, options, thread, source):
    with pytest.raises(SimulationFault, match=f"thread {thread} .* lane {source}, which is inact"):
        moved(statement, chip, **options)


@pytest.mark.parametrize(
    ("statement", "chip", "message"),
    [
        (dpp(0x161), "gfx950", "0x161 is not supported on gfx950"),
        (dpp(0x142), "gfx1100", "0x142 is not supported"),
        (dpp(0xB1), "sm_90", "sm_90 has no such"),
        (permlanex16(0, 0), "gfx942", "gfx942 has no such"),
        (permlanex16(0, 0, -1), "gfx1100", "fetching from inactive lanes"),
        (swap(16, 0), "gfx942", "gfx942 has no such"),
        (swap(16, 0), "gfx1201", "gfx1201 has no such"),
        (swizzle(0x80B1), "gfx942", "only the swizzle's bit-mask mode"),
    ],
)
def test_what_the_chip_or_the_simulator_lacks_is_refused(statement, chip, message):
    with pytest.raises(SimulationFault, match=message):
        moved(statement, chip)
