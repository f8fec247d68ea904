"""The shapes that choose between kernel schedules: broadcasts, tails, transposes and reductions."""

from collections.abc import Iterator
from functools import partial

from rocfuse.checking.selftest.graphs import relu, single, tensor
from rocfuse.checking.selftest.recipe import Named, Recipe, by_reference
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.ops.reductions import INNERMOST
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Shape

_BROADCASTS = (
    ("f32", "f32"),
    ("7xf16", "1xf16"),
    ("16x4096xf16", "16x4096xf16"),
    ("61x1097xf16", "61x1097xf16"),
    ("2x16x24x24xf16", "16x1x1xf16"),
    ("37x1031xf16", "1031xf16"),
    ("37x1031xbf16", "37x1xbf16"),
    ("3001x3xf32", "3xf32"),
    ("65x1xf32", "1x33xf32"),
    ("5x1x7x16xi8", "3x1x16xi8"),
    ("1001xi64", "1001xi64"),
)
_TRANSPOSES = (
    ("128x192xf16", (1, 0)),
    ("635x88xf16", (1, 0)),
    ("67x131xf32", (1, 0)),
    ("2x3x40x40xf32", (0, 2, 3, 1)),
    ("2x40x40x3xf16", (0, 3, 1, 2)),
    ("2x12x5x6xbf16", (3, 1, 2, 0)),
    ("130x140xi8", (1, 0)),
    ("40x50xi64", (1, 0)),
)
_REDUCTIONS = (
    ("100x8xf32", (1,)),
    ("37x9xf16", (1,)),
    ("5x1000xf16", (1,)),
    ("3x4099xf32", (1,)),
    ("2x30000xbf16", (1,)),
    ("4x300xi64", (1,)),
    ("300x72xf16", (0,)),
    ("301x35xf32", (0,)),
    ("6x20x7x9xf32", (1, 3)),
    ("6x20x7x9xf64", (0, 2)),
    ("50x70xi8", (0, 1)),
)


def cases() -> Iterator[Named]:
    for x, y in _BROADCASTS:
        yield f"elementwise/{x},{y}", partial(by_reference, _chain, x, y)
    for x in ("33x257xf16", "33x257xf32"):
        yield f"elementwise/{x}/fast", partial(by_reference, _quotient, x, x, numerics="fast")
    for x, perm in _TRANSPOSES:
        yield f"transpose/{x}/{''.join(map(str, perm))}", partial(_transposed, x, perm)
    for x, axes in _REDUCTIONS:
        yield f"reduction/{x}/axes={''.join(map(str, axes))}", partial(_reduced, x, axes)
    for x, axes in (("2x9x70x40xf16", (2, 3)), ("2x9x70x40xf32", (3,)), ("2x5x7x24xf16", (1,))):
        yield f"reduction/{x}/channels-last={axes[0]}", partial(_reduced_image, x, axes)
    for x in ("6x24xf16", "6x197xbf16", "6x4096xf32"):
        yield f"reduction/{x}/softmax", partial(by_reference, single("hip.miopen.softmax"), x)
    for length, dtype in ((768, "f16"), (20001, "f32")):
        types = f"3x{length}x{dtype}", f"{length}x{dtype}"
        yield f"reduction/{types[0]}/norm", partial(by_reference, single("hip.layer_norm"), *types)


def _chain(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    return relu(b, b.op("hip.mul", b.op("hip.add", x, y), x))


def _quotient(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.op("hip.div", b.op("hip.add", b.op("hip.mul", x, y), x), y)


def _transposed(spelling: str, perm: Shape) -> Recipe:
    def body(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
        return b.op("hip.add", b.transpose(b.op("hip.neg", x), perm), y)

    source = tensor(spelling)
    turned = "".join(f"{source.shape[axis]}x" for axis in perm) + str(source.dtype)
    return by_reference(body, spelling, turned)


def _reduced(spelling: str, axes: Shape) -> Recipe:
    def body(b: Builder, x: ir.Value) -> list[ir.Value]:
        # Rounding could hide an element that a long sum leaves out, but not from a maximum.
        return [b.op(f"hip.reduce_{fold}", x, b.integers(axes)) for fold in ("sum", "max")]

    return by_reference(body, spelling)


def _reduced_image(spelling: str, axes: Shape) -> Recipe:
    def body(b: Builder, x: ir.Value) -> list[ir.Value]:
        inputs = b.transpose(x, (0, 3, 1, 2)), b.integers(axes)
        return [b.op(f"hip.reduce_{fold}", *inputs, **{INNERMOST: 1}) for fold in ("sum", "max")]

    return by_reference(body, spelling)
