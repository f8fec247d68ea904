import numpy as np
import pytest
from support.checked import checked, counters, only_kernel, with_config
from support.graphs import graph

from rocfuse.checking.inputs import random_inputs

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151", "sm_90"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ("100x8xf32", [1]),
        ("37x9xf16", [1]),
        ("5x1000xf16", [1]),
        ("3x4099xf32", [1]),
        ("2x30000xbf16", [1]),
        ("300x72xf16", [0]),
        ("301x35xf32", [0]),
        ("6x20x7x9xf32", [1, 3]),
        ("6x20x7x9xf64", [0, 2]),
        ("50x70xi8", [0, 1]),
        ("4x300xi64", [1]),
    ],
)
def test_sums(arch, shape, axes):
    module = graph(lambda b, x: b.op("hip.reduce_sum", x, b.integers(axes)), shape)
    assert all(k.kind == "reduction" for k in checked(module, arch).manifest.kernels.values())


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
@pytest.mark.parametrize("length", [5, 24, 197, 384, 4096])
def test_softmax_reads_its_row_once(arch, length):
    program = checked(graph(lambda b, x: b.op("hip.miopen.softmax", x), f"6x{length}xf16"), arch)
    if length % 8 == 0:
        assert counters(program)[0].bytes_read == 6 * length * 2


@pytest.mark.parametrize("lanes", [1, 4, 64, 256])
def test_a_row_too_long_for_registers(lanes):
    module = graph(lambda b, *xs: b.op("hip.layer_norm", *xs), "3x20001xf32", "20001xf32")
    program = checked(with_config(module, f"reduce:v1:lanes={lanes},vector=4", "gfx942"))
    assert only_kernel(program).resources.scratch_bytes == 0


@pytest.mark.parametrize(("lanes", "vector"), [(8, 1), (16, 4), (128, 2)])
def test_the_bits_do_not_depend_on_how_rows_lie_in_memory(lanes, vector):
    config = f"reduce:v1:lanes={lanes},vector={vector}"

    def total(axis, shape):
        module = graph(
            lambda b, x: b.op("hip.reduce_sum", x, b.integers([axis]), keepdims=0), shape
        )
        return checked(with_config(module, config, "gfx1151"), "gfx1151")

    by_rows, by_columns = total(1, "24x777xf32"), total(0, "777x24xf32")
    [x] = random_inputs(by_rows.inputs, 0).values()
    np.testing.assert_array_equal(by_rows.run([x], "sim")[0], by_columns.run([x.T], "sim")[0])


def test_a_sum_of_many_inputs_keeps_fewer_chunks_in_flight():
    def body(b, first, *others):
        for x in others:
            first = b.op("hip.add", first, x)
        return b.op("hip.reduce_sum", first, b.integers([1]))

    module = with_config(
        graph(body, *["2x2300xf32"] * 33), "reduce:v1:lanes=64,vector=4", "gfx1201"
    )
    kernel = only_kernel(checked(module, "gfx1201"))
    assert kernel.resources.scratch_bytes == 0
    assert kernel.target_ir.count('"vector.load"') == 33  # one chunk for each turn of the loop
