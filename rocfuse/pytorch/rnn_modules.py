"""What Dynamo traces in the place of the `forward` of `nn.LSTM`, `nn.GRU` and `nn.RNN`.

In PyTorch's own, Dynamo fixes the length of a sequence, and gives up on a packed one.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import _VF, Tensor, nn  # noqa: F401 (TorchScript looks up the original's names here)
from torch.nn.utils.rnn import PackedSequence

from rocfuse.pytorch.recurrences import fused, obstacle, recurrence, upload

log = logging.getLogger("rocfuse.torch")

Forward = Callable[..., Any]


@functools.cache
def install() -> None:
    for kind in nn.LSTM, nn.GRU, nn.RNN:
        kind.forward = _traceable(kind.forward)  # type: ignore[method-assign]


def _traceable(original: Forward) -> Forward:
    @functools.wraps(original)
    def forward(self: nn.RNNBase, input: Tensor | PackedSequence, hx: Any = None) -> Any:
        # Some versions of Dynamo take `is_exporting()` to be always true.
        if not torch.compiler.is_dynamo_compiling() or torch.compiler._is_exporting_flag:
            return original(self, input, hx)
        return _forward(original, self, input, hx)

    return forward


def _forward(original: Forward, layer: nn.RNNBase, input: Tensor | PackedSequence, hx: Any) -> Any:
    is_packed = isinstance(input, PackedSequence)
    x = input.data if isinstance(input, PackedSequence) else input
    states = [] if hx is None else [hx] if isinstance(hx, Tensor) else list(hx)
    weights = [getattr(layer, name) for name in layer._flat_weights_names]
    has_dropout = layer.training and layer.dropout > 0 and layer.num_layers > 1
    if why := obstacle([x, *states, *weights], has_dropout, layer.proj_size > 0):
        return _in_pytorch(why, original, layer, input, hx)

    cell, layers = layer.mode.lower(), layer.num_layers
    if isinstance(input, PackedSequence):
        order = input.sorted_indices
        batch = (_longest_step(input.batch_sizes) if order is None else order).shape[:1]
    else:
        batch = x.shape[:-1][:1] if layer.batch_first and x.dim() == 3 else x.shape[1:-1]
    shape = (layers * (1 + layer.bidirectional), *batch, layer.hidden_size)
    count = 2 if cell == "lstm" else 1
    states = [x.new_zeros(shape)] * count if hx is None else states
    if not (
        x.dim() in ((2,) if is_packed else (2, 3))
        and x.shape[-1] == layer.input_size
        and x.numel() > 0
        and [state.shape for state in states] == [shape] * count
        and all(y.dtype == x.dtype and y.device == x.device for y in (*states, *weights))
    ):
        return _in_pytorch("has an empty or invalid input", original, layer, input, hx)

    if isinstance(input, PackedSequence):
        states = states if hx is None else _reordered(states, input.sorted_indices)
        sizes = None if batch[0] == 1 else upload(input.batch_sizes, x.device)
        x = x.unsqueeze(1) if sizes is None else x
        rows, *finals = recurrence(cell, x, sizes, states, weights, layers, layer.bidirectional)
        y: Any = PackedSequence(rows.flatten(1), *input[1:])
        finals = _reordered(finals, input.unsorted_indices)
    elif batch:
        y, *finals = fused(cell, x, states, weights, layers, layer.bidirectional, layer.batch_first)
    else:
        x, *states = (each.unsqueeze(1) for each in (x, *states))
        results = fused(cell, x, states, weights, layers, layer.bidirectional, False)
        y, *finals = (each.squeeze(1) for each in results)
    return y, tuple(finals) if cell == "lstm" else finals[0]


def _reordered(states: list[Tensor], order: Tensor | None) -> list[Tensor]:
    if order is None or order.shape[0] == 1:
        return states
    return [state.index_select(1, order) for state in states]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _longest_step(batch_sizes: Tensor) -> Tensor:
    """Give the batch as the size of a tensor, which Dynamo can keep open."""
    return torch.empty(int(batch_sizes[0]), 0)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _in_pytorch(why: str, original: Forward, layer: nn.RNNBase, *arguments: Any) -> Any:
    _warn_once(type(layer).__name__, why)
    return original(layer, *arguments)


@functools.cache
def _warn_once(name: str, why: str) -> None:
    log.warning("rocfuse leaves nn.%s to PyTorch: it %s", name, why)
