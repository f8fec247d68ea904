"""Evaluates masks that are made of literals and are the same all along each diagonal.

Such a mask is a vector, so a causal one is found even where it is too large to store.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rocfuse.dialects.definition import Kind, Op
from rocfuse.dialects.graph import fixed_contents
from rocfuse.frontends.vocabulary import folding
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import LONGEST_IDIOM, aligned, keeps_matrices
from rocfuse.support.traversal import bottom_up
from rocfuse.types.arrays import compact
from rocfuse.types.datatypes import Array, DType, TensorType

_OF_A_DIFFERENCE = ("hip.sub", "hip.less", "rocfuse.less_equal", "hip.equal")
"""Adding one number to both inputs does not change the result of these ops."""


@dataclass(frozen=True)
class Diagonals:
    """The diagonals of a matrix of scores."""

    graph: RewriteGraph
    queries: int
    keys: int

    @property
    def offsets(self) -> Array:
        """The key minus the query on each diagonal."""
        return np.arange(1 - self.queries, self.keys)

    def of(self, mask: ir.Value, depth: int = 2 * LONGEST_IDIOM) -> Array | None:
        """The mask's element at each offset, if that is known and is the same for all heads."""
        op = self.graph.definition(mask)
        if not depth or not self.graph.is_static(mask):
            return None
        if op and (op.name == "hip.expand" or keeps_matrices(op)):
            return self.of(op.inputs[0], depth - 1)
        if op is None or op.kind is not Kind.POINTWISE:
            return self._of_array(self._evaluated(mask))
        inputs = self._positions(op) or [self.of(x, depth - 1) for x in op.data_inputs()]
        vector = TensorType(self.offsets.shape, op.result.dtype)
        return folded(replace(op, result_types=[vector]), inputs)

    def _of_array(self, array: Array | None) -> Array | None:
        if array is None:
            return None
        stored = np.atleast_2d(compact(array))
        first = np.broadcast_to(stored[(0,) * (stored.ndim - 2)], (self.queries, self.keys))
        vector = np.concatenate([first[::-1, 0], first[0, 1:]])
        if stored.shape[-2:] == first.shape:
            wanted = sliding_window_view(vector, self.keys)[::-1]
        else:
            wanted = vector[0]  # it is the same along rows or columns as well
        return vector if (stored == wanted).all() else None

    def _positions(self, op: Op) -> list[Array | None] | None:
        """If the inputs count the queries and the keys, return their values at query 0."""
        if op.name not in _OF_A_DIFFERENCE or op.types[0].dtype not in (DType.I32, DType.I64):
            return None
        shapes = [aligned(tensor.shape, 2)[-2:] for tensor in op.types]
        if sorted(shapes) != sorted([(self.queries, 1), (1, self.keys)]):
            return None
        vectors: list[Array | None] = []
        for x, shape in zip(op.inputs, shapes):
            counts = self._evaluated(x)
            if counts is None or counts.size != max(shape) or (np.diff(counts.ravel()) != 1).any():
                return None
            steps = self.offsets * (shape != (self.queries, 1))
            vectors.append(steps + counts.ravel()[0])
        return vectors

    def _evaluated(self, wanted: ir.Value) -> Array | None:
        def inputs(value: ir.Value) -> list[ir.Value]:
            op = self.graph.definition(value)
            return [x for x in op.inputs if x is not None] if op else []

        known: dict[ir.Value, Array | None] = {}
        for value in bottom_up([wanted], inputs):
            op = self.graph.definition(value)
            if op and op.is_symbolic:
                return None
            arrays = [known[x] for x in inputs(value)]
            known[value] = folded(op, arrays) if op else fixed_contents(value)
        return known[wanted]


def folded(op: Op, inputs: list[Array | None]) -> Array | None:
    arrays = [x for x in inputs if x is not None]
    # The importer has no cast to hip-ep's ui8 booleans, so it cannot fold one.
    if len(arrays) < len(inputs) or (op.name == "hip.cast" and op.result.dtype is DType.UI8):
        return None
    if op.definition.is_reshape and op.result.size <= folding.MOST_ELEMENTS:
        return arrays[0].reshape(op.result.shape)
    return folding.fold(op, arrays)
