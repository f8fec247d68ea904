"""Keeping `scaled_dot_product_attention` in one piece while a graph is traced.

Left alone, it becomes one of five fused operators or a dozen plain ones, with its mask converted
and padded to suit, all depending on the device. So it is traced as `rocfuse::attention` instead.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from rocfuse.frontends.aten import strides
from rocfuse.pytorch.composites import COMPOSITE, traced_as

_ORIGINAL = torch.ops.aten.scaled_dot_product_attention.default


@torch.library.custom_op("rocfuse::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    shares_heads: bool,
    order: list[int],
) -> Tensor:
    """The result's axes lie in `order`. This body runs only if the op has to stay in PyTorch."""
    result: Tensor = _ORIGINAL(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=shares_heads)
    return result.permute(order).contiguous().movedim(tuple(range(len(order))), tuple(order))


@_attention.register_fake
def _traced(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Tensor:
    *_, shares_heads, order = arguments
    others = [(*x.shape[:-3], 1) if shares_heads else x.shape[:-2] for x in (k, v)]
    batch = torch.broadcast_shapes(q.shape[:-2], *others)  # type: ignore[no-untyped-call]
    size = (*batch, q.shape[-2], v.shape[-1])
    return torch.empty_permuted(size, order, dtype=q.dtype, device=q.device)


def _hints(numbers: Sequence[Any]) -> list[Any]:
    """The values that symbols have in this call; None for one that depends on the data."""
    return [n.node.hint if isinstance(n, torch.SymInt) else n for n in numbers]


def _is_plain(x: Tensor) -> bool:
    """A subclass, such as a distributed or a nested tensor, has its own way with the operator."""
    return type(x) in (FakeTensor, FunctionalTensor) and None not in _hints((*x.shape, *x.stride()))


def _without_symbols(x: Tensor) -> Tensor:
    return torch.empty_strided(_hints(x.shape), _hints(x.stride()), dtype=x.dtype, device=x.device)


def _redirected(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    def as_pytorch_would(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Any:
        given = q, k, v, mask, dropout_p, is_causal
        return _ORIGINAL._op_dk(COMPOSITE, *given, scale=scale, enable_gqa=enable_gqa)

    tensors = [x for x in (q, k, v, attn_mask) if x is not None]
    wants_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if dropout_p or wants_gradient or not all(map(_is_plain, tensors)):
        return as_pytorch_would(*tensors)
    with disable_proxy_modes_tracing():
        eager = as_pytorch_would(*map(_without_symbols, tensors))  # the model may view its result
    order = list(strides.memory_order(eager.shape, eager.stride()))
    return _attention(q, k, v, attn_mask, is_causal, scale, enable_gqa, order)


def kept_whole() -> AbstractContextManager[None]:
    return traced_as(_ORIGINAL, _redirected)
