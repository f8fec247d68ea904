"""ONNX Runtime's GroupQueryAttention, which `hip.gqa` follows.

Inputs and attributes have hip-ep's names. An input that is absent is left out. Numbers that differ
by item are [batch, 1, 1, 1], so that they broadcast over heads, queries and keys.
"""

import math
from dataclasses import dataclass

from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.frontends.conditions import require_of_runs
from rocfuse.frontends.vocabulary.caches import appended, are_all, past_of, resized, uniform
from rocfuse.frontends.vocabulary.heads import (
    Attributes,
    Inputs,
    attend,
    equate,
    fits_kernel,
    join_heads,
    masked,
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
    reduce,
    repeat,
    reshape,
    take,
    unsqueeze,
    where,
)
from rocfuse.frontends.vocabulary.reductions import softmax
from rocfuse.frontends.vocabulary.rotary import counted_from, looked_up, rotated
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant, integers
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import least, possibly, symbols_in

_QUANTIZATION = ("k_quant_type", "v_quant_type"), ("k_scale", "v_scale")
_SCORES, _WEIGHTS = 1, 2
"""The values of `qk_output`."""


@dataclass(frozen=True)
class _Lengths:
    """How many tokens each item has before this step and after it."""

    before: Tensor
    after: Tensor
    most_before: int
    is_valid: Tensor | None = None
    """False where a bad length was clamped. A cache that is state must not be written there."""

    @property
    def first_new(self) -> Tensor:
        return self.before if self.is_valid is None else where(self.is_valid, self.before, -1)

    @property
    def is_uniform(self) -> bool:
        """Whether every item is known to have had `most_before`."""
        return are_all(self.before, self.most_before)


def grouped_query(
    inputs: Inputs, attributes: Attributes, capacity: int, total: int | None = None
) -> list[Tensor]:
    """`capacity` is the length of the present keys, and `total` the most tokens of any item.

    A row with no visible key gives zeros. An f32 op may have a cache of 16-bit floats.
    """
    _check_options(inputs, attributes)
    q, k, v = _grouped(inputs, attributes["num_heads"], attributes["kv_num_heads"])
    queries, new, past = q.shape[2], k.shape[2], past_of(inputs)
    if not attributes["no_causal"] or past or attributes["do_rotary"]:
        equate(queries, new)
        refuse(["more or fewer new keys than queries"] * possibly(new != queries))
    slides = attributes.get("sliding_window_cache")
    require(past or not slides, "needs a past with 'sliding_window_cache'")
    total = capacity if total is None else total
    require_of_runs(new <= total, f"has {new} new keys, but room for {total}")
    if slides:
        lengths = _lengths(inputs, k, total, total)
    else:
        # One fixed total may serve every step of a cache that is longer.
        room = total if symbols_in(total) else capacity
        lengths = _lengths(inputs, k, room, past[0].shape[2] if past else None)
    if "q_norm_weight" in inputs:
        q, k = (_normalized(x, name, inputs, attributes) for x, name in ((q, "q"), (k, "k")))
    if attributes["do_rotary"]:
        cos, sin = looked_up((inputs["cos"], inputs["sin"]), _positions(inputs, lengths, q, total))
        angles = unsqueeze(cos, 1), unsqueeze(sin, 1)
        q, k = (rotated(x, angles, bool(attributes["rotary_interleaved"])) for x in (q, k))
    is_wide = all(x.dtype is DType.F32 for x in (q, k, v))
    if is_rounded := is_wide and bool(past) and past[0].dtype.is_narrow_float:
        k, v = (cast(x, past[0].dtype) for x in (k, v))

    window, bias = attributes["local_window_size"], inputs.get("attention_bias")
    require(bias is None or bias.rank == 4, "needs an attention_bias of rank 4")
    if slides:
        first, kept = (_first_kept(n, capacity, window) for n in (lengths.before, lengths.after))
        lengths = _Lengths(lengths.before - first, lengths.after - first, capacity)
        k, v = (appended(old, x, lengths.before, capacity + new) for old, x in zip(past, (k, v)))
        rows = query_places(capacity) + kept - first
        present = [take(x, expand(rows, old.shape), 2) for old, x in zip(past, (k, v))]
        if bias is not None:
            shape = (q.shape[0], *bias.shape[1:3], capacity + new)
            columns = expand(iota(capacity + new) + first, shape)
            bias = take(expand(bias, (*shape[:3], bias.shape[3])), columns, 3)
    else:
        pairs = zip(past or (k, v), (k, v))
        present = [appended(old, x, lengths.first_new, capacity) for old, x in pairs]
        k, v = present if past else (k, v)

    keys, is_causal = k.shape[2], not attributes["no_causal"]
    masks = _shown(lengths, queries, keys, is_causal, window), bias and resized(bias, 3, keys)
    diagonal = lengths.most_before if is_causal else None
    if is_rounded:
        k, v = (cast(x, q.dtype) for x in (k, v))
    y, *qk = _attended(q, k, v, masks, diagonal, inputs, attributes)
    return [join_heads(y), *present, *(resized(cast(x, q.dtype), 3, total) for x in qk)]


def _check_options(inputs: Inputs, attributes: Attributes) -> None:
    kinds, scales = _QUANTIZATION
    refuse(
        [f"{name} = {attributes[name]}" for name in kinds if attributes[name] != "NONE"]
        + [f"the input '{name}'" for name in scales if name in inputs]
    )
    window, qk_output = attributes["local_window_size"], attributes["qk_output"]
    require(qk_output in (0, _SCORES, _WEIGHTS), f"has the unsupported qk_output = {qk_output}")
    require(window == -1 or window > 0, "needs a positive local_window_size, or -1")
    require(window == -1 or not attributes["no_causal"], "has a local window but is not causal")
    if attributes.get("sliding_window_cache"):
        require(window > 0, "needs a local_window_size with 'sliding_window_cache'")
        refuse(["both sliding_window_cache and qk_output"] * bool(qk_output))
    has_tables = "cos" in inputs and "sin" in inputs
    require(has_tables or not attributes["do_rotary"], "needs cosines and sines for 'do_rotary'")
    has_both = ("q_norm_weight" in inputs) == ("k_norm_weight" in inputs)
    require(has_both, "needs both of q_norm_weight and k_norm_weight, or neither")


def _grouped(inputs: Inputs, heads: int, shared: int) -> list[Tensor]:
    require(("k" in inputs) == ("v" in inputs), "needs both of key and value, or neither")
    if "k" in inputs:
        k, v = (x if x.rank == 4 else split_heads(x, shared) for x in (inputs["k"], inputs["v"]))
        return [split_heads(inputs["q"], heads), k, v]
    require(min(heads, shared) > 0, "needs at least one head of each kind")
    packed = split_heads(inputs["q"], heads + 2 * shared)
    return [narrow(packed, 1, *x) for x in ((0, heads), (heads, shared), (heads + shared, shared))]


def _lengths(inputs: Inputs, k: Tensor, total: int, past: int | None) -> _Lengths:
    """`past` is the most tokens that can have come before, or None if there is no cache."""
    batch, _, new, _ = k.shape
    last = per_item(inputs["seqlens_k"], batch, "seqlens_k")
    if past is None:
        require("query_seqlens" not in inputs, "needs a past with 'query_seqlens'")
        # hip-ep's cross-attention gives the number of keys, and not the last one.
        last = in_range(last, -1, total, "seqlens_k")
        return _Lengths(integers(0), where(last < 0, new, last + 1), 0)
    most = least(past, total - new)
    given, last = cast(last, DType.I64), in_range(last, -1, most + new - 1, "seqlens_k")
    is_valid = last.equals(given)
    after = where(last < 0, new, last + 1)  # hip-ep marks a first prompt with -1
    if "query_seqlens" in inputs:
        wanted = per_item(inputs["query_seqlens"], batch, "query_seqlens")
        counts = in_range(wanted, 0, new, "query_seqlens")
        before = in_range(after - counts, 0, most, "past length")
        is_valid &= before.equals(after - cast(wanted, DType.I64))
        return _Lengths(before, after, most, is_valid)
    before = (after - new).maximum(0)
    known = uniform(before)
    return _Lengths(before, after, most if known is None else known, is_valid)


def _normalized(x: Tensor, name: str, inputs: Inputs, attributes: Attributes) -> Tensor:
    epsilon = attributes[f"{name}_norm_epsilon"] or attributes["qk_norm_epsilon"]
    weight = inputs[f"{name}_norm_weight"]
    require_equal(x.shape[3:], weight.shape, f"has a {name}_norm_weight of {weight.type}")
    return apply("hip.rms_norm", x, weight, axis=-1, epsilon=epsilon, stash_type=1)


def _positions(inputs: Inputs, lengths: _Lengths, q: Tensor, total: int) -> Tensor:
    """Each token's row in the rotary tables, as [batch, queries]."""
    batch, _, queries, _ = q.shape
    if (given := inputs.get("position_ids")) is None:
        return reshape(lengths.before, (lengths.before.size, 1)) + iota(queries)
    complaint = f"has position_ids of {given.type} for {batch} items of {queries} tokens"
    require_equal((batch, queries), given.shape, complaint)
    if "query_seqlens" in inputs:
        return given
    # A first prompt counts on from the very first position, whatever the others are.
    counted = counted_from(resized(resized(given, 0, 1), 1, 1), queries)
    return where(integers(total).equals(integers(queries)), counted, cast(given, DType.I64))


def _first_kept(length: Tensor, capacity: int, window: int) -> Tensor:
    """The position in row 0 of a sliding cache, which evicts all it can spare when it is full."""
    require(capacity >= window, f"has a sliding cache that is shorter than its window of {window}")
    step = capacity - window + 1
    return ((length - capacity).maximum(0) + (step - 1)) / step * step


def _shown(lengths: _Lengths, queries: int, keys: int, is_causal: bool, window: int) -> Tensor:
    """The keys that each query sees, apart from those that the diagonal hides anyway."""
    own = query_places(queries) + lengths.before
    shown = constant(True) if are_all(lengths.after, keys) else iota(keys) < lengths.after
    if is_causal and not lengths.is_uniform:
        shown &= iota(keys) <= own
    if window > 0 and possibly(window < keys):
        shown &= iota(keys) > own - window
    return shown


def _attended(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: tuple[Tensor, Tensor | None],
    diagonal: int | None,
    inputs: Inputs,
    attributes: Attributes,
) -> list[Tensor]:
    """The result, and what `qk_output` asks for. What the fused op lacks is spelled out."""
    scale, cap, qk_output = (
        attributes["scale"] or None,
        attributes["softcap"],
        attributes["qk_output"],
    )
    sink = inputs.get("head_sink")
    has_sink = sink is not None or attributes["smooth_softmax"] == 1
    if fits_kernel(q, v) and not (cap > 0 or has_sink or qk_output):
        return [attend(q, k, v, masks, scale, diagonal, zero_hidden_rows=True)]
    (batch, heads, queries, _), (_, shared, keys, _) = q.shape, k.shape
    require(heads % shared == 0, f"cannot share {shared} key heads among {heads} query heads")
    k, v = (repeat(x, 1, heads // shared) for x in (k, v))
    (shown, bias), products = masks, scores_of(q, k, (), scale)
    biased = masked(apply("hip.tanh", products / cap) * cap if cap > 0 else products, [bias])
    if diagonal is not None:
        shown &= iota(keys) <= query_places(queries) + diagonal
    scores = masked(biased, [shown])
    if has_sink:
        # A sink is one more score, whose weight goes to no value.
        sink = scores.like(0) if sink is None else reshape(cast(sink, scores.dtype), (heads, 1, 1))
        column = expand(sink, (batch, heads, queries, 1))
        weights = narrow(softmax(concat([scores, column], 3), 3), 3, 0, keys)
    else:
        weights = where(reduce("max", scores, [3]).equals(-math.inf), 0, softmax(scores, 3))
    y = apply("hip.matmul", cast(weights, v.dtype), v)
    return [y, *{_SCORES: [where(shown, biased, 0)], _WEIGHTS: [weights]}.get(qk_output, [])]
