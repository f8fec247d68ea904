"""Reductions, running totals and the softmax family."""

import functools
import math
from collections.abc import Callable, Sequence

from rocfuse.frontends.onnx.node import Node, Rules, in_f32
from rocfuse.frontends.vocabulary.operations import (
    axis_of,
    cast,
    flip,
    from_start,
    in_range,
    positions,
    reduce,
    reshape,
    where,
    widened,
)
from rocfuse.frontends.vocabulary.reductions import log_normaliser, log_softmax, scan, softmax
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, integers
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import least, possibly


def _axes(node: Node) -> Sequence[int]:
    everything = () if node.get("noop_with_empty_axes") else range(node.x.rank)
    return node.integers(1, "axes") or everything


def _reduce(kind: str, node: Node, x: Tensor) -> Tensor:
    return reduce(kind, x, _axes(node), node["keepdims"])


def _plain(kind: str) -> Callable[[Node], Tensor]:
    return lambda node: _reduce(kind, node, node.x)


def _mean(node: Node) -> Tensor:
    """The standard leaves the mean of nothing open, and onnxruntime gives 0."""
    x, mean = node.x, _reduce("mean", node, node.x)
    extents = [x.shape[axis_of(x, axis)] for axis in _axes(node)]
    if not (open_ones := [n for n in extents if possibly(n < 1)]):
        return mean
    return where(integers(functools.reduce(least, open_ones)) > 0, mean, 0)


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else cast(x, DType.F64)


def _log_sum_exp(node: Node) -> Tensor:
    x = _real(node.x)
    peak = reduce("max", x, _axes(node))
    # Subtracting an infinite peak would turn the whole row into NaN.
    peak = where(abs(peak) < math.inf, peak, 0)
    total = _reduce("sum", node, apply("hip.exp", x - peak))
    return apply("hip.log", total) + reshape(peak, total.shape)


def _arg_extreme(node: Node) -> Tensor:
    return apply(f"rocfuse.{node.op_type.lower()}", node.x, **node.attributes)


def _cumulative(kind: str) -> Callable[[Node], Tensor]:
    def along(node: Node, axis: int) -> Tensor:
        if node["reverse"]:
            return flip(scan(kind, flip(node.x, axis), axis, node["exclusive"]), axis)
        return scan(kind, node.x, axis, node["exclusive"])

    def convert(node: Node) -> Tensor:
        if node.input(1).known is not None:
            return along(node, axis_of(node.x, int(node.scalar(1))))
        # An axis that only a run knows chooses among the totals along each.
        rank, totals = node.x.rank, node.x
        chosen = from_start(in_range(reshape(node.input(1), ()), -rank, rank - 1, "axis"), rank)
        for axis in range(rank):
            totals = where(chosen.equals(axis), along(node, axis), totals)
        return totals

    return in_f32(convert)


def _over_rows(function: Callable[[Tensor, int], Tensor]) -> Callable[[Node], Tensor]:
    def convert(node: Node) -> Tensor:
        x, axis = node.x, axis_of(node.x, node["axis"])
        if node.version >= 13:
            return function(x, axis)
        # In older opsets a row takes in every axis from `axis` on.
        rows = reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
        return reshape(function(rows, axis), x.shape)

    return convert


def _hardmax(x: Tensor, axis: int) -> Tensor:
    if x.size == 0:
        return x
    return cast(apply("rocfuse.argmax", x, axis=axis).equals(positions(x, axis)), x.dtype)


def _made_by(x: Tensor | None, name: str) -> tuple[Tensor | None, Tensor | None]:
    """The first and the last operand of `x`, if it is the result of the op `name`."""
    if x is None or x.step is None or x.step.name != name:
        return None, None
    return x.operands[0], x.operands[-1]


def _log(node: Node) -> Tensor:
    """Where a log-softmax is spelled out, its logarithm is taken as accurately as the op's."""
    weights, summed = _made_by(node.x, "hip.reduce_sum")
    shifted, _ = _made_by(weights, "hip.exp")
    x, peak = _made_by(shifted, "hip.sub")
    source, searched = _made_by(peak, "hip.reduce_max")
    if shifted and peak and summed and searched and source is x and peak.rank == shifted.rank:
        axes = node.initializers.evaluate(summed, "'axes'").tolist()
        if axes == node.initializers.evaluate(searched, "'axes'").tolist():
            total = log_normaliser(widened(shifted), axes)
            return cast(reshape(total, node.x.shape), node.x.dtype)
    return apply("hip.log", node.x)


RULES: Rules = {
    **{f"Reduce{kind}": _plain(kind.lower()) for kind in ("Sum", "Prod", "Max", "Min")},
    "ReduceMean": _mean,
    "ReduceL1": lambda node: _reduce("sum", node, abs(node.x)),
    "ReduceL2": lambda node: _reduce("l2", node, node.x) if _axes(node) else abs(node.x),
    "ReduceSumSquare": in_f32(lambda node: _reduce("sum", node, node.x * node.x)),
    "ReduceLogSum": in_f32(lambda node: apply("hip.log", _reduce("sum", node, _real(node.x)))),
    "ReduceLogSumExp": in_f32(_log_sum_exp),
    "ArgMax": _arg_extreme,
    "ArgMin": _arg_extreme,
    "CumSum": _cumulative("sum"),
    "CumProd": _cumulative("prod"),
    "Softmax": _over_rows(softmax),
    "LogSoftmax": in_f32(_over_rows(log_softmax)),
    "Log": _log,
    "Hardmax": _over_rows(_hardmax),
}
