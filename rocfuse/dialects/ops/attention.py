"""Attention: a product of weights and values, whose weights are a softmax that is never stored."""

import math
from functools import partial

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op, Unsupported
from rocfuse.dialects.ops.rules import (
    require,
    require_broadcasts_to,
    require_equal,
    require_fixed,
    require_one_dtype,
    spell,
)
from rocfuse.elements.convert import convert
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Index, Var
from rocfuse.elements.position import Position
from rocfuse.elements.site import Site
from rocfuse.elements.spaces import MatmulShape, Scores
from rocfuse.elements.terms import Dot, Literal, SoftmaxWeight, apply, converted
from rocfuse.elements.value import Value, select
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.symbolic import as_divisor, greatest, least, possibly, surely

NAME = "rocfuse.attention"
DTYPES = frozenset({DType.F16, DType.BF16, DType.F32})
LARGEST_HEAD = 256
"""A kernel keeps whole heads on chip."""


def _infer(op: Op) -> list[TensorType]:
    require_one_dtype(op, range(3))
    q, k, v = op.types[:3]
    require(q.rank == k.rank == v.rank == 4, "needs q, k and v as [batch, heads, length, size]")
    (batch, heads, queries, depth), (_, shared_heads, keys, _) = q.shape, k.shape
    require_equal(
        (batch, depth),
        (k.shape[0], k.shape[3]),
        f"has keys of {spell(k.shape)} for queries of {spell(q.shape)}",
    )
    require_equal(k.shape[:3], v.shape[:3], f"has values of {spell(v.shape)} for keys of {k}")
    require(
        heads == shared_heads or (possibly(shared_heads != 0) and heads % shared_heads == 0),
        f"cannot share {shared_heads} key heads among {heads} query heads",
    )
    require(math.isfinite(op["scale"]), "needs a finite scale")
    for name in ("fill", "floor"):
        require(op[name] < math.inf, f"needs a finite number or -inf for '{name}'")
    if op.has(3):
        mask = op.types[3]
        legal = dict.fromkeys((DType.I1, q.dtype, DType.F32))
        require(mask.dtype in legal, f"needs a mask of {' or '.join(map(str, legal))}")
        require_broadcasts_to(mask.shape, (batch, heads, queries, keys), "a mask")
    if op.has(4):
        require(op.has(3) and op.types[3].dtype.is_float, "takes 'keep' only with a float mask")
        require(op.types[4].dtype is DType.I1, "needs i1 for 'keep'")
        require_broadcasts_to(op.types[4].shape, (batch, heads, queries, keys), "'keep'")
    require_fixed((depth, v.shape[3]), "a head size")
    for size in (depth, v.shape[3]):
        if not 1 <= size <= LARGEST_HEAD:
            raise Unsupported(f"has a head size of {size}; it takes 1 to {LARGEST_HEAD}")
    return [TensorType((batch, heads, queries, v.shape[3]), q.dtype)]


def _is_causal(op: Op) -> bool:
    """One query at the end of a cache sees every key."""
    is_last = op.types[0].shape[2] == 1 and surely(op["diagonal"] >= op.types[1].shape[2] - 1)
    return bool(op["causal"]) and not is_last


def _product(op: Op) -> MatmulShape:
    """The heads that share keys are rows of one product, so that the keys are read once."""
    batch, heads, queries, size = op.result.shape
    _, shared_heads, keys, depth = op.types[1].shape
    group = heads // as_divisor(shared_heads)

    def position(item: Index, row: Index, column: Index) -> Position:
        head = item % shared_heads * group + row % group
        return Position.at(op.result.shape, (item // shared_heads, head, row // group, column))

    is_empty = 0 in (keys, op.result.size)
    fills = _is_causal(op) and max(op["fill"], op["floor"]) > -math.inf
    # The last axis of a mask is that of the keys, and the one before it that of the queries.
    by_row = any(possibly(n != 1) for x in filter(op.has, (3, 4)) for n in op.types[x].shape[-2:-1])
    scores = None if is_empty else Scores(queries, depth, _is_causal(op), fills, by_row)
    dtype = op.result.dtype
    return MatmulShape(batch * shared_heads, queries * group, size, keys, dtype, position, scores)


def _element(op: Op, site: Site) -> Element:
    q, k, v = (tensor.shape for tensor in op.types[:3])
    _, shared_heads, keys, size = k
    if keys == 0:
        return Literal(op.result.dtype, 0)
    item, head, query, column = site.at.axes
    key, depth = Var("key", keys), Var("depth", size)
    key_place = (item, head // (q[1] // shared_heads), key.index)
    operands = [
        (yield site.read(0, Position.at(q, (item, head, query, depth.index)))),
        (yield site.read(1, Position.at(k, (*key_place, depth.index)))),
    ]
    early = _early_scale(op)
    if early != 1:
        operands[0] = apply(op.result.dtype, partial(_shrunk, early), operands[0])
    value = yield site.read(2, Position.at(v, (*key_place, column)))
    score = Position.at((*q[:3], keys), (item, head, query, key.index))
    mask = (yield site.read(3, score.broadcast_from(op.types[3].shape))) if op.has(3) else None
    keep = (yield site.read(4, score.broadcast_from(op.types[4].shape))) if op.has(4) else None
    adds_fill = op["adds_fill"] and op["fill"] > -math.inf
    fill = op["fill"] if adds_fill else max(op["fill"], op["floor"])
    if adds_fill and mask is not None and mask.dtype.is_bool:
        mask = apply(DType.F32, _bias, mask, Literal(DType.F32, fill))
    diagonal = greatest(-q[2], least(op["diagonal"], keys))
    weight = SoftmaxWeight(
        op.result.dtype,
        key,
        Dot(DType.F32, depth, *operands),
        op["scale"] / early,
        mask,
        keep,
        query + diagonal if _is_causal(op) else None,
        fill,
        adds_fill,
        op["floor"],
        op["zero_hidden_rows"],
        op["zero_nan_rows"],
    )
    return converted(Dot(DType.F32, key, weight, value), op.result.dtype)


def _early_scale(op: Op) -> float:
    """A power of two for the queries, after which q·k overflows only if the scaled score does.

    It changes no other bit, unless it makes a query subnormal. Products of f16 cannot overflow f32.
    """
    if op.result.dtype is DType.F16 or not 0 < abs(op["scale"]) < 1:
        return 1
    return math.ldexp(0.5, math.frexp(op["scale"])[1])


def _shrunk(power: float, hardware: Hardware, x: Value) -> Value:
    if hardware.result is not DType.BF16:
        return x * power
    # A normal product is exact, so it needs none of the work of rounding to bf16.
    return convert((x * power).bitcast(DType.I32) >> 16, DType.I16).bitcast(DType.BF16)


def _bias(_: Hardware, is_visible: Value, fill: Value) -> Value:
    return select(is_visible, 0.0, fill)


ROWS = (
    Definition(
        NAME,
        Kind.CONTRACTION,
        ("q", "k", "v", "mask?", "keep?"),
        _infer,
        _element,
        {
            "scale": Attribute("f32"),
            "causal": Attribute("bool", False),
            "diagonal": Attribute("extent", 0),
            "zero_hidden_rows": Attribute("bool", False),
            "zero_nan_rows": Attribute("bool", False, is_extension=True),
            "fill": Attribute("f32", -math.inf, is_extension=True),
            "adds_fill": Attribute("bool", False, is_extension=True),
            "floor": Attribute("f32", -math.inf, is_extension=True),
        },
        DTYPES,
        product=_product,
    ),
)
