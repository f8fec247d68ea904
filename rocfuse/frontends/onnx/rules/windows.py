"""Convolutions and pools."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from rocfuse.dialects.ops.rules import require
from rocfuse.dialects.ops.sliding import Slide
from rocfuse.dialects.ops.windows import AVERAGE, LP, MAX
from rocfuse.frontends.onnx.node import Node, Rule, Rules
from rocfuse.frontends.onnx.operations import (
    flip,
    narrow,
    pad,
    repeat,
    reshape,
    transpose,
    unsqueeze,
)
from rocfuse.frontends.onnx.tensors import Tensor, apply

AUTO_PADS = {"auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


def _per_axis(node: Node, name: str, default: int, per_axis: int = 1) -> list[int]:
    count = (node.x.rank - 2) * per_axis
    require(count >= 1, f"needs an input of rank 3 or more, not {node.x.type}")
    values: list[int] = node.get(name) or [default] * count
    require(len(values) == count, f"needs {count} values in '{name}', not {len(values)}")
    require(min(values) >= default, f"has a value below {default} in '{name}'")
    return values


def _halves(totals: Sequence[int], more_after: bool) -> list[int]:
    smaller, larger = [n // 2 for n in totals], [n - n // 2 for n in totals]
    return smaller + larger if more_after else larger + smaller


def _geometry(node: Node, kernel: Sequence[int]) -> dict[str, Any]:
    """The attributes of a sliding window, with `auto_pad` worked out."""
    strides, dilations = _per_axis(node, "strides", 1), _per_axis(node, "dilations", 1)
    pads = _per_axis(node, "pads", 0, 2)
    if node["auto_pad"] == "VALID":
        pads = [0] * len(pads)
    elif node["auto_pad"] != "NOTSET":
        totals = [
            max((n - 1) // stride * stride + dilation * (taps - 1) + 1 - n, 0)
            for n, taps, stride, dilation in zip(node.x.shape[2:], kernel, strides, dilations)
        ]
        pads = _halves(totals, node["auto_pad"] == "SAME_UPPER")
    lists = {"kernel_shape": kernel, "strides": strides, "pads": pads, "dilations": dilations}
    return {name: tuple(values) for name, values in lists.items()}


def conv(node: Node, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    geometry = _geometry(node, node.get("kernel_shape") or w.shape[2:])
    return apply("hip.conv", x, w, bias, group=node["group"], **geometry)


def _spread(w: Tensor, axis: int, dilation: int) -> Tensor:
    """With `dilation - 1` zeros between neighbouring taps."""
    taps = w.shape[axis]
    spaced = pad(unsqueeze(w, axis + 1), axis + 1, 0, dilation - 1)
    spaced = reshape(spaced, (*w.shape[:axis], taps * dilation, *w.shape[axis + 1 :]))
    return narrow(spaced, axis, 0, (taps - 1) * dilation + 1)


def _phase_weights(w: Tensor, groups: int, strides: Sequence[int]) -> Tensor:
    """[C, M/g, k...] as [M * phases, C/g, ceil(k/stride)...]: a filter for each output phase."""
    channels, filters, *kernel = w.shape
    for axis, stride in enumerate(strides, 2):
        w = pad(w, axis, 0, -w.shape[axis] % stride)
    taps = [extent // stride for extent, stride in zip(w.shape[2:], strides)]
    split = [n for pair in zip(taps, strides) for n in pair]
    w = reshape(w, (groups, channels // groups, filters, *split))
    tap_axes = range(3, 3 + 2 * len(kernel), 2)
    for axis in tap_axes:
        w = flip(w, axis)
    w = transpose(w, (0, 2, *(axis + 1 for axis in tap_axes), 1, *tap_axes))
    return reshape(w, (groups * filters * math.prod(strides), channels // groups, *taps))


def _transposed_crop(node: Node, reaches: Sequence[int]) -> tuple[list[int], list[int]]:
    """Where the result starts in the unpadded output, and its extents."""
    strides, pixels = _per_axis(node, "strides", 1), node.x.shape[2:]
    extras, rank = _per_axis(node, "output_padding", 0), len(pixels)
    full = [s * (n - 1) + e + r for s, n, e, r in zip(strides, pixels, extras, reaches)]
    extents = node.get("output_shape", [])[-rank:]
    if not extents and node["auto_pad"].startswith("SAME"):
        extents = [n * stride for n, stride in zip(pixels, strides)]
    if extents:
        require(len(extents) == rank, f"needs {rank} values in 'output_shape'")
        totals = [max(have - want, 0) for have, want in zip(full, extents)]
        return _halves(totals, node["auto_pad"] == "SAME_UPPER")[:rank], extents
    pads = [0] * 2 * rank if node["auto_pad"] == "VALID" else _per_axis(node, "pads", 0, 2)
    return pads[:rank], [n - lead - trail for n, lead, trail in zip(full, pads, pads[rank:])]


def _conv_transpose(node: Node) -> Tensor:
    """One plain convolution computes every phase of the stride, and the phases are interleaved.

    Unlike a convolution of an input stuffed with zeros, this wastes no multiplications.
    """
    x, w, bias, groups = node.x, node.input(1), node.optional(2), node["group"]
    strides, rank = _per_axis(node, "strides", 1), x.rank - 2
    fits = w.rank == x.rank and w.size and w.shape[0] == x.shape[1]
    require(fits and groups >= 1 and x.shape[1] % groups == 0, f"cannot apply {w.type} to {x.type}")
    for axis, dilation in enumerate(_per_axis(node, "dilations", 1), 2):
        w = _spread(w, axis, dilation)
    starts, extents = _transposed_crop(node, w.shape[2:])
    require(min(extents) >= 1, "has pads that leave no output")
    filters, w = w.shape[1] * groups, _phase_weights(w, groups, strides)
    if bias is not None:
        bias = repeat(reshape(bias, [filters]), 0, math.prod(strides))
    kernel = w.shape[2:]
    # The convolution leaves out the whole strides that the crop would, where it can.
    skipped = [min(start // s, taps - 1) for start, s, taps in zip(starts, strides, kernel)]
    leads = [taps - 1 - skip for taps, skip in zip(kernel, skipped)]
    trails = [
        max((start + extent - 1) // stride + 1 - n, 0)
        for start, extent, stride, n in zip(starts, extents, strides, x.shape[2:])
    ]
    dense = dict.fromkeys(("strides", "dilations"), (1,) * rank)
    geometry: dict[str, Any] = {"kernel_shape": kernel, "pads": (*leads, *trails), **dense}
    y = apply("hip.conv", x, w, bias, group=groups, **geometry)
    images, _, *steps = y.shape
    order = [axis for n in range(2, 2 + rank) for axis in (n + rank, n)]
    y = transpose(reshape(y, (images, filters, *strides, *steps)), (0, 1, *order))
    y = reshape(y, (images, filters, *(n * stride for n, stride in zip(steps, strides))))
    for axis, (start, skip, stride, extent) in enumerate(zip(starts, skipped, strides, extents), 2):
        y = narrow(y, axis, start - skip * stride, extent)
    return y


def _require_agreed_divisor(node: Node, geometry: dict[str, Any]) -> None:
    """With no pads, ONNX's tests count what hangs over the edge, and onnxruntime does not."""
    if "pads" in node.attributes or node["auto_pad"] != "NOTSET":
        return
    columns = (geometry[name] for name in ("kernel_shape", "strides", "dilations", "pads", "pads"))
    slides = [Slide(*axis) for axis in zip(node.x.shape[2:], *columns)]
    require(
        all(slide.steps(ceil=True) <= slide.steps() for slide in slides),
        "has count_include_pad but no pads, so the divisor of a window that ceil_mode adds is "
        "ambiguous; give pads of 0 to count only its elements",
    )


def _pool(mode: int) -> Rule:
    def convert(node: Node) -> Tensor:
        require(not node.wants(1), "also gives the indices of its maxima, which is not supported")
        geometry = _geometry(node, node["kernel_shape"])
        if node.get("count_include_pad") and node.get("ceil_mode"):
            _require_agreed_divisor(node, geometry)
        return apply(
            "hip.pool",
            node.x,
            pool_mode=mode,
            ceil_mode=node.get("ceil_mode", 0),
            storage_order=0,
            count_include_pad=node.get("count_include_pad", 0),
            p=node.get("p", 2),
            **geometry,
        )

    return Rule(convert, AUTO_PADS)


def _global_pool(mode: int) -> Callable[[Node], Tensor]:
    return lambda node: apply("hip.global_pool", node.x, mode=mode, p=node.get("p", 2))


RULES: Rules = {
    "Conv": Rule(lambda node: conv(node, node.x, node.input(1), node.optional(2)), AUTO_PADS),
    "ConvTranspose": Rule(_conv_transpose, AUTO_PADS),
    "AveragePool": _pool(AVERAGE),
    "MaxPool": _pool(MAX),
    "LpPool": _pool(LP),
    "GlobalAveragePool": _global_pool(AVERAGE),
    "GlobalMaxPool": _global_pool(MAX),
    "GlobalLpPool": _global_pool(LP),
}
