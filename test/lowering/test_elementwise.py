import re

import pytest
from support.checked import assembly, checked, counters, only_kernel, relu, with_config
from support.graphs import ARCHITECTURES, graph

import rocfuse
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep


def chain(b, x, y):
    return relu(b, b.op("hip.mul", b.op("hip.add", x, y), x))


def global_accesses(text):
    return re.findall(r"\b(?:global|buffer|flat)_(?:load|store)_(\w+)", text)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_contiguous_chain_has_only_128_bit_accesses(arch):
    program = rocfuse.compile(graph(chain, "64x3x4096xf16", "64x3x4096xf16"), arch=arch)
    assert set(global_accesses(assembly(program))) in ({"dwordx4"}, {"b128"})


def test_odd_extents_keep_128_bit_accesses_outside_the_tail():
    program = checked(graph(chain, "123x1097xf16", "123x1097xf16"))
    [counts] = counters(program)
    vector_accesses = 3 * -(-123 * 1097 // (8 * 64))
    assert vector_accesses <= counts.global_accesses <= vector_accesses + 3
    assert counts.uncoalesced_accesses == 0


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm_90"])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ("f32", "f32"),
        ("7xf16", "1xf16"),
        ("2x16x24x24xf16", "16x1x1xf16"),
        ("37x1031xf16", "1031xf16"),
        ("37x1031xbf16", "37x1xbf16"),
        ("3001x3xf32", "3xf32"),
        ("65x1xf32", "1x33xf32"),
        ("5x1x7x16xi8", "3x1x16xi8"),
        ("1000xi64", "1000xi64"),
    ],
)
def test_broadcasts(arch, x, y):
    checked(graph(chain, x, y), arch)


def test_constant_extents_need_no_division():
    text = assembly(rocfuse.compile(graph(chain, "7x11x13x1031xf32", "11x1x1031xf32")))
    assert "v_mul_hi_u32" in text and "v_rcp" not in text


def test_a_broadcast_operand_is_loaded_once_for_a_vector():
    program = checked(graph(chain, "2x16x64x64xf16", "16x1x1xf16"))
    [counts] = counters(program)
    assert counts.arguments[1].accesses == counts.arguments[0].accesses
    assert counts.arguments[1].bytes_read == 2 * counts.arguments[1].accesses


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151", "sm_90"])
@pytest.mark.parametrize(
    ("shape", "perm"),
    [
        ("128x192xf16", (1, 0)),
        ("635x88xf16", (1, 0)),
        ("67x131xf32", (1, 0)),
        ("2x3x40x40xf32", (0, 2, 3, 1)),
        ("2x40x40x3xf16", (0, 3, 1, 2)),
        ("2x12x5x6xbf16", (3, 1, 2, 0)),
        ("130x140xi8", (1, 0)),
        ("40x50xi64", (1, 0)),
        ("2x3xf32", (1, 0)),
    ],
)
def test_transposes(arch, shape, perm):
    *extents, dtype = shape.split("x")
    other = "x".join([*(extents[axis] for axis in perm), dtype])

    def body(b, x, y):
        return b.op("hip.add", b.transpose(b.op("hip.neg", x), perm), y)

    assert only_kernel(checked(graph(body, shape, other), arch)).resources.lds_bytes > 0


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1151"])
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_both_sides_of_a_transpose_coalesce_without_bank_conflicts(arch, dtype):
    module = graph(lambda b, x: b.transpose(x, (1, 0)), f"256x384x{dtype}")
    [counts] = counters(checked(module, arch))
    assert (counts.uncoalesced_accesses, counts.bank_conflict_cycles) == (0, 0)


@pytest.mark.parametrize(
    ("config", "grid", "block"),
    [
        ("elem:v1:256,1,4,1,0", 40, 256),
        ("elem:v1:64,1,2,1,2", 157, 128),
        ("elem:v1:1000,1,1,1,0", 11, 64),
        ("elem:v1:8192,1,1,2,0", 2, 64),
    ],
)
def test_elem_config_is_obeyed(config, grid, block):
    module = with_config(graph(chain, "10007xf32", "10007xf32"), config, "gfx942")
    [launch] = checked(module).manifest.launches
    assert (launch.grid[0], launch.block[0]) == (grid, block)


def test_hip_ep_s_config_still_transposes_through_lds():
    module = graph(lambda b, x: b.transpose(b.op("hip.abs", x), (1, 0)), "48x80xf32")
    program = checked(with_config(module, "elem:v1:256,1,4,1,0", "gfx942"))
    assert program.manifest.launches[0].grid[0] == 15
    assert only_kernel(program).resources.lds_bytes == 1024


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_product_is_rounded_to_f32_before_it_is_cast(arch):
    module = graph(lambda b, x, y: b.cast(b.op("hip.mul", x, y), DType.F16), "1001xf32", "1001xf32")
    text = assembly(rocfuse.compile(module, arch=arch))
    assert "v_cvt_" in text and "_mix" not in text


def test_exact_numerics_contract_nothing():
    module = graph(lambda b, x, y: b.op("hip.add", b.op("hip.mul", x, y), y), "64xf32", "64xf32")
    assert not re.search(r"v_(pk_)?(fma|mad|fmac|mac)_f32", assembly(rocfuse.compile(module)))


@pytest.mark.parametrize(("groups", "width"), [(2, "dwordx2"), (4, "dword")])
def test_a_channel_shuffle_loads_a_run_from_each_group(groups, width):
    def body(b, x):
        parts = (b.slice(x, 1, n * 32, n * 32 + 32) for n in range(groups))
        return b.concat([b.reshape(part, (512, 32, 1)) for part in parts], 2)

    module = graph(body, f"512x{32 * groups}xf16")
    program = checked(with_config(module, "elem:v1:2048,1,4,1,0", "gfx942"))
    assert set(global_accesses(assembly(program))) == {width, "dwordx4"}
