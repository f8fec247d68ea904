"""Matrix products and attention."""

import math

from rocfuse.dialects.ops.contractions import QUANTIZED_MATMUL, SCALE
from rocfuse.dialects.ops.rules import require, require_fixed
from rocfuse.frontends.aten.rules.operands import Rules, typed
from rocfuse.frontends.vocabulary.operations import (
    expand,
    repeat,
    reshape,
    squeeze,
    unsqueeze,
    widened,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, apply
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.symbolic import possibly


def _product(name: str, a: Tensor, b: Tensor, *c: Tensor, **factors: float) -> Tensor:
    """A linear layer's weights come transposed, which the product itself can say."""
    swap = (*range(b.rank - 2), b.rank - 1, b.rank - 2)
    is_transposed = b.step is not None and b.step.name == "hip.transpose" and b.step["perm"] == swap
    stored = b.operands[0] if is_transposed else b
    return apply(name, a, stored, *c, transB=int(is_transposed), result=None, **factors)


def _matmul(_: TensorType, a: Tensor, b: Tensor) -> Tensor:
    return _product("hip.matmul", a, b)


def _add_product(
    out: TensorType, c: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float
) -> Tensor:
    if (
        a.rank == 2
        and possibly(a.size != 0)
        and out.dtype.is_float
        and (out.dtype.bits <= 32 or alpha == beta == 1)
    ):
        return _product("hip.gemm", a, b, c, alpha=float(alpha), beta=float(beta))
    if out.dtype.is_narrow_float:  # the product may fit only once it is scaled
        product = widened(_product("hip.matmul", a, b, **{SCALE: float(alpha)}))
    else:
        product = _matmul(out, a, b) * alpha
    return product if beta == 0 else product + widened(c) * beta


def _scaled_product(
    out: TensorType,
    a: Tensor,
    b: Tensor,
    of_rows: Tensor,
    of_columns: Tensor,
    bias: Tensor | None,
    of_result: Tensor | None,
    _may_sum_roughly: bool,
) -> Tensor:
    require(a.dtype.is_fp8, f"multiplies {a.dtype}, not 8-bit floats")
    require(of_result is None, "has a scale for its result, which devices treat differently")
    y = _product(QUANTIZED_MATMUL, a, b)
    for scale, shape in ((of_rows, (a.shape[0], 1)), (of_columns, (1, b.shape[1]))):
        require(scale.size == 1 or scale.shape == shape, "has scales for blocks")
        y *= widened(scale if scale.shape == shape else reshape(scale, ()))
    return typed(y if bias is None else y + widened(reshape(bias, (bias.size,))), out.dtype)


def _as_heads(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Reshape to [batch, heads, rows, columns], where the first axis is all of `batch`, or 1."""
    x = reshape(x, (1,) * (len(batch) + 3 - x.rank) + x.shape)
    if possibly(math.prod(x.shape[:-3]) != 1):
        x = expand(x, (*batch, *x.shape[-3:]))
    return reshape(x, (math.prod(x.shape[:-3]), *x.shape[-3:]))


def _attention(
    out: TensorType,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    _shares_heads: bool,
) -> Tensor:
    require(possibly(q.shape[-1] != 0), "has heads of size 0")
    require_fixed(q.shape[-1:], "a head size")
    batch, heads = out.shape[:-3], math.prod(out.shape[-3:-2])
    q, k, v = (_as_heads(x, batch) for x in (q, k, v))
    shared = k.shape[1] if k.shape[1] == v.shape[1] else math.lcm(k.shape[1], v.shape[1])
    k, v = (repeat(x, 1, shared // x.shape[1]) for x in (k, v))
    attended = apply(
        "rocfuse.attention",
        expand(q, (math.prod(batch), heads, *q.shape[2:])),
        *(expand(x, (math.prod(batch), *x.shape[1:])) for x in (k, v)),
        mask and _as_heads(mask, batch),
        scale=q.shape[-1] ** -0.5 if scale is None else scale,
        causal=causal,
        zero_hidden_rows=mask is not None,
    )
    return reshape(attended, out.shape)


RULES: Rules = {
    "mm bmm": _matmul,
    "addmm baddbmm": _add_product,
    "_scaled_mm": _scaled_product,
    "mv": lambda out, a, x: squeeze(_matmul(out, a, unsqueeze(x, 1)), 1),
    "dot": lambda out, x, y: reshape(_matmul(out, unsqueeze(x, 0), unsqueeze(y, 1)), ()),
    "attention": _attention,
}
