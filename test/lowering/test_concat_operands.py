"""A concat in front of a product loads each vector once, from the part that has it."""

import numpy as np
import pytest
from support.checked import checked, conv, counters, only_kernel, with_config
from support.graphs import graph

import rocfuse
from rocfuse.dialects import constants

pytestmark = pytest.mark.sweep

TILE = "contract:v1:mPerBlock=32,nPerBlock=32,kPerBlock=32,kpack=1,numWaves=1,numStages=3"


def convolution(arch, channels):
    """The parts are channels-last."""
    taps = np.random.default_rng(0).standard_normal((32, 3, 3, sum(channels))).astype(np.float16)

    def body(b, *parts):
        x = b.concat([b.transpose(part, (0, 3, 1, 2)) for part in parts], 1)
        filters = constants.create(taps.transpose(0, 3, 1, 2).copy(), "filters")
        return conv(b, x, filters, pad=1)

    return checked(graph(body, *(f"1x5x6x{n}xf16" for n in channels)), arch)


def product(arch, body, *inputs):
    module = graph(lambda b, w, *xs: b.op("hip.matmul", body(b, *xs), w, transB=1), *inputs)
    return checked(with_config(module, TILE, arch), arch)


def accesses(program):
    [counts] = counters(program)
    return counts.global_accesses, counts.lds_accesses


@pytest.mark.parametrize(
    ("arch", "widths"),
    [("gfx942", (32, 64, 32)), ("sm_90", (8, 96, 24)), ("gfx950", (96, 32)), ("gfx1151", (64, 64))],
)
def test_it_takes_the_route_of_a_plain_operand(arch, widths):
    parts = (f"40x{n}xf16" for n in widths)
    joined = product(arch, lambda b, *xs: b.concat(xs, 1), "32x128xf16", *parts)
    plain = product(arch, lambda _, x: x, "32x128xf16", "40x128xf16")
    assert only_kernel(joined).resources.lds_bytes == only_kernel(plain).resources.lds_bytes
    assert arch == "sm_90" or accesses(joined) == accesses(plain)


@pytest.mark.parametrize(
    ("arch", "channels"),
    [
        ("gfx950", (16, 8, 24)),
        ("sm_90", (16, 32)),
        ("gfx1151", (128, 128)),
        ("gfx942", (12, 20)),
    ],
)
def test_a_convolution_pads_every_part(arch, channels):
    assert len(convolution(arch, channels).report()["launches"]) == 1


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_parts_may_be_rows(arch):
    product(arch, lambda b, *xs: b.concat(xs, 0), "32x72xf16", "1x72xf16", "44x72xf16")


def rolled(b, x):
    for axis, shift, extent in ((0, 2, 5), (1, 3, 8)):
        x = b.concat([b.slice(x, axis, shift, extent), b.slice(x, axis, 0, shift)], axis)
    return x


def rejoined(b, x):
    return b.concat([b.slice(x, 2, *ends) for ends in ((0, 3), (3, 40), (40, 64))], 2)


@pytest.mark.parametrize("body", [rolled, rejoined])
def test_slices_of_one_buffer_are_one_load(body):
    plain, moved = (product("gfx942", x, "32x64xf16", "5x8x64xf16") for x in (lambda _, x: x, body))
    assert accesses(moved) == accesses(plain)


def test_a_last_part_of_one_row_ends_with_the_sum():
    """Past the end of K, its infinities would meet zeros."""
    shapes = (32, 20), (19, 32), (1, 32)
    a, *parts = (np.full(shape, x, np.float16) for shape, x in zip(shapes, (1, 1, np.inf)))
    module = graph(lambda b, x, *rows: b.op("hip.matmul", x, b.concat(rows, 0)), a, *parts)
    program = rocfuse.compile(with_config(module, TILE, "sm_90"), "sm_90")
    [result] = program.run(dict(zip(program.inputs, (a, *parts))), "sim")
    assert np.isposinf(result).all()
