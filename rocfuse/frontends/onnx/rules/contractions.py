"""Matrix products and Einsum."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from rocfuse.dialects.ops.contractions import SCALE
from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.frontends.onnx.node import Node, Rules
from rocfuse.frontends.vocabulary.operations import (
    cast,
    expand,
    reduce,
    reshape,
    sliced,
    squeeze,
    transpose,
    unsqueeze,
)
from rocfuse.frontends.vocabulary.repacking import packed_matmul
from rocfuse.frontends.vocabulary.tensors import Tensor, apply
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import possibly


def matmul(a: Tensor, b: Tensor, *, scale: float = 1.0) -> Tensor:
    """Multiply as NumPy does: a vector is a row on the left and a column on the right."""
    left, right = unsqueeze(a, 0) if a.rank == 1 else a, unsqueeze(b, 1) if b.rank == 1 else b
    attributes: dict[str, Any] = {SCALE: scale}
    product = apply("hip.matmul", left, right, **attributes)
    product = squeeze(product, -2) if a.rank == 1 else product
    return squeeze(product, -1) if b.rank == 1 else product


def swap_last(x: Tensor) -> Tensor:
    return x if x.rank < 2 else transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def gemm(node: Node) -> Tensor:
    a, b, alpha, beta = node.x, node.input(1), node["alpha"], node["beta"]
    c = node.optional(2) if beta else None
    if a.rank == 2 and a.dtype.is_float and possibly(a.size != 0):
        return apply("hip.gemm", a, b, c, **node.attributes)
    require(b.rank == 2, f"needs a matrix for 'B', not {b.type}")
    product = matmul(swap_last(a) if node["transA"] else a, swap_last(b) if node["transB"] else b)
    is_scaled = alpha != 1 or (c is not None and beta != 1)
    wide = DType.F64 if is_scaled and not a.dtype.is_float else a.dtype.widened
    total = product if alpha == 1 else cast(product, wide) * alpha
    if c is not None and not is_scaled:
        total += expand(c, product.shape)
    elif c is not None:
        total = cast(total, wide) + expand(cast(c, wide) * beta, product.shape)
    return cast(total, a.dtype)


@dataclass(frozen=True)
class _Labelled:
    """An operand of an Einsum. An axis under the ellipsis is labelled by its place from the end."""

    x: Tensor
    labels: list[str]

    def extents(self, labels: Sequence[str]) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in labels]

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """Transpose and reshape to one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        return reshape(transpose(self.x, order), [math.prod(self.extents(g)) for g in groups])

    def summed_except(self, kept: Collection[str]) -> "_Labelled":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        labels = [label for label in self.labels if label in kept]
        return _Labelled(reduce("sum", self.x, axes, keep=False), labels)


def _labels(term: str, rank: int) -> list[str]:
    before, ellipsis, after = term.partition("...")
    count = rank - len(before) - len(after)
    require(count >= 0 if ellipsis else count == 0, f"has the term '{term}' for rank {rank}")
    return [*before, *map(str, range(-count, 0)), *after]


def _operand(x: Tensor, labels: list[str], extents: dict[str, int]) -> _Labelled:
    """Drop the axes that broadcast, and take a diagonal for each repeated label."""
    axes = [axis for axis, label in enumerate(labels) if x.shape[axis] == extents[label]]
    x, labels = reshape(x, [x.shape[axis] for axis in axes]), [labels[axis] for axis in axes]
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        pair = [axis for axis, label in enumerate(labels) if label == repeated][:2]
        others, n = [axis for axis in range(x.rank) if axis not in pair], extents[repeated]
        flat = reshape(transpose(x, others + pair), [*(x.shape[axis] for axis in others), n * n])
        x, labels = (
            sliced(flat, [0], [n * n], [-1], [n + 1]),
            [labels[a] for a in others + pair[:1]],
        )
    return _Labelled(x, labels)


def _contract(a: _Labelled, b: _Labelled, kept: set[str]) -> _Labelled:
    a, b = a.summed_except(kept | {*b.labels}), b.summed_except(kept | {*a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left, right = a.arranged(batch, rows, inner), b.arranged(batch, inner, columns)
    product = matmul(left, right) if inner else left * right
    shape = a.extents(batch + rows) + b.extents(columns)
    return _Labelled(reshape(product, shape), batch + rows + columns)


def _einsum(node: Node) -> Tensor:
    equation, inputs = node["equation"].replace(" ", ""), node.tensors()
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    is_valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?", t) for t in [*terms, right])
    require(is_valid and len(terms) == len(inputs), f"has the invalid equation '{equation}'")
    labelled = [_labels(term, x.rank) for term, x in zip(terms, inputs)]
    extents: dict[str, int] = {}
    for x, labels in zip(inputs, labelled):
        for label, extent in zip(labels, x.shape):
            if extents.get(label, 1) == 1:
                extents[label] = extent
            if possibly(extent != 1):
                require_equal([extents[label]], [extent], f"has unequal extents for '{label}'")
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    hidden = sum(not label.isalpha() for label in extents) if "..." in right else 0
    wanted = _labels(right, len(right.replace("...", "")) + hidden)
    is_valid = len(set(wanted)) == len(wanted) and set(wanted) <= set(extents)
    require(is_valid, f"has the invalid equation '{equation}'")
    result, *rest = (_operand(x, labels, extents) for x, labels in zip(inputs, labelled))
    while rest:
        following = rest.pop(0)
        result = _contract(result, following, set(wanted).union(*(x.labels for x in rest)))
    return result.summed_except(wanted).arranged(*([label] for label in wanted))


RULES: Rules = {
    "MatMul": lambda node: packed_matmul(*node.tensors()) or matmul(*node.tensors()),
    "Gemm": gemm,
    "Einsum": _einsum,
}
