"""ONNX's Attention, ONNX Runtime's forms of it, and rotary embedding."""

import math
from collections.abc import Iterator

from onnx import TensorProto

from rocfuse.dialects.ops.attention import DTYPES
from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.onnx.node import Node, Rule, Rules
from rocfuse.frontends.vocabulary import microsoft_attention, rotary
from rocfuse.frontends.vocabulary.grouped_query import grouped_query
from rocfuse.frontends.vocabulary.heads import (
    attend,
    fits_kernel,
    join_heads,
    per_item,
    query_places,
    split_heads,
)
from rocfuse.frontends.vocabulary.operations import cast, concat, in_range, iota, pad
from rocfuse.frontends.vocabulary.tensors import Tensor, integers
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import greatest, possibly

_MASK, _PAST_KEY, _PAST_VALUE, _LENGTHS = range(3, 7)


def _is_fusible(node: Node) -> bool:
    q, k, v = _with_heads(node)
    needs_scores = node["softcap"] or node.wants(3)
    needs_f64 = node.get("softmax_precision") == TensorProto.DOUBLE
    takes_types = q.dtype in DTYPES and q.dtype is k.dtype is v.dtype
    return takes_types and fits_kernel(q, v) and not needs_scores and not needs_f64


def _with_heads(node: Node) -> list[Tensor]:
    given = [node.input(number) for number in range(3)]
    if all(x.rank == 4 for x in given):
        return given
    heads = node["q_num_heads"], node["kv_num_heads"], node["kv_num_heads"]
    return list(map(split_heads, given, heads))


def _attention(node: Node) -> list[Tensor]:
    q, k, v = _with_heads(node)
    new = k.shape[2]
    if node.has(_PAST_KEY) or node.has(_PAST_VALUE):
        require(not node.has(_LENGTHS), "takes a past or 'nonpad_kv_seqlen', but not both")
        k, v = concat([node.input(_PAST_KEY), k], 2), concat([node.input(_PAST_VALUE), v], 2)
    queries, keys = q.shape[2], k.shape[2]
    diagonal = keys - queries if node.has(_LENGTHS) else keys - new
    masks = _masks(node, queries, keys, diagonal)
    causal = diagonal if node["is_causal"] else None
    y = attend(q, k, v, masks, node.get("scale"), causal, zero_hidden_rows=True)
    return [join_heads(y) if node.x.rank == 3 else y, k, v]


def _masks(node: Node, queries: int, keys: int, diagonal: int) -> Iterator[Tensor]:
    if node.has(_MASK):
        mask = node.input(_MASK)
        mask = mask if mask.dtype.is_bool or mask.dtype.is_float else cast(mask, DType.F32)
        # From opset 24 a short mask hides the other keys, even one of a single column.
        broadcasts = not mask.rank or (mask.shape[-1] == 1 and node.version < 24)
        # A mask is taken to be shorter than the keys only if it is known to be.
        missing = 0 if broadcasts or possibly(keys < mask.shape[-1]) else keys - mask.shape[-1]
        yield pad(mask, -1, 0, missing, 0 if mask.dtype.is_bool else -math.inf)
    first = integers(diagonal)
    if node.has(_LENGTHS):
        lengths = per_item(node.input(_LENGTHS), node.x.shape[0], "nonpad_kv_seqlen")
        lengths = in_range(lengths, 0, keys, "nonpad_kv_seqlen")
        first = lengths - queries
        yield iota(keys) <= (query_places(queries) + first if node["is_causal"] else lengths - 1)
    places = query_places(queries) + first
    left, right = (node.get(f"{side}_window_size", -1) for side in ("left", "right"))
    require(min(left, right) >= -1, "has a window size under -1")
    if left >= 0 and possibly(left < queries + keys):
        yield iota(keys) >= places - left
    if right >= 0 and possibly(right < queries + keys):
        yield iota(keys) <= places + right


def _named(node: Node, names: str) -> dict[str, Tensor]:
    listed = names.split()
    require(not any(node.inputs[len(listed) :]), f"takes at most {len(listed)} inputs")
    inputs = {name: node.input(n) for n, name in enumerate(listed) if node.has(n)}
    return {"q": node.x, **inputs}


def _multi_head(node: Node) -> list[Tensor]:
    inputs = _named(
        node,
        "q k v bias key_padding_mask attention_bias past_k past_v past_length cache_indirection",
    )
    return microsoft_attention.multi_head(inputs, node.attributes, gives_scores=node.wants(3))


def _grouped_query(node: Node) -> list[Tensor]:
    inputs = _named(
        node,
        "q k v past_k past_v seqlens_k total_seq_len cos sin position_ids"
        " attention_bias head_sink k_scale v_scale q_norm_weight k_norm_weight query_seqlens",
    )
    inputs["seqlens_k"] = node.input(5)
    require(node["qk_output"] or not node.wants(3), "needs 'qk_output' for its fourth output")
    past = sum(node.input(3).shape[2:3]) if node.has(3) else 0
    if not node.is_data(6):
        total = node.extent(6)
    elif not node.has(3):
        total = sum(node.x.shape[1:2])
    else:
        total = node.read_back(node.input(6), "'total_sequence_length'", least=1)
    # Unless it slides, a cache either grows to the total length or is already that long.
    capacity = past if node["sliding_window_cache"] else greatest(total, past)
    attributes = {**node.attributes, "no_causal": not node["causal"]}
    return grouped_query(inputs, attributes, capacity, total)


def _rotary_embedding(node: Node) -> Tensor:
    angles = node.input(1), node.input(2)
    angles = rotary.looked_up(angles, node.input(3)) if node.has(3) else angles
    return rotary.rotary_embedding(node.x, angles, *_rotary_settings(node))


def _microsoft_rotary_embedding(node: Node) -> Tensor:
    tables = node.input(2), node.input(3)
    return rotary.microsoft_rotary_embedding(node.x, node.input(1), tables, *_rotary_settings(node))


def _rotary_settings(node: Node) -> tuple[int, int, bool]:
    return node.get("num_heads", 0), node["rotary_embedding_dim"], bool(node["interleaved"])


# fmt: off
RULES: Rules = {
    "Attention": Rule(_attention, covers=_is_fusible),
    "com.microsoft.MultiHeadAttention": Rule(
        _multi_head,
        defaults={"num_heads": 0, "scale": 0.0, "mask_filter_value": -1e4, "unidirectional": 0},
    ),
    "com.microsoft.GroupQueryAttention": Rule(
        _grouped_query,
        choices={"sliding_window_cache": (0, 1), "causal": (0, 1)},
        defaults={"num_heads": 0, "kv_num_heads": 0, "scale": 0.0, "causal": 1, "softcap": 0.0,
                  "do_rotary": 0, "rotary_interleaved": 0, "local_window_size": -1,
                  "smooth_softmax": 0, "qk_output": 0, "sliding_window_cache": 0,
                  "k_quant_type": "NONE", "v_quant_type": "NONE", "kv_cache_bit_width": 8,
                  "qk_norm_epsilon": 1e-6, "q_norm_epsilon": 0.0, "k_norm_epsilon": 0.0},
    ),
    "RotaryEmbedding": _rotary_embedding,
    # ONNX Runtime's kernels never read `scale`, and `is_packed_batching` only spares them a check.
    "com.microsoft.RotaryEmbedding": Rule(
        _microsoft_rotary_embedding,
        choices={"scale": (1,), "is_packed_batching": (0, 1)},
        defaults={"num_heads": 0, "rotary_embedding_dim": 0, "interleaved": 0, "scale": 1.0,
                  "is_packed_batching": 0},
    ),
}
# fmt: on
