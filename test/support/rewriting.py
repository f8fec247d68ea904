"""Builds a graph, rewrites it, and compares the two under the reference."""

from dataclasses import dataclass

import numpy as np
from support.graphs import graph, main_graph, tensor

from rocfuse import mlir
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.dialects import constants, dispatch, table
from rocfuse.mlir import ir


def sample(like, rng):
    """Random contents for a type. An array stands for itself."""
    if isinstance(like, np.ndarray):
        return like
    type_ = tensor(like)
    if type_.dtype.is_float:
        return np.asarray(rng.standard_normal(type_.shape)).astype(type_.dtype.numpy)
    return rng.integers(0, 2 if type_.dtype.is_bool else 100, type_.shape).astype(type_.dtype.numpy)


class Ops:
    """A Builder with shorthand: `o.mul(x, 0.5)` is a hip.mul by a literal of x's type."""

    def __init__(self, builder):
        self.builder = builder
        self.rng = np.random.default_rng(1)
        self.count = 0

    def __getattr__(self, short):
        if hasattr(self.builder, short):
            return getattr(self.builder, short)
        name = next(
            n for p in ("hip", "hip.miopen", "rocfuse") if (n := f"{p}.{short}") in table.TABLE
        )

        def build(*inputs, **attributes):
            dtype = mlir.type_of([x for x in inputs if isinstance(x, ir.Value)][-1]).dtype
            values = [self._value(x, dtype) for x in inputs]
            return self.builder.op(name, *values, **attributes)

        return build

    def _value(self, x, dtype):
        if isinstance(x, list):
            return self.builder.integers(x)
        if isinstance(x, np.ndarray):
            return constants.create(x)
        return self.builder.scalar(x, dtype) if isinstance(x, int | float) else x

    def weight(self, like):
        """A parameter."""
        self.count += 1
        return constants.create(sample(like, self.rng), f"w{self.count}")

    def literal(self, like):
        return constants.create(sample(like, self.rng))

    def convolve(self, x, *weights, pads=(0, 0, 0, 0), group=1):
        kernel = mlir.type_of(weights[0]).shape[2:]
        steps = {"strides": (1, 1), "dilations": (1, 1)}
        return self.conv(x, *weights, kernel_shape=kernel, pads=pads, group=group, **steps)


def build(body, *inputs):
    return graph(lambda builder, *arguments: body(Ops(builder), *arguments), *inputs)


def operations(module):
    return mlir.ops_in(mlir.body_of(main_graph(module)))


def kernel_ops(module):
    """The ops that are left for the GPU, each with its short name."""
    return [
        ("reshape" if table.TABLE[op.name].is_reshape else op.name.rpartition(".")[2], op)
        for op in operations(module)
        if op.name in table.TABLE and dispatch.PACKED not in op.attributes
    ]


@dataclass
class Outcome:
    module: ir.Module
    before: list
    after: list

    @property
    def names(self):
        return [name for name, _ in kernel_ops(self.module)]

    def views(self, short):
        with self.module.context, ir.Location.unknown():
            return [table.view(op) for name, op in kernel_ops(self.module) if name == short]

    def dtypes(self, short):
        return [str(op.result.dtype) for op in self.views(short)]


def rewrite(passes, body, *inputs, tolerance=0.0):
    """With no tolerance, the results must keep their bits."""
    rng = np.random.default_rng(0)
    arrays = [sample(like, rng) for like in inputs]
    return check(passes, build(body, *inputs), arrays, tolerance)


def check(passes, module, arrays, tolerance):
    before = evaluate(main_graph(module), arrays)
    for each in passes:
        each.run(module)
        module.operation.verify()
    after = evaluate(main_graph(module), arrays)
    for old, new in zip(before, after, strict=True):
        assert_close(new, old, tolerance)
    return Outcome(module, before, after)


def assert_close(found, wanted, tolerance):
    """`tolerance` is relative to the largest finite element."""
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    if not tensor(wanted).dtype.is_float:
        np.testing.assert_array_equal(found, wanted)
        return
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    largest = np.abs(wanted).max(initial=0, where=np.isfinite(wanted))
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * largest)
    if not tolerance:
        assert (np.signbit(found) == np.signbit(wanted))[~np.isnan(wanted)].all()
