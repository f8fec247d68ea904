"""A network's first 8-bit convolution, with blocks of its pixels as channels."""

import numpy as np
import pytest
from support.checked import conv
from support.graphs import graph, main_graph
from support.quantized_products import any_bytes

import rocfuse
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.dialects import constants
from rocfuse.passes.rewrites import stems
from rocfuse.passes.simplify import Simplify
from rocfuse.types.datatypes import DType


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(stems, "LEAST_SUMS", 0)


def stem(x, taps, pads):
    def body(b, x):
        w = constants.create(any_bytes("i8", 16, 3, *taps), "w")
        return conv(b, x, w, b.scalar(77, DType.UI8), stride=2, pad=pads)

    return graph(body, x)


@pytest.mark.parametrize(
    ("extents", "taps", "pads", "is_folded"),
    [
        ((12, 10), (7, 7), (3, 3, 3, 3), True),
        ((8, 6), (3, 3), (0, 0, 1, 1), True),
        ((8, 6), (4, 1), (5, 2, 4, 3), True),
        ((8, 6), (3, 2), (0, 0, 0, 0), True),
        ((9, 6), (3, 3), (1, 1, 1, 1), False),
    ],
)
def test_the_sums_stay_the_same(extents, taps, pads, is_folded):
    x = any_bytes("ui8", 2, 3, *extents)
    module = stem(x, taps, pads)
    [wanted] = evaluate(main_graph(module), [x])
    Simplify().run(module)
    assert ("hip.pad" in str(module)) == is_folded
    np.testing.assert_array_equal(evaluate(main_graph(module), [x])[0], wanted, strict=True)


def test_the_image_is_stored_and_then_loaded_in_vectors():
    x = any_bytes("ui8", 2, 3, 12, 10)
    module = stem(x, (7, 7), (3, 3, 3, 3))
    program = rocfuse.compile(module, "gfx1151", cache=False)
    _, product = program.manifest.kernels.values()
    loads = [line for line in product.target_ir.splitlines() if "buffer.load" in line]
    assert loads and all(line.endswith("vector<4xi32>") for line in loads)
    np.testing.assert_array_equal(program.run([x], "sim")[0], evaluate(main_graph(module), [x])[0])
