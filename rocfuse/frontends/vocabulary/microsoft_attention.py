"""ONNX Runtime's Attention and MultiHeadAttention. `hip.multi_head_attention` follows that.

Inputs and attributes have hip-ep's names. An input that is absent is left out.
"""

from itertools import accumulate

import numpy as np

from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.frontends.vocabulary.caches import appended, past_of, resized, uniform
from rocfuse.frontends.vocabulary.heads import (
    Attributes,
    Inputs,
    attend,
    equate,
    fits_kernel,
    join_heads,
    per_item,
    query_places,
    refuse,
    scores_of,
    split_heads,
)
from rocfuse.frontends.vocabulary.operations import (
    cast,
    concat,
    expand,
    in_range,
    iota,
    narrow,
    repeat,
    reshape,
    squeeze,
    stack,
    take,
    where,
)
from rocfuse.frontends.vocabulary.reductions import softmax
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant, integers
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import possibly


def multi_head(inputs: Inputs, attributes: Attributes, gives_scores: bool) -> list[Tensor]:
    """A padded key gets `mask_filter_value` added, so only a bias of -inf makes a row NaN."""
    q, *fresh = _projections(inputs, attributes["num_heads"])
    (batch, _, queries, _), new, past = q.shape, fresh[0].shape[2], past_of(inputs)
    is_fixed_cache = bool(past) and "past_length" in inputs
    if is_fixed_cache:
        cached = per_item(inputs["past_length"], 1, "past_length")
        cached = in_range(cached, 0, past[0].shape[2] - new, "past length")
        beams = inputs.get("cache_indirection")
        (k, v), present = zip(*(_written(old, x, cached, beams) for old, x in zip(past, fresh)))
    else:
        refuse(["cache_indirection but no past_length"] * ("cache_indirection" in inputs))
        k, v = present = tuple(concat([old, x], 2) for old, x in zip(past, fresh)) or tuple(fresh)
        cached = integers(k.shape[2] - new)
    keys, scale = k.shape[2], attributes["scale"] or None

    padding, bias = inputs.get("key_padding_mask"), inputs.get("attention_bias")
    if is_fixed_cache:
        padding, bias = (resized(x, -1, keys) if x and x.rank > 1 else x for x in (padding, bias))
    if padding is not None:
        filler = constant(attributes["mask_filter_value"], DType.F32)
        padding = where(_unpadded(padding, batch, keys), 0, filler)
    masks = [padding, bias, iota(keys) < cached + new if is_fixed_cache else None]
    is_causal = attributes["unidirectional"] and possibly(queries > 1)
    earlier = None
    if is_causal:
        # ONNX Runtime's own kernels disagree on where the diagonal then lies.
        equate(queries, new)
        refuse(["unidirectional with more new keys than queries"] * possibly(new > queries))
        earlier = iota(keys) <= query_places(queries) + cached

    if fits_kernel(q, v) and not gives_scores:
        diagonal = keys - new if is_causal and not is_fixed_cache else None
        y = attend(q, k, v, [*masks, earlier if is_fixed_cache else None], scale, diagonal)
        return [join_heads(y), *present]
    scores = scores_of(q, k, masks, scale)
    scores = scores if earlier is None else where(earlier, scores, float(np.finfo(np.float32).min))
    y = apply("hip.matmul", cast(softmax(scores, 3), v.dtype), v)
    if gives_scores and is_fixed_cache:
        total = uniform(cached + new)
        refuse(["the output 'qk' and a past_length that is not a constant"] * (total is None))
        scores = narrow(scores, 3, 0, total or 0)
    return [join_heads(y), *present, cast(scores, q.dtype)]


def self_attention(projected: Tensor, inputs: Inputs, attributes: Attributes) -> list[Tensor]:
    """The op `Attention`, after its projection. Its past and present stack keys and values."""
    width, named = projected.shape[2], dict(inputs)
    sizes = attributes.get("qkv_hidden_sizes") or [width // 3] * 3
    is_whole = len(sizes) == 3 and min(sizes) > 0 and sum(sizes) == width
    require(is_whole, f"cannot split {projected.type} into queries, keys and values")
    for name, start, size in zip("qkv", accumulate(sizes, initial=0), sizes):
        named[name] = narrow(projected, 2, start, size)
    if (past := named.pop("past", None)) is not None:
        require(past.rank == 5, f"needs a past of rank 5, not {past.type}")
        require_equal([2], past.shape[:1], f"needs keys and values in its past, not {past.type}")
        named["past_k"], named["past_v"] = (squeeze(narrow(past, 0, n, 1), 0) for n in (0, 1))
    if (mask := named.get("key_padding_mask")) and mask.rank == 2 and mask.shape[1] == 1:
        del named["key_padding_mask"]  # it treats all keys alike
    y, k, v, *_ = multi_head(named, attributes, gives_scores=False)
    return [y, stack([k, v], 0)] if k.shape == v.shape else [y]


def _written(
    cache: Tensor, new: Tensor, cached: Tensor, beams: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The rows to attend to, and the cache with `new` written after its first `cached` rows.

    `beams` says, for each beam of each item, from which of the item's beams it takes each row.
    """
    batch, _, length, _ = cache.shape
    places, past = query_places(length) - cached, cache
    if beams is not None:
        require(beams.rank == 3, f"needs a cache_indirection of rank 3, not {beams.type}")
        items, width, _ = beams.shape
        beams = where(places < 0, reshape(beams, (batch, 1, length, 1)), 0)
        firsts = reshape(repeat(iota(items) * width, 0, width), (batch, 1, 1, 1))
        past = take(cache, expand(firsts + in_range(beams, 0, width - 1, "beam"), cache.shape), 0)
    rows = appended(past, new, cached, length)
    return rows, where((places >= 0) & (places < new.shape[2]), rows, cache)


def _projections(inputs: Inputs, heads: int) -> list[Tensor]:
    """q, k and v with their biases. Keys and values that come with heads already have theirs."""
    given = [inputs[name] for name in "qkv" if name in inputs]
    require("k" in inputs or "v" not in inputs, "has a value but no key")
    if len(given) < 3:
        packed = given.pop()
        count = 3 - len(given)
        is_packed = packed.rank == 5 and packed.shape[2:4] == (heads, count)
        require(is_packed, f"needs {count} tensors of {heads} heads packed, not {packed.type}")
        shape = (*packed.shape[:2], heads * packed.shape[4])
        given += [reshape(narrow(packed, 3, n, 1), shape) for n in range(count)]
    is_split = given[1].rank == given[2].rank == 4
    require(given[0].rank == 3, f"needs a query of rank 3, not {given[0].type}")
    if (bias := inputs.get("bias")) is not None:
        widths = [x.shape[1] * x.shape[3] if x.rank == 4 else sum(x.shape[-1:]) for x in given]
        require(bias.shape == (sum(widths),), f"needs a bias of {sum(widths)}, not {bias.type}")
        for n in range(1 if is_split else 3):
            given[n] += narrow(bias, 0, sum(widths[:n]), widths[n])
    return [x if n and is_split else split_heads(x, heads) for n, x in enumerate(given)]


def _unpadded(mask: Tensor, batch: int, keys: int) -> Tensor:
    if mask.rank == 1:
        # The lengths may be followed by the first keys, or the offsets of packed queries and keys.
        if mask.size == 2 * batch:
            ends, starts = (per_item(narrow(mask, 0, n, batch), batch, "mask") for n in (0, batch))
            return (iota(keys) < ends) & (iota(keys) >= starts)
        if mask.size == 3 * batch + 2:
            mask = narrow(mask, 0, 0, batch)
        require_equal([batch], [mask.size], f"needs {batch} lengths in its key_padding_mask")
        return iota(keys) < per_item(mask, batch, "key_padding_mask")
    complaint = f"has a key_padding_mask of {mask.type} for {batch} items of {keys} keys"
    require(mask.rank in (2, 3), complaint)
    require_equal((batch, keys), (mask.shape[0], mask.shape[-1]), complaint)
    return reshape(mask > 0, (batch, 1, mask.shape[1] if mask.rank == 3 else 1, keys))
