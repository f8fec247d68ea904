"""Merges integer matmuls that share their left operand, together with their epilogues.

Sums are of no use until they are scaled. So the ops that follow every sibling alike become one op
too, whose other operand is the siblings' side by side.
"""

from collections.abc import Container, Sequence

from rocfuse import mlir
from rocfuse.dialects.definition import Kind, Op
from rocfuse.dialects.graph import OpNode, has_one_use
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import LONGEST_IDIOM

Values = tuple[ir.Value, ...]
"""One for each sibling."""


class Lockstep:
    """Siblings, and as much of their epilogues as they have in common."""

    def __init__(
        self, graph: RewriteGraph, siblings: Sequence[OpNode], weights: Container[ir.Value]
    ) -> None:
        self._graph, self._is_weight = graph, weights.__contains__
        self._products = tuple(node.results[0] for node in siblings)
        self._widths = [mlir.type_of(x).shape[-1] for x in self._products]
        self.weights = [op.inputs[1] for op in self._ops(self._products)]
        """All the weights that the merged ops read."""
        self._steps = [self._products]
        while step := self._next_step():
            self._steps.append(step)

    @property
    def ends(self) -> Values:
        return self._steps[-1]

    def merge(self) -> None:
        """Build at the insertion point, which must follow the weights and one sibling's inputs."""
        graph, products = self._graph, self._ops(self._products)
        weights = graph.build.concat([op.inputs[1] for op in products], 1)
        merged = {self._products: graph.rebuilt(products[0], [products[0].inputs[0], weights])}
        for step in self._steps[1:]:
            merged[step] = self._joined(step, merged)
        whole, start = merged[self.ends], 0
        for end, width in zip(self.ends, self._widths):
            graph.replace(end, graph.build.slice(whole, -1, start, start + width))
            start += width

    def _next_step(self) -> Values | None:
        if not all(map(has_one_use, self.ends)):
            return None
        users = [self._graph.users(x)[0] for x in self.ends]
        if any(
            len(user.results) != 1 or user.operation.block != self._graph.block for user in users
        ):
            return None
        step = tuple(user.results[0] for user in users)
        operands = self._operands(step)
        keeps_shape = all(map(_have_one_shape, step, self.ends))
        if not operands or self.ends not in operands or not keeps_shape:
            return None
        others = [self._weights_in(x, LONGEST_IDIOM) for x in operands if x != self.ends]
        if None in others:
            return None
        self.weights += (weight for found in others for weight in found or ())
        return step

    def _ops(self, values: Values) -> list[Op]:
        return list(filter(None, map(self._graph.definition, values)))

    def _operands(self, values: Values) -> list[Values] | None:
        """Each input's values, if the same pointwise op makes all of `values`."""
        ops = self._ops(values)
        forms = {
            (op.name, repr(op.attributes), op.result.dtype, *(t.dtype for t in op.types))
            for op in ops
        }
        if len(ops) < len(values) or len(forms) > 1 or ops[0].kind is not Kind.POINTWISE:
            return None
        is_whole = not ops[0].demand and all(x is not None for op in ops for x in op.inputs)
        return list(zip(*(op.inputs for op in ops))) if is_whole else None

    def _is_shared(self, values: Values) -> bool:
        return len(set(values)) == 1 and mlir.type_of(values[0]).shape[-1:] in ((), (1,))

    def _are_weights(self, values: Values) -> bool:
        rows = zip(map(mlir.type_of, values), self._widths)
        are_rows = all(x.size == 1 or x.size == x.shape[-1] == width for x, width in rows)
        return are_rows and all(map(self._is_weight, values))

    def _weights_in(self, values: Values, depth: int) -> list[ir.Value] | None:
        """The weights that are needed to put `values` side by side; None if that cannot be done."""
        if self._is_shared(values):
            return []
        if self._are_weights(values):
            return list(values)
        operands = self._operands(values) if depth else None
        found = [self._weights_in(x, depth - 1) for x in operands or ()]
        return None if not found or None in found else [x for xs in found for x in xs or ()]

    def _joined(self, values: Values, merged: dict[Values, ir.Value]) -> ir.Value:
        build = self._graph.build
        if values in merged or self._is_shared(values):
            return merged.get(values, values[0])
        if self._are_weights(values):
            rows = (build.reshape(x, [mlir.type_of(x).size]) for x in values)
            return build.concat([build.expand(x, [n]) for x, n in zip(rows, self._widths)], 0)
        op, inputs = (
            self._ops(values)[0],
            [self._joined(x, merged) for x in self._operands(values) or ()],
        )
        return self._graph.broadcast_like(op, inputs)


def _have_one_shape(a: ir.Value, b: ir.Value) -> bool:
    return mlir.type_of(a).shape == mlir.type_of(b).shape
