"""Convolutions and their gradients."""

from collections.abc import Sequence
from typing import Any

from rocfuse.dialects.ops.contractions import CHANNELS_INNERMOST, CONV_BACKWARD, has_channel_vectors
from rocfuse.frontends.aten.rules.operands import Rules, geometry, per_axis
from rocfuse.frontends.vocabulary.operations import first, reduce, widened
from rocfuse.frontends.vocabulary.tensors import Tensor, apply
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.symbolic import symbols_in

Sizes = Sequence[int]


def _apply(name: str, x: Tensor, *others: Tensor | None, **attributes: Any) -> Tensor:
    """Weights that may change are worth turning channels-last in every run."""
    groups = attributes["group"]
    attributes[CHANNELS_INNERMOST] = has_channel_vectors(x.shape[1] // groups, groups)
    return apply(name, x, *others, **attributes)


def _convolution(
    _: TensorType,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    pad: Sizes,
    dilation: Sizes,
    is_transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    window = geometry(w.rank - 2, w.shape[2:], stride, pad, dilation)
    if not is_transposed:
        return _apply("hip.conv", x, w, bias, group=groups, **window)
    extras = per_axis(output_padding, w.rank - 2)
    return _apply("hip.conv_transpose", x, w, bias, group=groups, output_padding=extras, **window)


def _gradients(
    _: TensorType,
    dy: Tensor,
    x: Tensor,
    w: Tensor,
    _bias_shape: Sizes | None,
    stride: Sizes,
    pad: Sizes,
    dilation: Sizes,
    is_transposed: bool,
    output_padding: Sizes,
    groups: int,
    _wanted: Sequence[bool],
) -> list[Tensor]:
    """The gradients for the input, the weights and the bias. Unused ones are never emitted."""
    rank = w.rank - 2
    window = geometry(rank, w.shape[2:], stride, pad, dilation)
    window["group"] = groups
    of_bias = reduce("sum", widened(dy), [0, *range(2, dy.rank)], keep=False)
    if not is_transposed:
        return [_spread(dy, w, x.shape, window), _apply(CONV_BACKWARD, x, dy, **window), of_bias]
    # The convolution that this one transposes runs from `dy` to `x`, and has no output padding.
    leads = window["pads"][:rank]
    trails = [lead - extra for lead, extra in zip(leads, per_axis(output_padding, rank))]
    for axis, trail in enumerate(trails, 2):
        dy = first(dy, axis, dy.shape[axis] + min(trail, 0))
    window["pads"] = (*leads, *(max(trail, 0) for trail in trails))
    return [_apply("hip.conv", dy, w, **window), _apply(CONV_BACKWARD, dy, x, **window), of_bias]


def _spread(dy: Tensor, w: Tensor, shape: Sizes, window: dict[str, Any]) -> Tensor:
    """Transpose a convolution, and pad its output for the pixels that follow the last window."""
    extras = []
    columns = (window[name] for name in ("kernel_shape", "strides", "dilations", "pads"))
    for extent, taps, stride, dilation, pad in zip(shape[2:], *columns):
        rest = (extent + 2 * pad - dilation * (taps - 1) - 1) % stride
        extras.append(stride - 1 if symbols_in(rest) else rest)
    dx = _apply("hip.conv_transpose", dy, w, output_padding=tuple(extras), **window)
    for axis, extent in enumerate(shape[2:], 2):
        dx = first(dx, axis, extent)
    return dx


RULES: Rules = {"convolution": _convolution, "convolution_backward": _gradients}
