"""Reductions, running totals and the softmax family."""

import math
from collections.abc import Callable, Sequence

from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.aten.rules.operands import Rule, Rules, axes_of, filled, typed
from rocfuse.frontends.vocabulary.operations import cast, reduce, reshape, where, widened
from rocfuse.frontends.vocabulary.reductions import log_softmax, scan, softmax
from rocfuse.frontends.vocabulary.tensors import Tensor, apply
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.symbolic import symbols_in

Dims = int | Sequence[int] | None


def _plain(kind: str) -> Rule:
    def rule(out: TensorType, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
        return reduce(kind, typed(x, out.dtype), axes_of(x, dims), keep)

    return rule


def _truth(kind: str) -> Rule:
    def rule(_: TensorType, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
        # Here alone, an empty list means no axes.
        return reduce(kind, typed(x, DType.I1), [] if dims == [] else axes_of(x, dims), keep)

    return rule


def _place_of(kind: str) -> Callable[..., Tensor]:
    def rule(out: TensorType, x: Tensor, dim: int | None, _keep: bool) -> Tensor:
        if dim is None or not x.rank:
            x, dim = reshape(x, [x.size]), 0
        x = cast(x, DType.UI8) if x.dtype.is_bool else x
        return reshape(apply(f"rocfuse.arg{kind}", x, axis=dim % x.rank), out.shape)

    return rule


def _extreme_and_place(kind: str) -> Rule:
    return lambda out, x, dim, keep: [
        reduce(kind, x, axes_of(x, dim), keep),
        _place_of(kind)(out, x, dim, keep),
    ]


def _variance_and_mean(
    out: TensorType, x: Tensor, dims: Dims, correction: float | None, _keep: bool
) -> list[Tensor]:
    x, axes = widened(x), axes_of(x, dims)
    count = math.prod(x.shape[axis] for axis in axes)
    lost = 1 if correction is None else correction
    freedom = (x.like(count) - lost).maximum(0) if symbols_in(count) else max(count - lost, 0)
    mean = reduce("mean", x, axes)
    deviation = x - mean
    variance = reduce("sum", deviation * deviation, axes) / freedom
    return [reshape(variance, out.shape), reshape(mean, out.shape)]


def _deviation_and_mean(
    out: TensorType, x: Tensor, dims: Dims, correction: float | None, keep: bool
) -> list[Tensor]:
    variance, mean = _variance_and_mean(out, x, dims, correction, keep)
    return [apply("hip.sqrt", variance), mean]


def _vector_norm(out: TensorType, x: Tensor, order: float, dims: Dims, keep: bool) -> Tensor:
    x, axes = typed(x, out.dtype), axes_of(x, dims)
    if order == 2 and axes:
        return reduce("l2", x, axes, keep)
    if math.isinf(order):
        return reduce("max" if order > 0 else "min", abs(x), axes, keep)
    if order == 0:
        return reduce("sum", cast(~x.equals(0), x.dtype.widened), axes, keep)
    powers = apply("hip.pow", abs(widened(x)), exponent=float(order))
    return apply("hip.pow", reduce("sum", powers, axes, keep), exponent=1 / order)


def _along_one_axis(function: Callable[[Tensor, int], Tensor]) -> Rule:
    def rule(out: TensorType, x: Tensor, dim: int, _half_to_float: bool = False) -> Tensor:
        rows = reshape(typed(x, out.dtype), x.shape or [1])
        return reshape(function(rows, dim % rows.rank), out.shape)

    return rule


def _safe_softmax(x: Tensor, axis: int) -> Tensor:
    is_hidden = reduce("max", x, [axis]).equals(-math.inf)
    return where(is_hidden, filled((), 0, x.dtype), softmax(x, axis))


def _running(kind: str) -> Rule:
    def totals(x: Tensor, axis: int) -> Tensor:
        require(not x.dtype.is_bool, "does not take i1")
        return scan(kind, widened(x), axis)

    return _along_one_axis(totals)


RULES: Rules = {
    "sum sum.dim_IntList": _plain("sum"),
    "mean mean.dim": _plain("mean"),
    "prod prod.dim_int": _plain("prod"),
    "max amax": _plain("max"),
    "min amin": _plain("min"),
    "any any.dim any.dims": _truth("max"),
    "all all.dim all.dims": _truth("min"),
    "argmax": _place_of("max"),
    "argmin": _place_of("min"),
    "max.dim": _extreme_and_place("max"),
    "min.dim": _extreme_and_place("min"),
    "var.correction var_mean.correction": _variance_and_mean,
    "std.correction std_mean.correction": _deviation_and_mean,
    "linalg_vector_norm": _vector_norm,
    "cumsum": _running("sum"),
    "cumprod": _running("prod"),
    "_softmax": _along_one_axis(softmax),
    "_safe_softmax": _along_one_axis(_safe_softmax),
    "_log_softmax": _along_one_axis(lambda x, axis: log_softmax(widened(x), axis)),
}
