"""Rotary position embedding: each pair of a head's features is turned by an angle of its own."""

from rocfuse.dialects.ops.rules import require, require_broadcasts_to, require_equal, require_fixed
from rocfuse.frontends.vocabulary.operations import (
    cast,
    concat,
    gather,
    iota,
    narrow,
    reshape,
    unsqueeze,
    widened,
)
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.types.datatypes import DType

Angles = tuple[Tensor, Tensor]
"""The cosines and the sines, with one of each for every pair on the last axis."""


def looked_up(tables: Angles, positions: Tensor) -> Angles:
    """A position outside the tables is an error."""
    cos, sin = tables
    require(cos.rank == 2, f"needs a table of [positions, pairs], not {cos.type}")
    require_equal(cos.shape, sin.shape, f"has cosines of {cos.type}, but sines of {sin.type}")
    require(not positions.dtype.is_float, f"needs integer positions, not {positions.dtype}")
    return gather(cos, positions, 0, "unsigned"), gather(sin, positions, 0, "unsigned")


def counted_from(first: Tensor, length: int) -> Tensor:
    """The positions [1, length] that start at the one element of `first`."""
    require(not first.dtype.is_float, f"needs integer positions, not {first.dtype}")
    return reshape(cast(first, DType.I64), (1, 1)) + iota(length)


def rotated(x: Tensor, angles: Angles, interleaved: bool) -> Tensor:
    """A pair is two neighbours, or else one feature of each half. Later features are kept."""
    *tokens, size = x.shape
    pairs = angles[0].shape[-1]
    require_fixed([pairs, size], "a head size")
    require(x.dtype.is_float, f"does not take {x.dtype}")
    require(1 <= pairs <= size // 2, f"cannot rotate {2 * pairs} features of a head of {size}")
    turned = widened(narrow(x, -1, 0, 2 * pairs))
    for each in angles:
        require_broadcasts_to(each.shape, (*tokens, pairs), "angles")
    cos, sin = (cast(each, turned.dtype) for each in angles)
    if interleaved:
        turned = reshape(turned, (*tokens, pairs, 2))
        cos, sin = unsqueeze(cos, -1), unsqueeze(sin, -1)
    half = turned.shape[-1] // 2
    a, b = narrow(turned, -1, 0, half), narrow(turned, -1, half, half)
    turned = reshape(concat([a * cos - b * sin, b * cos + a * sin], -1), (*tokens, 2 * pairs))
    return concat([cast(turned, x.dtype), narrow(x, -1, 2 * pairs, size - 2 * pairs)], -1)


def rotary_embedding(
    x: Tensor, angles: Angles, heads: int, width: int, interleaved: bool
) -> Tensor:
    """`x` is [batch, heads, length, size] or [batch, length, heads * size].

    The angles are [batch, length, pairs]. `width` features are rotated, and 0 stands for all.
    """
    require(x.rank in (3, 4), f"needs an input of rank 3 or 4, not {x.type}")
    for each in angles:
        require(each.rank == 3, f"needs angles of [batch, length, pairs], not {each.type}")
    split = x
    if x.rank == 3:
        require(heads > 0 and x.shape[2] % heads == 0, f"cannot split {x.type} into {heads} heads")
        split = reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))
    width, pairs = width or split.shape[3], angles[0].shape[2]
    require_equal([width], [2 * pairs], f"has {pairs} angles to rotate {width} features by")
    cos, sin = (unsqueeze(each, 2 if x.rank == 3 else 1) for each in angles)
    return reshape(rotated(split, (cos, sin), interleaved), x.shape)


def microsoft_rotary_embedding(
    x: Tensor, positions: Tensor, tables: Angles, heads: int, width: int, interleaved: bool
) -> Tensor:
    """A single position is the first of a run, and the tables may tell the head size."""
    require(x.rank in (3, 4), f"needs an input of rank 3 or 4, not {x.type}")
    if positions.rank < 2:
        require_equal(
            [1], [positions.size], f"needs one position or a matrix, not {positions.type}"
        )
        positions = counted_from(positions, x.shape[-2])
    angles = looked_up(tables, positions)
    if x.rank == 3 and not heads:
        require(not width, "needs 'num_heads' with 'rotary_embedding_dim'")
        require_fixed([x.shape[2], tables[0].shape[1]], "a head size")
        heads = x.shape[2] // max(2 * tables[0].shape[1], 1)
    return rotary_embedding(x, angles, heads, width, interleaved)
