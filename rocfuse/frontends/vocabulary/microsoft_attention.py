"""ONNX Runtime's MultiHeadAttention and GroupQueryAttention, which hip-ep's two ops follow.

Inputs and attributes have hip-ep's names. An input that is absent is left out.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.frontends.vocabulary.heads import (
    attend,
    fits_kernel,
    join_heads,
    per_item,
    query_places,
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
    pad,
    repeat,
    reshape,
    take,
    where,
)
from rocfuse.frontends.vocabulary.reductions import softmax
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant, integers
from rocfuse.types.arrays import compact
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import least, possibly, symbols_in

Inputs = Mapping[str, Tensor]
Attributes = Mapping[str, Any]

_PLAIN_INPUTS = ("q", "k", "v", "past_k", "past_v", "attention_bias")
_PLAIN_GQA: Attributes = {
    "softcap": 0.0,
    "do_rotary": 0,
    "local_window_size": -1,
    "qk_output": 0,
    "k_quant_type": "NONE",
    "v_quant_type": "NONE",
}


def multi_head(inputs: Inputs, attributes: Attributes, gives_scores: bool) -> list[Tensor]:
    """A padded key gets `mask_filter_value` added, so only a bias of -inf makes a row NaN."""
    q, *fresh = _projections(inputs, attributes["num_heads"])
    (batch, _, queries, _), new, past = q.shape, fresh[0].shape[2], _past(inputs)
    is_fixed_cache = bool(past) and "past_length" in inputs
    if is_fixed_cache:
        cached = per_item(inputs["past_length"], 1, "past_length")
        cached = in_range(cached, 0, past[0].shape[2] - new, "past length")
        beams = inputs.get("cache_indirection")
        (k, v), present = zip(*(_written(old, x, cached, beams) for old, x in zip(past, fresh)))
    else:
        _refuse(["cache_indirection but no past_length"] * ("cache_indirection" in inputs))
        k, v = present = tuple(concat([old, x], 2) for old, x in zip(past, fresh)) or tuple(fresh)
        cached = integers(k.shape[2] - new)
    keys, scale = k.shape[2], attributes["scale"] or None

    padding, bias = inputs.get("key_padding_mask"), inputs.get("attention_bias")
    if is_fixed_cache:
        padding, bias = (_resized(x, -1, keys) if x and x.rank > 1 else x for x in (padding, bias))
    if padding is not None:
        filler = constant(attributes["mask_filter_value"], DType.F32)
        padding = where(_unpadded(padding, batch, keys), 0, filler)
    masks = [padding, bias, iota(keys) < cached + new if is_fixed_cache else None]
    is_causal = attributes["unidirectional"] and possibly(queries > 1)
    earlier = None
    if is_causal:
        # ONNX Runtime's own kernels disagree on where the diagonal then lies.
        _equate(queries, new)
        _refuse(["unidirectional with more new keys than queries"] * possibly(new > queries))
        earlier = iota(keys) <= query_places(queries) + cached

    if fits_kernel(q, v) and not gives_scores:
        diagonal = keys - new if is_causal and not is_fixed_cache else None
        y = attend(q, k, v, [*masks, earlier if is_fixed_cache else None], scale, diagonal)
        return [join_heads(y), *present]
    scores = scores_of(q, k, masks, scale)
    scores = scores if earlier is None else where(earlier, scores, float(np.finfo(np.float32).min))
    y = apply("hip.matmul", cast(softmax(scores, 3), v.dtype), v)
    if gives_scores and is_fixed_cache:
        total = _uniform(cached + new)
        _refuse(["the output 'qk' and a past_length that is not a constant"] * (total is None))
        scores = narrow(scores, 3, 0, total or 0)
    return [join_heads(y), *present, cast(scores, q.dtype)]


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
    rows = _resized(_appended(past, new, cached, length), 2, length)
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
        # The lengths may be followed by the offsets of packed queries and keys.
        if mask.size == 3 * batch + 2:
            mask = narrow(mask, 0, 0, batch)
        require_equal([batch], [mask.size], f"needs {batch} lengths in its key_padding_mask")
        return iota(keys) < per_item(mask, batch, "key_padding_mask")
    complaint = f"has a key_padding_mask of {mask.type} for {batch} items of {keys} keys"
    require(mask.rank in (2, 3), complaint)
    require_equal((batch, keys), (mask.shape[0], mask.shape[-1]), complaint)
    return reshape(mask > 0, (batch, 1, mask.shape[1] if mask.rank == 3 else 1, keys))


def grouped_query(inputs: Inputs, attributes: Attributes, capacity: int) -> list[Tensor]:
    """`capacity` is the length of the present keys. A row with no visible key gives zeros."""
    _refuse(
        [f"{name} = {attributes[name]}" for name, x in _PLAIN_GQA.items() if attributes[name] != x]
        + ["smooth_softmax = 1"] * (attributes["smooth_softmax"] == 1)
        + _other_inputs(inputs, "seqlens_k", "total_seq_len")
    )
    q, k, v = _grouped(inputs, attributes["num_heads"], attributes["kv_num_heads"])
    (batch, _, queries, _), new, past = q.shape, k.shape[2], _past(inputs)
    is_causal = not attributes["no_causal"]
    if is_causal or past:
        _equate(queries, new)
        _refuse(["more or fewer new keys than queries"] * possibly(new != queries))
    require(new <= capacity, f"has {new} new keys, but room for {capacity}")

    last = per_item(inputs["seqlens_k"], batch, "seqlens_k")
    most_cached = least(past[0].shape[2], capacity - new) if past else 0
    # With no past, hip-ep's cross-attention gives the number of keys, and not the last one.
    last = in_range(last, -1, most_cached + new - 1 if past else capacity, "seqlens_k")
    total = where(last < 0, new, last + 1)  # hip-ep marks a first prompt with -1
    cached = (total - new).maximum(0) if past else integers(0)
    if cached.known is not None:
        needed = int(compact(cached.known).max(initial=0))
        require(needed <= most_cached, f"has room for {most_cached} past keys, not {needed}")
        most_cached = needed
    cached, keys = cached.minimum(most_cached), most_cached + new
    k, v = (_appended(old, x, cached, keys) for old, x in zip(past or (k, v), (k, v)))

    masks = [iota(keys) < total]
    if is_causal and _uniform(cached) is None:
        masks.append(iota(keys) <= query_places(queries) + cached)
    if (bias := inputs.get("attention_bias")) is not None:
        require(bias.rank == 4, f"needs an attention_bias of rank 4, not {bias.type}")
        masks.append(_resized(bias, 3, keys))
    diagonal = most_cached if is_causal else None
    y = attend(q, k, v, masks, attributes["scale"] or None, diagonal, zero_hidden_rows=True)
    return [join_heads(y), _resized(k, 2, capacity), _resized(v, 2, capacity)]


def _grouped(inputs: Inputs, heads: int, shared: int) -> list[Tensor]:
    require(("k" in inputs) == ("v" in inputs), "needs both of key and value, or neither")
    if "k" in inputs:
        k, v = (x if x.rank == 4 else split_heads(x, shared) for x in (inputs["k"], inputs["v"]))
        return [split_heads(inputs["q"], heads), k, v]
    require(min(heads, shared) > 0, "needs at least one head of each kind")
    packed = split_heads(inputs["q"], heads + 2 * shared)
    return [narrow(packed, 1, *x) for x in ((0, heads), (heads, shared), (heads + shared, shared))]


def _appended(past: Tensor, new: Tensor, cached: Tensor, length: int) -> Tensor:
    """Give each item `cached` rows of `past`, then `new`, then zeros.

    Unused rows of a cache may hold anything, and a NaN would come through a weight of 0.
    """
    batch, heads, count, size = new.shape
    complaint = f"cannot append {new.type} to a past of {past.type}"
    require(past.dtype == new.dtype, complaint)
    require_equal((batch, heads, size), (*past.shape[:2], past.shape[3]), complaint)
    if (known := _uniform(cached)) is not None:
        return concat([narrow(past, 2, 0, known), new], 2)
    places = query_places(length) - cached
    if possibly(count > 1):
        new = take(new, expand(places, (batch, heads, length, size)), 2)
    return where(places < 0, _resized(past, 2, length), where(places < count, new, 0))


def _uniform(counts: Tensor) -> int | None:
    """The one number that fills `counts`, if that is known."""
    numbers = np.unique(() if counts.known is None else compact(counts.known))
    return int(numbers[0]) if len(numbers) == 1 else None


def _resized(x: Tensor, axis: int, extent: int) -> Tensor:
    kept = least(extent, x.shape[axis])
    return pad(narrow(x, axis, 0, kept), axis, 0, extent - kept)


def _past(inputs: Inputs) -> list[Tensor]:
    past = [inputs[name] for name in ("past_k", "past_v") if name in inputs]
    require(len(past) != 1, "needs both a past key and a past value, or neither")
    require(all(x.rank == 4 for x in past), "needs a past of [batch, heads, length, size]")
    return past


def _other_inputs(inputs: Inputs, *taken: str) -> list[str]:
    return [f"the input '{name}'" for name in inputs if name not in (*_PLAIN_INPUTS, *taken)]


def _equate(a: int, b: int) -> None:
    """Require two symbolic extents to be equal, as they are in every supported form."""
    if symbols_in(a) and symbols_in(b) and symbols_in(a - b):
        require_equal([a], [b], "has extents that may differ")


def _refuse(options: list[str]) -> None:
    if options:
        raise Unsupported(f"is not supported with {', '.join(options)}")
