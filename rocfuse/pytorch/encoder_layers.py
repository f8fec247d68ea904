"""The two operators behind the fast paths of `nn.MultiheadAttention` and its encoder layer."""

import math
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import tls
from torch.nn import functional

_KEY_PADDING = 1
_USE_GELU, _UP_WEIGHT = 7, 14


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """A float mask is added to the scores, as the layers' docs and their slow paths have it.

    PyTorch's own operator hides every key whose mask is not zero.
    """
    if query is key is value:
        projected = functional.linear(query, weight, bias).chunk(3, -1)
    else:
        projected = tuple(
            map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
        )
    q, k, v = (torch.unflatten(x, -1, (heads, -1)).transpose(1, 2) for x in projected)
    if mask is not None:
        mask = _as_bias(mask[:, None, None] if mask_type == _KEY_PADDING else mask, q.dtype)
    attended = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
    result = functional.linear(attended.flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, query.new_empty(0)
    scores = q / math.sqrt(width // heads) @ k.transpose(2, 3)
    weights = (scores if mask is None else scores + mask).softmax(-1).to(q.dtype)
    return result, weights.mean(1) if average_attn_weights else weights


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if not mask.is_floating_point():
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask != 0, -math.inf)
    return mask.to(dtype if mask.dtype == dtype else torch.promote_types(dtype, torch.float32))


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
    *,
    approximate: str = "none",
) -> Tensor:
    def attend(y: Tensor) -> Tensor:
        parameters = weight, bias, out_weight, out_bias
        return multi_head_attention(
            y, y, y, width, heads, *parameters, mask, False, False, mask_type
        )[0]

    def feed_forward(y: Tensor) -> Tensor:
        y = functional.linear(y, up_weight, up_bias)
        y = functional.gelu(y, approximate=approximate) if use_gelu else y.relu()
        return functional.linear(y, down_weight, down_bias)

    blocks = (attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)
    for block, scale, shift in blocks:
        if norm_first:
            x = x + block(torch.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = torch.layer_norm(x + block(x), [width], scale, shift, epsilon)
    return x.contiguous()


def restore_activations(module: fx.GraphModule) -> None:
    """The fast path takes any `nn.GELU` for the exact one, so ask the layer, and guard on that."""
    for node in module.graph.nodes:
        is_layer = node.target is torch._transformer_encoder_layer_fwd
        if is_layer and node.args[_USE_GELU] and _has_tanh_gelu(node.args[_UP_WEIGHT]):
            node.target = encoder_layer
            node.update_kwarg("approximate", "tanh")
            module.recompile()


def _has_tanh_gelu(weight: fx.Node) -> bool:
    """The layer lies on the path by which Dynamo reached its weight."""
    source: Any = getattr(weight, "_dynamo_source", None)
    while (source := getattr(source, "base", None)) is not None:
        if isinstance(layer := _value(source), nn.TransformerEncoderLayer):
            activation = AttrSource(source, "activation")
            install_guard(activation.make_guard(GuardBuilder.TYPE_MATCH))
            if not isinstance(layer.activation, nn.GELU):
                return False
            approximate = AttrSource(activation, "approximate")
            install_guard(approximate.make_guard(GuardBuilder.EQUALS_MATCH))
            return layer.activation.approximate == "tanh"
    return False


def _value(source: Any) -> Any:
    frame = tls.current_tx.output
    scope = {"L": frame.local_scope, "G": frame.global_scope}
    return source.get_value(scope, dict(_get_closure_vars()), {})
