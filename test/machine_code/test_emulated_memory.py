"""The emulator's loads and stores, on kernels in assembly."""

import numpy as np
import pytest
from support.emulator.assembled import LDS_BYTES, run_assembly
from support.emulator.errors import Fault
from support.emulator.wave import GARBAGE

DATA = np.random.default_rng(0).integers(1, 256, 2048, np.uint8)
WORDS = DATA.view(np.uint32)
each_family = pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "gfx1201"])


def lanes_of(arch):
    return np.arange(64 if arch.startswith("gfx9") else 32)


def descriptor(arch, records, base="s[4:5]", check=3):
    """Makes s[8:11] a raw buffer."""
    flags = 0x27000 | (0 if arch.startswith("gfx9") else check << 28)
    return f"s_mov_b64 s[8:9], {base}; s_mov_b32 s10, {records}; s_mov_b32 s11, {flags};"


def buffer_load(arch, width, registers, records, scalar=0, immediate=0, check=3):
    return f"""{descriptor(arch, records, check=check)} s_mov_b32 s12, {scalar}
        buffer_load_{width} {registers}, v1, s[8:11], s12 offen offset:{immediate}"""


@each_family
@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("records", [2048, 302, 0])
def test_a_buffer_load_checks_each_dword_with_all_three_offsets(arch, count, records):
    width = "dword" if count == 1 else f"dwordx{count}"
    got = run_assembly(arch, buffer_load(arch, width, f"v[4:{3 + count}]", records, 64, 4), DATA)
    starts = 68 + 16 * lanes_of(arch)[:, None] + 4 * np.arange(count)
    assert (got[:, :count] == np.where(starts + 4 <= records, WORDS[starts // 4], 0)).all()
    assert (got[:, count:] == GARBAGE).all()


@each_family
@pytest.mark.parametrize(
    ("width", "dtype"), [("ubyte", "u1"), ("sbyte", "i1"), ("ushort", "u2"), ("sshort", "i2")]
)
def test_a_narrow_buffer_load_is_extended(arch, width, dtype):
    got = run_assembly(arch, buffer_load(arch, width, "v4", 163, immediate=2), DATA)[:, 0]
    size, starts = np.dtype(dtype).itemsize, 2 + 16 * lanes_of(arch)
    wanted = np.where(starts + size <= 163, DATA.view(dtype)[starts // size], 0)
    assert (got.view(np.int32) == wanted).all()


@each_family
def test_a_load_to_half_a_register_keeps_the_other_half(arch):
    body = "v_mov_b32 v4, 7;" + buffer_load(arch, "short_d16_hi", "v4", 2048)
    assert (run_assembly(arch, body, DATA)[:, 0] == WORDS[4 * lanes_of(arch)] << 16 | 7).all()


@each_family
def test_the_scalar_offset_does_not_bring_a_negative_one_back_in_range(arch):
    body = "v_mov_b32 v1, -16;" + buffer_load(arch, "dword", "v4", 2048, scalar=16)
    assert not run_assembly(arch, body, DATA)[:, 0].any()


@each_family
def test_an_unaligned_load_gets_the_right_bytes(arch):
    wanted = DATA[2:-14].view(np.uint32).reshape(-1, 4)[lanes_of(arch)]
    for load in (
        buffer_load(arch, "dwordx4", "v[4:7]", 2048, immediate=2),
        "global_load_dwordx4 v[4:7], v1, s[4:5] offset:2",
    ):
        assert (run_assembly(arch, load, DATA) == wanted).all()


@each_family
def test_a_buffer_store_out_of_range_is_dropped(arch):
    body = f"""{descriptor(arch, 100, "s[6:7]")} s_mov_b32 s12, 0; v_mov_b32 v2, 9
        buffer_store_dword v2, v1, s[8:11], s12 offen; global_load_dword v4, v1, s[6:7]"""
    assert (run_assembly(arch, body)[:, 0] == np.where(lanes_of(arch) < 7, 9, 0)).all()


@pytest.mark.parametrize(
    ("arch", "flags"), [("gfx90a", "slc"), ("gfx942", "nt"), ("gfx1201", "th:TH_LOAD_NT")]
)
def test_a_nontemporal_load_is_a_load(arch, flags):
    body = f"""{buffer_load(arch, "dwordx2", "v[4:5]", 2048)} {flags}
        global_load_dwordx2 v[6:7], v1, s[4:5] offset:8 {flags}"""
    assert (run_assembly(arch, body, DATA) == WORDS.reshape(-1, 4)[lanes_of(arch)]).all()


@each_family
def test_an_access_in_range_but_outside_every_buffer_is_a_fault(arch):
    with pytest.raises(Fault, match="reads 4 bytes at 64 in 'data', of 64"):
        run_assembly(arch, buffer_load(arch, "dword", "v4", 65 + 3), DATA[:64])


def test_rdna_checks_nothing_unless_the_descriptor_asks():
    body = buffer_load("gfx1201", "dword", "v4", 4, check=2)
    assert (run_assembly("gfx1201", body, DATA)[:, 0] == WORDS[:128:4]).all()


@each_family
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("v_mov_b32 v1, 0; global_load_dword v4, v1, s[4:5] offset:2046", "at 2046 in 'data'"),
        ("v_mov_b32 v1, 0; global_load_dword v4, v1, s[4:5] offset:-4", "reads 4 bytes"),
        ("global_store_dword v1, v0, s[4:5]", "'data', which is read-only"),
        ("s_load_dword s8, s[4:5], 0x800", "at 2048 in 'data'"),
        (f"v_mov_b32 v1, {LDS_BYTES - 4}; ds_read_b64 v[4:5], v1", f"the {LDS_BYTES} of LDS"),
        ("again:; s_branch again", "does not end"),
    ],
)
def test_a_planted_fault_is_caught(arch, body, message):
    with pytest.raises(Fault, match=message):
        run_assembly(arch, body, DATA)


def through_lds(load):
    return f"""s_mov_b32 m0, 32; s_mov_b32 s12, 16; {load}; s_waitcnt vmcnt(0)
        v_lshlrev_b32 v1, 4, v0; ds_read_b128 v[4:7], v1 offset:32"""


@pytest.mark.parametrize(("arch", "width", "count"), [("gfx942", "", 1), ("gfx950", "x4", 4)])
@pytest.mark.parametrize(("records", "immediate"), [(2048, 0), (2048, 8), (500, 0)])
def test_a_buffer_load_straight_to_lds_packs_the_lanes(arch, width, count, records, immediate):
    load = f"buffer_load_dword{width} v1, s[8:11], s12 offen offset:{immediate} lds"
    got = run_assembly(arch, descriptor(arch, records) + through_lds(load), DATA).ravel()
    starts = 16 + immediate + 16 * np.arange(64)[:, None] + 4 * np.arange(count)
    loaded = np.where(starts + 4 <= records, WORDS[starts // 4], 0).ravel()
    wanted = np.concatenate([np.full(immediate // 4, GARBAGE), loaded, np.full(256, GARBAGE)])
    assert (got == wanted[:256]).all()


@pytest.mark.parametrize(("arch", "width", "count"), [("gfx942", "", 1), ("gfx950", "x4", 4)])
def test_a_global_load_straight_to_lds_skips_lanes_that_are_off(arch, width, count):
    load = f"s_mov_b32 exec_lo, -2; global_load_lds_dword{width} v1, s[4:5]; s_mov_b64 exec, -1"
    got = run_assembly(arch, through_lds(load), DATA).ravel()[: 64 * count].reshape(64, count)
    assert (got[0] == GARBAGE).all()
    assert (got[1:] == WORDS.reshape(-1, 4)[1:64, :count]).all()


def test_a_write_to_lds_may_come_from_agprs():
    body = """v_accvgpr_write_b32 a2, v0; v_accvgpr_write_b32 a3, v1
        ds_write2_b32 v1, a2, a3 offset1:2; ds_read_b128 v[4:7], v1"""
    wanted = [[lane, GARBAGE, 16 * lane, GARBAGE] for lane in range(64)]
    assert run_assembly("gfx942", body).tolist() == wanted


def test_a_transposing_read_of_lds_gives_each_lane_a_column():
    matrix = np.arange(16 * 16, dtype=np.uint16).reshape(16, 16)
    body = """v_lshlrev_b32 v1, 3, v0; global_load_dwordx2 v[2:3], v1, s[4:5]; s_waitcnt vmcnt(0)
        ds_write_b64 v1, v[2:3] offset:8; ds_read_b64_tr_b16 v[4:5], v1 offset:8"""
    got = run_assembly("gfx950", body, matrix).view(np.uint16)[:, :4]
    assert got.tolist() == [matrix[lane // 16 * 4 :][:4, lane % 16].tolist() for lane in range(64)]


def test_a_transposing_global_load_gives_each_lane_a_column():
    rows = np.arange(32 * 8, dtype=np.uint16).reshape(32, 8)
    got = run_assembly("gfx1201", "global_load_tr_b128 v[4:7], v1, s[4:5]", rows).view(np.uint16)
    assert got.tolist() == [rows[lane // 8 * 8 :][:8, lane % 8].tolist() for lane in range(32)]


@pytest.mark.parametrize(
    ("arch", "flag"), [("gfx942", "sc0"), ("gfx1100", "glc"), ("gfx1201", "th:TH_ATOMIC_RETURN")]
)
def test_an_atomic_add_gives_each_lane_its_own_ticket(arch, flag):
    body = f"v_mov_b32 v1, 0; v_mov_b32 v2, 1; global_atomic_add v4, v1, v2, s[6:7] {flag}"
    assert sorted(run_assembly(arch, body)[:, 0]) == list(lanes_of(arch))
