"""What every source of attention needs: heads, and several masks made into the op's one."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.ops.attention import LARGEST_HEAD, NAME
from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.frontends.vocabulary.operations import cast, iota, reshape, transpose, where, widened
from rocfuse.frontends.vocabulary.tensors import Tensor, apply
from rocfuse.types.arrays import compact
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import as_divisor, possibly, symbols_in

Inputs = Mapping[str, Tensor]
Attributes = Mapping[str, Any]

_HEADS_AND_TOKENS_SWAPPED = (0, 2, 1, 3)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    is_divisible = x.rank == 3 and heads > 0 and x.shape[2] % heads == 0
    require(is_divisible, f"cannot split {x.type} into {heads} heads")
    tokens = reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))
    return transpose(tokens, _HEADS_AND_TOKENS_SWAPPED)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return reshape(transpose(x, _HEADS_AND_TOKENS_SWAPPED), (batch, length, heads * size))


def query_places(count: int) -> Tensor:
    """Number the queries in a column, to compare with the keys' `iota`."""
    return reshape(iota(count), (count, 1))


def per_item(x: Tensor, batch: int, name: str) -> Tensor:
    """An integer for each item of the batch, or one for all, shaped to broadcast over heads."""
    complaint = f"needs {batch} integers for '{name}', not {x.type}"
    require(not x.dtype.is_float, complaint)
    require_equal([1 if x.size == 1 else batch], [x.size], complaint)
    return reshape(cast(x, DType.I64), (x.size, 1, 1, 1))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: Iterable[Tensor | None] = (),
    scale: float | None = None,
    diagonal: int | None = None,
    zero_hidden_rows: bool = False,
) -> Tensor:
    """A `diagonal` makes the attention causal. The default scale is 1/√size."""
    require(q.rank == k.rank == 4, f"needs queries and keys with heads, not {q.type} and {k.type}")
    causal = diagonal is not None and possibly(diagonal < k.shape[2] - 1)
    return apply(
        NAME,
        q,
        k,
        v,
        _combined([mask for mask in masks if mask is not None], q.dtype),
        scale=1 / math.sqrt(as_divisor(q.shape[3])) if scale is None else scale,
        causal=causal,
        diagonal=diagonal if causal else 0,
        zero_hidden_rows=zero_hidden_rows,
    )


def fits_kernel(q: Tensor, v: Tensor) -> bool:
    """Whether `attend` takes heads of these sizes."""
    return all(not symbols_in(n) and 1 <= n <= LARGEST_HEAD for n in (q.shape[3], v.shape[3]))


def scores_of(q: Tensor, k: Tensor, masks: Iterable[Tensor | None], scale: float | None) -> Tensor:
    """What `attend` takes the softmax of, in f32."""
    sums = apply("hip.matmul", widened(q), widened(k), transB=1)
    scores = sums / apply("hip.sqrt", sums.like(q.shape[3])) if scale is None else sums * scale
    return masked(scores, masks)


def masked(scores: Tensor, masks: Iterable[Tensor | None]) -> Tensor:
    mask = _combined([mask for mask in masks if mask is not None], scores.dtype)
    if mask is None:
        return scores
    return where(mask, scores, -math.inf) if mask.dtype.is_bool else scores + mask


def _combined(masks: list[Tensor], dtype: DType) -> Tensor | None:
    shown = [
        x for x in masks if x.dtype.is_bool and (x.known is None or not compact(x.known).all())
    ]
    biases = [x for x in masks if not x.dtype.is_bool]
    visible = functools.reduce(operator.and_, shown) if shown else None
    if not biases:
        return visible
    if len(biases) > 1 or biases[0].dtype is not dtype:
        biases = [cast(x, DType.F32) for x in biases]
    bias: Tensor = functools.reduce(operator.add, biases)
    return bias if visible is None else where(visible, bias, -math.inf)


def equate(a: int, b: int) -> None:
    """Require two symbolic extents to be equal, as they are in every supported form."""
    if symbols_in(a) and symbols_in(b) and symbols_in(a - b):
        require_equal([a], [b], "has extents that may differ")


def refuse(options: list[str]) -> None:
    if options:
        raise Unsupported(f"is not supported with {', '.join(options)}")
