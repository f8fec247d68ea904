"""What the planner leaves in front of a large convolution, and what it stores."""

import numpy as np
import pytest
from support.checked import conv, relu
from support.graphs import graph
from support.plans import planned

from rocfuse.dialects import constants


def filters(*shape):
    return constants.create(np.resize(np.arange(7), shape).astype(np.float16), "w")


def prologue(body, arch="gfx950", side=64, taps=3):
    """The ops that join a convolution of 128 channels. `body` can ask for images of its own."""

    def whole(b, x):
        def image(channels, shrink=1):
            return conv(b, x, filters(channels, 8, 1, 1), stride=shrink)

        return conv(b, body(b, image), filters(128, 128, taps, taps), pad=taps // 2)

    return (
        planned(graph(whole, f"4x8x{side}x{side}xf16"), arch).ops[-1].removesuffix("conv").strip()
    )


def joined(first):
    return lambda b, image: b.concat([image(first), image(128 - first)], 1)


def doubled(b, x):
    return b.reshape(
        b.expand(b.reshape(x, (4, 128, 32, 1, 32, 1)), (4, 128, 32, 2, 32, 2)), (4, 128, 64, 64)
    )


def shuffled(b, image):
    groups = b.reshape(joined(64)(b, image), (4, 2, 64, 64, 64))
    return b.reshape(b.transpose(groups, (0, 2, 1, 3, 4)), (4, 128, 64, 64))


def rectified(b, image):
    return relu(b, joined(64)(b, image))


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (joined(66), ""),
        (lambda b, image: b.slice(image(256), 1, 128, 256), "slice"),
        (lambda b, image: doubled(b, image(128, 2)), "expand"),
        (shuffled, ""),
        (rectified, ""),
    ],
)
def test_only_views_that_keep_plain_vectors_are_fused(body, fused):
    assert prologue(body) == fused


@pytest.mark.parametrize(
    ("arch", "widths", "fused"),
    [
        ("gfx950", (256, 128), True),
        ("gfx950", (96, 96), False),
        ("sm_90", (96, 96), True),
        ("sm_90", (96, 32, 32, 32), False),
    ],
)
def test_a_slice_should_lie_in_one_part_of_a_concat(arch, widths, fused):
    """Without buffer loads, each lane can choose between two equal parts."""

    def body(b, *parts):
        return b.op("hip.matmul", b.concat(parts, 1), filters(sum(widths), 8192))

    plan = planned(graph(body, *(f"8192x{width}xf16" for width in widths)), arch)
    assert plan.ops == (["concat matmul"] if fused else ["concat", "matmul"])


def test_arithmetic_is_stored_ahead_of_an_upsample():
    def body(b, image):
        return doubled(b, relu(b, b.concat([image(64, 2), image(64, 2)], 1)))

    assert prologue(body) == "expand"


def test_a_small_product_loses_less_than_a_launch():
    def body(b, x):
        return conv(b, relu(b, x), filters(128, 128, 1, 1))

    assert planned(graph(body, "1x128x16x16xf16"), "gfx950").ops == ["max conv"]


@pytest.mark.parametrize(("widths", "fused"), [((64, 32), True), ((64, 32, 32, 32, 32), False)])
def test_a_patch_affords_a_few_unequal_parts(widths, fused):
    def body(b, *parts):
        image = b.concat([b.transpose(x, (0, 3, 1, 2)) for x in parts], 1)
        return conv(b, image, filters(32, sum(widths), 3, 3), pad=1)

    plan = planned(graph(body, *(f"1x128x128x{width}xf16" for width in widths)), "sm_90")
    assert len(plan.ops) == (1 if fused else 2)
