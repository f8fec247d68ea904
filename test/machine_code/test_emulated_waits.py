"""The emulator's wait counters and barriers: right kernels run, and planted races are caught."""

import numpy as np
import pytest
from support.emulator.assembled import run_assembly
from support.emulator.errors import Fault

DATA = np.arange(1024, dtype=np.uint32)
NOT_LOADED = "target of a load that has not been waited for"
each_family = pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "gfx1201"])


def addresses(arch):
    """Of two waves: v1 gets the address of the thread's dword, and v2 that of its opposite's."""
    size = 64 if arch.startswith("gfx9") else 32
    return f"""v_lshlrev_b32 v1, 2, v0; v_xor_b32 v2, {4 * size}, v1
        v_readfirstlane_b32 s12, v1; s_mov_b32 m0, s12;"""


def opposites(got):
    return np.roll(np.arange(len(got)), len(got) // 2)


def lds_wait(arch):
    return "s_wait_dscnt 0;" if arch == "gfx1201" else "s_waitcnt lgkmcnt(0);"


def barrier(arch):
    return "s_barrier_signal -1; s_barrier_wait -1;" if arch == "gfx1201" else "s_barrier;"


def on_two_waves(arch, body):
    return run_assembly(arch, addresses(arch) + body, DATA, waves=2)[:, 0]


DIRECT = "global_load_lds_dword v1, s[4:5];"
ORDINARY = "global_load_dword v5, v1, s[4:5];"


@pytest.mark.parametrize(
    "loads", [f"{DIRECT} s_waitcnt vmcnt(0)", f"{DIRECT} {ORDINARY} s_waitcnt vmcnt(1)"]
)
def test_a_direct_load_is_there_after_its_wait_and_a_barrier(loads):
    got = on_two_waves("gfx942", f"{loads}; s_barrier; ds_read_b32 v4, v2")
    assert (got == opposites(got)).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"{DIRECT} ds_read_b32 v4, v1", NOT_LOADED),
        (f"{DIRECT} ds_write_b32 v1, v0", NOT_LOADED),
        (f"{DIRECT} s_waitcnt lgkmcnt(0); ds_read_b32 v4, v1", NOT_LOADED),
        (f"{ORDINARY} {DIRECT} s_waitcnt vmcnt(1); ds_read_b32 v4, v1", NOT_LOADED),
        (f"{DIRECT} s_barrier; ds_read_b32 v4, v2", NOT_LOADED),
        (f"{DIRECT} s_waitcnt vmcnt(0); ds_read_b32 v4, v2", "is not behind a wait"),
        (f"ds_read_b32 v4, v2; s_barrier; {DIRECT}", "'s read of LDS byte"),
    ],
)
def test_a_race_with_a_direct_load_is_caught(body, message):
    with pytest.raises(Fault, match=message):
        on_two_waves("gfx942", body)


def test_a_wait_after_the_barrier_comes_too_late_for_other_waves():
    with pytest.raises(Fault, match="LDS byte"):
        on_two_waves("gfx942", f"{DIRECT} s_barrier; s_waitcnt vmcnt(0); ds_read_b32 v4, v2")


@each_family
def test_a_write_is_there_after_its_wait_and_a_barrier(arch):
    got = on_two_waves(
        arch, f"ds_write_b32 v1, v0; {lds_wait(arch)}{barrier(arch)} ds_read_b32 v4, v2"
    )
    assert (got == opposites(got)).all()


@each_family
@pytest.mark.parametrize("between", [lds_wait, barrier])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ds_write_b32 v1, v0", "ds_read_b32 v4, v2"),
        ("ds_read_b32 v4, v1", "ds_write_b32 v2, v0"),
        ("ds_write_b32 v1, v0", "ds_write_b32 v2, v0"),
    ],
)
def test_neither_a_wait_nor_a_barrier_orders_two_waves_alone(arch, between, first, second):
    with pytest.raises(Fault, match="is not behind a wait and then a barrier"):
        on_two_waves(arch, f"{first}; {between(arch)} {second}")


def test_a_split_barrier_does_not_order_what_follows_its_signal():
    body = "s_barrier_signal -1; ds_write_b32 v1, v0; s_wait_dscnt 0; s_barrier_wait -1;"
    with pytest.raises(Fault, match="write of LDS byte"):
        on_two_waves("gfx1201", body + "ds_read_b32 v4, v2")


@pytest.mark.parametrize(
    ("arch", "leaving_one"),
    [
        ("gfx942", "s_waitcnt vmcnt(1)"),
        ("gfx1100", "s_waitcnt vmcnt(1)"),
        ("gfx1201", "s_wait_loadcnt 1"),
        ("gfx1201", "s_wait_loadcnt_dscnt 0x100"),
    ],
)
def test_a_register_is_loaded_only_once_it_is_waited_for(arch, leaving_one):
    loads = f"{ORDINARY} global_load_dword v6, v2, s[4:5]; {leaving_one};"
    got = on_two_waves(arch, loads + "v_mov_b32 v4, v5")
    assert (got == np.arange(len(got))).all()
    with pytest.raises(Fault, match="result of a load that has not been waited for"):
        on_two_waves(arch, loads + "v_mov_b32 v4, v6")


@each_family
def test_two_waves_in_ping_pong_meet_at_barriers_in_different_places(arch):
    """The second wave is one barrier behind, so it reads what the first wrote in the same phase."""
    meet = lds_wait(arch) + barrier(arch)
    body = f"""s_cmp_eq_u32 s12, 0; s_cbranch_scc1 first; {meet} first:
        s_setprio 1; ds_write_b32 v1, v0; ds_read_b32 v4, v2; s_setprio 0; {meet}
        s_cmp_eq_u32 s12, 0; s_cbranch_scc0 done; {meet} ds_read_b32 v4, v2; done:"""
    got = on_two_waves(arch, body)
    assert (got == opposites(got)).all()


@pytest.mark.parametrize(
    ("arch", "wait"),
    [
        ("gfx942", "s_waitcnt vmcnt(0);"),
        ("gfx1100", "s_waitcnt_vscnt null, 0;"),
        ("gfx1201", "s_wait_storecnt 0;"),
        ("gfx1201", "s_wait_storecnt_dscnt 0;"),
    ],
)
def test_an_atomic_may_signal_only_stores_that_were_waited_for(arch, wait):
    store = "global_store_dword v1, v0, s[6:7] offset:8;"
    signal = "v_mov_b32 v1, 0; v_mov_b32 v2, 1; global_atomic_add v1, v2, s[6:7];"
    count = f"{wait}{barrier(arch)} global_load_dword v4, v1, s[6:7]; s_waitcnt vmcnt(0);"
    got = on_two_waves(arch, store + wait + barrier(arch) + signal + count + barrier(arch))
    assert (got == len(got)).all()
    for too_early in (store + lds_wait(arch), store + barrier(arch) + wait):
        with pytest.raises(Fault, match="signals before"):
            on_two_waves(arch, too_early + signal)
