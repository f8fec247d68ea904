"""Keeping recurrent layers in one piece while a graph is traced.

Left alone, they are unrolled step by step, or become an operator of oneDNN, cuDNN or MIOpen. So
each of those forms is traced as `rocfuse::recurrence` instead.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from rocfuse.pytorch.composites import traced_as

log = logging.getLogger("rocfuse.torch")

_aten = torch.ops.aten
_CELLS = ("rnn_relu", "rnn_tanh", "lstm", "gru")
"""In the order in which cuDNN and MIOpen number them."""
_ONEDNN_LSTM = 2


@torch.library.custom_op("rocfuse::recurrence", mutates_args=())
def recurrence(
    cell: str,
    x: Tensor,
    batch_sizes: Tensor | None,
    states: list[Tensor],
    weights: list[Tensor],
    layers: int,
    is_bidirectional: bool,
) -> list[Tensor]:
    """`x` is time-major, or packed. This body runs only if the op has to stay in PyTorch."""
    has_biases = len(weights) == 4 * layers * (1 + is_bidirectional)
    hidden = states if cell == "lstm" else states[0]
    given = hidden, weights, has_biases, layers, 0.0, False, is_bidirectional
    operator = getattr(_aten, cell)
    if batch_sizes is None:
        results = operator.input(x, *given, False)
    else:
        results = operator.data(x, batch_sizes.cpu(), *given)
    return [result.contiguous() for result in results]


@recurrence.register_fake
def _traced(
    _cell: str, x: Tensor, _sizes: Tensor | None, states: list[Tensor], *others: Any
) -> list[Tensor]:
    *_, is_bidirectional = others
    y = x.new_empty(*x.shape[:-1], states[0].shape[2] * (1 + is_bidirectional))
    return [y, *(x.new_empty(state.shape) for state in states)]


@torch.library.custom_op("rocfuse::upload", mutates_args=())
def upload(sizes: Tensor, device: torch.device) -> Tensor:
    """A packed sequence keeps its batch sizes on the host. Copying them is no op to warn about."""
    return sizes.to(device, non_blocking=not sizes.is_pinned(), copy=True)


@upload.register_fake
def _uploaded(sizes: Tensor, device: torch.device) -> Tensor:
    return torch.empty_like(sizes, device=device)


def obstacle(tensors: Sequence[Tensor], has_dropout: bool, has_projections: bool) -> str | None:
    """Why a layer cannot be fused. `tensors` are its input, its states and its weights."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return "needs gradients"
    if has_dropout:
        return "has dropout"
    if has_projections:
        return "has projections"
    kind = tensors[0].device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return "runs under autocast"
    return None


def fused(
    cell: str,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    layers: int,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> list[Tensor]:
    """As in eager PyTorch, the result is time-major in memory."""
    x = x.transpose(0, 1) if is_batch_first else x
    y, *finals = recurrence(cell, x, None, list(states), list(weights), layers, is_bidirectional)
    return [y.transpose(0, 1) if is_batch_first else y, *finals]


def _redirected(
    cell: str,
    x: Tensor,
    hidden: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Tensor, ...]:
    states = [hidden] if isinstance(hidden, Tensor) else hidden
    directions, drops = 1 + is_bidirectional, bool(dropout and is_training and layers > 1)
    each = len(weights) // layers
    has_projections = each > directions * (4 if has_biases else 2)
    if (why := obstacle([x, *states, *weights], drops, has_projections)) is None:
        return tuple(fused(cell, x, states, weights, layers, is_bidirectional, is_batch_first))
    log.warning("rocfuse unrolls aten.%s step by step: it %s", cell, why)
    # PyTorch's decomposition forgets the dropout between layers, so it gets one layer at a time.
    unroll, finals = torch._decomp.decomposition_table[getattr(_aten, cell).input], []
    for layer in range(layers):
        x = torch.dropout(x, dropout, True) if drops and layer else x
        own = [state.narrow(0, layer * directions, directions) for state in states]
        given = own if cell == "lstm" else own[0], weights[layer * each :][:each], has_biases
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
            x, *last = unroll(x, *given, 1, 0.0, is_training, is_bidirectional, is_batch_first)
        finals.append(last)
    return x, *map(torch.cat, zip(*finals))


@contextmanager
def kept_whole() -> Iterator[None]:
    with ExitStack() as stack:
        for cell in _CELLS:
            stack.enter_context(traced_as(getattr(_aten, cell).input, partial(_redirected, cell)))
        yield


def _cudnn(
    x: Tensor,
    weights: Sequence[Tensor],
    _weights_in_a_layer: int,
    flat_weights: Tensor | None,
    h: Tensor,
    c: Tensor | None,
    mode: int,
    _hidden: int,
    projection: int,
    layers: int,
    is_batch_first: bool,
    _dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    batch_sizes: Sequence[int],
    _dropout_state: Tensor | None,
) -> Any:
    """The last two results serve only the gradient."""
    cell, states = _CELLS[mode], [h] if c is None else [h, c]
    if is_training or obstacle([x, *states, *weights], False, bool(projection)):
        return NotImplemented
    if batch_sizes:
        runs = ((len(list(run)), size) for size, run in groupby(batch_sizes))
        sizes = torch.cat([x.new_full([count], size, dtype=torch.int64) for count, size in runs])
        y, h, *last = recurrence(cell, x, sizes, states, list(weights), layers, is_bidirectional)
    else:
        y, h, *last = fused(cell, x, states, weights, layers, is_bidirectional, is_batch_first)
    flat_weights = x.new_empty(0) if flat_weights is None else flat_weights.clone()
    reserve = x.new_empty(0, dtype=torch.uint8)
    return y.contiguous(), h, *(last or [x.new_empty(0)]), reserve, flat_weights


def _miopen(x: Tensor, weights: Sequence[Tensor], count: int, *others: Any) -> Any:
    h, c, mode, hidden, *rest = others
    flat_weights = torch.cat([weight.flatten() for weight in weights])
    return _cudnn(x, weights, count, flat_weights, h, c, mode, hidden, 0, *rest)


def _onednn(x: Tensor, *arguments: Any) -> Any:
    """One direction of one layer, always time-major. Without biases, theirs are placeholders."""
    weights, (h, c, is_reversed, batch_sizes, mode) = arguments[:4], arguments[4:9]
    *_, has_biases, _is_bidirectional, is_batch_first, is_training = arguments
    is_plain = mode == _ONEDNN_LSTM and not (batch_sizes or is_batch_first or is_training)
    if not is_plain or obstacle([x, h, c, *weights], False, False):
        return NotImplemented
    states = [state.reshape(1, *state.shape[-2:]) for state in (h, c)]
    x = x.flip(0) if is_reversed else x
    y, *finals = fused("lstm", x, states, weights[: 4 if has_biases else 2], 1, False, False)
    finals = [final.reshape(h.shape) for final in finals]
    return y.flip(0) if is_reversed else y, *finals, x.new_empty(0, dtype=torch.uint8)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    _aten._cudnn_rnn.default: _cudnn,
    _aten.miopen_rnn.default: _miopen,
    _aten.mkldnn_rnn_layer.default: _onednn,
}
