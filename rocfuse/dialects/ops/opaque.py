"""The `ins(...) outs(...)` ops that the op table lacks. Most are expanded into ops that it has.

A row says only what the syntax needs. An op that gains a row in the op table keeps its `outputs`
from here, and takes the rest from there.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rocfuse.dialects.definition import Attribute, Syntax


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: str = "x*"
    """They are spelled as in the op table, and `keyword:name` is in the clause `keyword(...)`."""
    outputs: str = "y"
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    syntax: Syntax = field(default_factory=Syntax)


def _row(
    name: str,
    inputs: str = "x*",
    outputs: str = "y",
    *,
    clauses: str = "",
    segments: bool = False,
    required: str = "",
    **defaults: bool | int | float | str,
) -> Signature:
    """`required` names the attributes that have no default. Nothing checks their types."""
    attributes = dict.fromkeys(required.split(), Attribute("i64"))
    attributes |= {key: _defaulting_to(value) for key, value in defaults.items()}
    inputs += "".join(f" {keyword}:{keyword}?" for keyword in clauses.split())
    return Signature(f"hip.{name}", inputs, outputs, attributes, Syntax(segments=segments))


def _defaulting_to(value: bool | int | float | str) -> Attribute:
    if isinstance(value, bool):
        return Attribute("bool", value)
    if isinstance(value, str):
        return Attribute("string", value)
    return Attribute("f32" if isinstance(value, float) else "i64", value)


# fmt: off
ROWS = (
    # These three are compiled. Their rows here only say that they may have several outputs.
    _row("layer_norm", outputs="y*"),
    _row("skip_rms_norm", outputs="y*"),
    _row("pool", outputs="y*"),

    _row("resize", "x", required="mode coord_transform nearest_mode"),

    # The plain forms of these two are compiled, once `--expand-attention` has rewritten them.
    _row("gqa",
         "q k? v? past_k? past_v? seqlens_k total_seq_len cos? sin? position_ids? attention_bias?"
         " head_sink? k_scale? v_scale?",
         "y present_k present_v qk?", segments=True, required="num_heads kv_num_heads",
         scale=0.0, softcap=0.0, do_rotary=0, rotary_interleaved=0, local_window_size=-1,
         smooth_softmax=0, qk_output=0, k_quant_type="NONE", v_quant_type="NONE",
         kv_cache_bit_width=8, no_causal=False),
    _row("multi_head_attention",
         "q k? v? bias? key_padding_mask? attention_bias? past_k? past_v? past_length?"
         " cache_indirection?",
         "y present_k? present_v? qk?", segments=True, required="num_heads",
         mask_filter_value=-10000.0, scale=0.0, unidirectional=0),
    _row("linear_attention", "q k v", "y state", clauses="past_state decay beta", segments=True,
         required="q_num_heads kv_num_heads", scale=0.0, chunk_size=0, update_rule="gated_delta"),
    _row("rope", "x position_ids? cos sin", required="interleaved num_heads rotary_embedding_dim"),
    _row("causal_conv_with_state", "x w bias? past_state?", "y state", segments=True,
         activation="none", ndim=1, channels_last=False),

    _row("scatter_elements", axis=0, reduction="none"),
    _row("scatter_nd", reduction="none"),
    _row("compress", axis=0, flatten=False),
    _row("one_hot", axis=-1),
    _row("nonzero", outputs="y count", required="input_data_type"),
    _row("top_k", outputs="values indices", axis=-1, largest=True, sorted=True),
    _row("cumsum", exclusive=0, reverse=0),
    _row("range"),
    _row("size"),
    _row("trilu"),
    _row("grid_sample", required="mode padding_mode align_corners"),
    _row("random_normal_like", mean=0.0, scale=1.0),

    # Those of these that `--expand-quantized` rewrites are compiled too.
    _row("quantize_linear", "x scale", clauses="zero_point"),
    _row("dequantize_linear", "x scale", clauses="zero_point"),
    _row("dequant_bnb4"),
    _row("gather_block_quantized", "data indices scales", clauses="zero_points",
         required="bits block_size gather_axis quantize_axis unsigned_quant_storage"),
    _row("quant_conv"),
    _row("quant_matmul"),
    _row("qadd"),
    _row("qmul"),
    _row("qmatmul"),
    _row("qgemm", "a b b_per_channel:scales? b_per_channel:zero_points? c?", segments=True,
         alpha=1.0, beta=1.0, transA=0, transB=0, B_bits=8),
    _row("qconv"),
    _row("qlinear_conv"),
    _row("qlinear_matmul"),
    _row("qlpnormalization"),
    _row("qsigmoid"),
    _row("qmoe", "x router_probs fc1_weights fc1_scales fc2_weights fc2_scales", segments=True,
         clauses="fc1_bias fc2_bias fc3_weights fc3_scales fc3_bias fc1_zero_points"
                 " fc2_zero_points fc3_zero_points router_weights",
         required="expert_weight_bits k block_size normalize_routing_weights swiglu_fusion"
                  " use_sparse_mixer activation_alpha activation_beta swiglu_limit"
                  " activation_type"),
    _row("qmoe_amd"),
)
# fmt: on
