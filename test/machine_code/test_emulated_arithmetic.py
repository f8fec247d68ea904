"""The emulator's arithmetic and moves between lanes, on kernels in assembly."""

import ml_dtypes
import numpy as np
import pytest
from support.emulator.assembled import run_assembly
from support.emulator.errors import Fault, Unsupported

LOAD = "global_load_dwordx4 v[8:11], v1, s[4:5]; s_waitcnt vmcnt(0);"
ALL = "row_mask:0xf bank_mask:0xf"
KEPT = 99


def small_numbers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-4, 5, shape).astype(dtype)


def lanes_of(arch):
    return range(64 if arch.startswith("gfx9") else 32)


def column(arch, body):
    return run_assembly(arch, body)[:, 0].tolist()


@pytest.mark.parametrize(
    ("arch", "pattern", "source"),
    [
        ("gfx942", "quad_perm:[1,0,3,2]", lambda n: n ^ 1),
        ("gfx942", "row_half_mirror", lambda n: n ^ 7),
        ("gfx942", "row_mirror", lambda n: n ^ 15),
        ("gfx942", "row_ror:4", lambda n: n // 16 * 16 + (n - 4) % 16),
        ("gfx942", "row_shr:3", lambda n: n - 3 if n % 16 >= 3 else None),
        ("gfx942", "row_shl:1", lambda n: n + 1 if n % 16 < 15 else None),
        ("gfx942", "row_bcast:15", lambda n: n // 16 * 16 - 1 if n >= 16 else None),
        ("gfx942", "row_bcast:31", lambda n: 31 if n >= 32 else None),
        ("gfx942", "row_newbcast:5", lambda n: n // 16 * 16 + 5),
        ("gfx1100", "row_xmask:6", lambda n: n ^ 6),
        ("gfx1201", "row_share:2", lambda n: n // 16 * 16 + 2),
        ("gfx1201", "row_ror:8", lambda n: n ^ 8),
    ],
)
def test_dpp_reads_the_right_lane_even_in_place(arch, pattern, source):
    sources = {lane: source(lane) for lane in lanes_of(arch)}
    body = f"v_mov_b32 v4, v0; v_or_b32_dpp v4, v4, v1 {pattern} {ALL}"
    assert column(arch, body) == [n if x is None else x | 16 * n for n, x in sources.items()]
    assert column(arch, f"{body} bound_ctrl:1") == [(x or 0) | 16 * n for n, x in sources.items()]


def test_dpp_leaves_out_masked_lanes_and_those_whose_source_is_off():
    body = f"""v_mov_b32 v4, {KEPT}; s_mov_b32 exec_lo, -2
        v_mov_b32_dpp v4, v0 quad_perm:[1,0,3,2] row_mask:0x5 bank_mask:0x3; s_mov_b64 exec, -1"""
    takes_part = [n > 1 and n // 16 in (0, 2) and n % 16 < 8 for n in range(64)]
    assert column("gfx942", body) == [n ^ 1 if takes_part[n] else KEPT for n in range(64)]


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])
def test_dpp_on_three_operands(arch):
    body = f"v_add3_u32_e64_dpp v4, v0, v1, v0 row_xmask:4 {ALL}"
    assert column(arch, body) == [(n ^ 4) + 17 * n for n in range(32)]


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])
@pytest.mark.parametrize(("name", "flip"), [("permlane16", 15), ("permlanex16", 31)])
def test_a_permutation_of_rows_takes_a_literal_and_works_in_place(arch, name, flip):
    body = f"v_mov_b32 v4, v0; s_mov_b32 s8, 0x89abcdef; v_{name}_b32 v4, v4, s8, 0x01234567"
    assert column(arch, body) == [n ^ flip for n in range(32)]


@pytest.mark.parametrize("width", [16, 32])
def test_a_swap_of_rows(width):
    body = f"v_mov_b32 v4, v0; v_add_u32 v5, 64, v0; v_permlane{width}_swap_b32 v4, v5"
    wanted = [[64 + n - width, 64 + n] if n & width else [n, n + width] for n in range(64)]
    assert run_assembly("gfx950", body)[:, :2].tolist() == wanted


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "gfx1201"])
@pytest.mark.parametrize(
    ("move", "flip"),
    [
        ("ds_swizzle_b32 v4, v4 offset:swizzle(SWAP,16)", 16),
        ("ds_swizzle_b32 v4, v4 offset:swizzle(QUAD_PERM,3,2,1,0)", 3),
        ("v_xor_b32 v2, 21, v0; v_lshlrev_b32 v2, 2, v2; ds_bpermute_b32 v4, v2, v4", 21),
    ],
)
def test_a_shuffle_through_the_lds_crossbar_works_in_place(arch, move, flip):
    assert column(arch, f"v_mov_b32 v4, v0; {move}") == [n ^ flip for n in lanes_of(arch)]


@pytest.mark.parametrize(
    ("arch", "instruction", "dtype"),
    [
        ("gfx942", "v_dot2_f32_f16 v4, v8, v9, v4", np.float16),
        ("gfx942", "v_dot2c_f32_f16 v4, v8, v9", np.float16),
        ("gfx950", "v_dot2_f32_bf16 v4, v8, v9, v4", ml_dtypes.bfloat16),
        ("gfx950", "v_dot2c_f32_bf16 v4, v8, v9", ml_dtypes.bfloat16),
        ("gfx1100", "v_dot2acc_f32_f16 v4, v8, v9", np.float16),
        ("gfx1100", "v_dot2_f32_bf16 v4, v8, v9, v4", ml_dtypes.bfloat16),
        ("gfx1201", "v_dot2_f32_f16 v4, v8, v9, v4", np.float16),
        ("gfx1201", "v_dot2_f32_bf16 v4, v8, v9, v4", ml_dtypes.bfloat16),
    ],
)
def test_dot2(arch, instruction, dtype):
    data = small_numbers(len(lanes_of(arch)), 8, dtype=dtype)
    got = run_assembly(arch, f"{LOAD} v_mov_b32 v4, 0.5; {instruction}", data).view(np.float32)
    assert (got[:, 0] == (data[:, :2] * data[:, 2:4]).astype(np.float32).sum(axis=1) + 0.5).all()


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "gfx1201"])
def test_a_permutation_of_bytes(arch):
    data = np.random.default_rng(0).integers(0, 256, (len(lanes_of(arch)), 16), np.uint8)
    got = run_assembly(arch, f"{LOAD} s_mov_b32 s8, 0x0c070205; v_perm_b32 v4, v9, v8, s8", data)
    assert (got.view(np.uint8)[:, :4] == data[:, [5, 2, 7, 0]] * [1, 1, 1, 0]).all()


@pytest.mark.parametrize(
    ("instruction", "formula"),
    [
        ("v_pk_add_f32 v[8:9], v[8:9], v[10:11] neg_lo:[0,1] neg_hi:[0,1]", lambda a, b: a - b),
        ("v_pk_mul_f32 v[8:9], v[8:9], v[10:11] op_sel_hi:[1,0]", lambda a, b: a * b[:, :1]),
        ("v_pk_mul_f32 v[8:9], v[8:9], 2.0 op_sel_hi:[1,0]", lambda a, b: 2 * a),
        ("v_pk_fma_f32 v[8:9], v[10:11], v[8:9], v[8:9]", lambda a, b: a * b + a),
        ("v_pk_mov_b32 v[8:9], v[8:9], v[8:9] op_sel:[1,0]", lambda a, b: a[:, ::-1]),
        ("v_pk_add_f32 v[8:9], v[10:11], v[8:9] op_sel_hi:[1,0]", lambda a, b: b + a[:, :1]),
    ],
)
def test_packed_f32_works_in_place(instruction, formula):
    data = small_numbers(64, 4)
    got = run_assembly("gfx942", f"{LOAD} {instruction}; v_mov_b64 v[4:5], v[8:9]", data)
    assert (got.view(np.float32)[:, :2] == formula(data[:, :2], data[:, 2:])).all()


def test_a_16_bit_operand_may_be_a_high_register_on_cdna():
    data = small_numbers(64, 8, dtype=np.float16)
    body = f"{LOAD} v_mov_b32 v200, v8; v_add_f16 v130, v200, v9; v_cvt_f32_f16 v4, v130"
    assert (
        run_assembly("gfx942", body, data).view(np.float32)[:, 0] == data[:, 0] + data[:, 2]
    ).all()


@pytest.mark.parametrize(
    ("arch", "body"),
    [
        ("gfx950", "v_maximum3_f32 v4, v20, 0, 0"),
        ("gfx1201", "v_minimum_f32 v4, 1.0, v20"),
        ("gfx942", "v_mov_b64 v[2:3], 0; v_mfma_f32_16x16x16_f16 v[4:7], v[2:3], v[20:21], 0"),
    ],
)
def test_garbage_is_not_lost_on_the_way(arch, body):
    assert np.isnan(run_assembly(arch, body).view(np.float32)[:, 0]).all()


@pytest.mark.parametrize(
    ("shape", "dtype", "left", "right"),
    [
        ("16x16x4_f32", np.float32, "8", "9"),
        ("16x16x16_f16", np.float16, "[8:9]", "[10:11]"),
        ("16x16x16_bf16", ml_dtypes.bfloat16, "[8:9]", "[10:11]"),
        ("16x16x32_f16", np.float16, "[8:11]", "[12:15]"),
    ],
)
def test_the_supplied_mfma_agrees_with_tinygrads(shape, dtype, left, right):
    """Factors in AGPRs take the one, and factors in VGPRs the other."""
    data = small_numbers(4096 // np.dtype(dtype).itemsize, dtype=dtype)
    body = """global_load_dwordx4 {0}[8:11], v1, s[4:5]
        global_load_dwordx4 {0}[12:15], v1, s[4:5] offset:1024; s_waitcnt vmcnt(0)
        v_mfma_f32_{1} v[4:7], {0}{2}, {0}{3}, 1.0"""
    ours, theirs = (run_assembly("gfx950", body.format(x, shape, left, right), data) for x in "av")
    assert (ours.view(np.float32) == theirs.view(np.float32)).all()
    assert len(np.unique(ours)) > 10


def test_wmma_on_rdna3_needs_the_same_factors_in_both_halves():
    body = "v_mov_b32 v8, v0; v_wmma_f32_16x16x16_f16 v[24:31], v[8:15], v[16:23], v[24:31]"
    with pytest.raises(Fault, match="halves of the wave"):
        run_assembly("gfx1100", body)


@pytest.mark.parametrize(
    "body", ["ds_add_u32 v1, v0", "v_mul_f32 v4, v0, v0 mul:2", "s_getpc_b64 s[8:9]"]
)
def test_what_the_emulator_cannot_do_is_not_passed_over(body):
    with pytest.raises(Unsupported, match=body.split()[0]):
        run_assembly("gfx942", body)
