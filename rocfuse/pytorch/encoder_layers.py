"""The two operators behind the fast paths of `nn.MultiheadAttention` and its encoder layer."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING = 1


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
