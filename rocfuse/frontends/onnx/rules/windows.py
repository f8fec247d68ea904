"""Convolutions, and the sliding windows that they share with pools."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rocfuse.dialects.ops.rules import require, require_fixed
from rocfuse.dialects.ops.sliding import Slide
from rocfuse.frontends.conditions import clamped_below
from rocfuse.frontends.onnx.node import Node, Rule, Rules
from rocfuse.frontends.vocabulary.operations import along, pad, transpose
from rocfuse.frontends.vocabulary.tensors import Operand, Tensor, apply
from rocfuse.types.extents.symbolic import greatest, possibly, surely, symbols_in

AUTO_PADS = {"auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}
WINDOW_DEFAULTS: dict[str, Any] = {
    "auto_pad": "NOTSET",
    "channels_last": 0,
    **{name: [] for name in ("kernel_shape", "pads", "strides")},
}
"""The attributes of ONNX Runtime's own convolutions and pools."""


def channels_second(node: Node) -> Node:
    """ONNX Runtime's ops may have their image channels-last. This is the node with it as usual."""
    if not node.get("channels_last"):
        return node
    last = node.x.rank - 1
    return replace(node, inputs=[transpose(node.x, (0, last, *range(1, last))), *node.inputs[1:]])


def channels_last(node: Node, y: Tensor) -> Tensor:
    """Undo `channels_second` on the node's result."""
    return transpose(y, (0, *range(2, y.rank), 1)) if node.get("channels_last") else y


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


def slides_of(node: Node, kernel: Sequence[int]) -> list[Slide]:
    """How the node's window moves along each axis, with `auto_pad` worked out."""
    require_fixed(kernel, "a window")
    strides, dilations = _per_axis(node, "strides", 1), _per_axis(node, "dilations", 1)
    pads = _per_axis(node, "pads", 0, 2)
    require(len(kernel) == len(strides), f"needs a window of {len(strides)} axes")
    if node["auto_pad"] == "VALID":
        pads = [0] * len(pads)
    elif node["auto_pad"] != "NOTSET":
        is_upper = node["auto_pad"] == "SAME_UPPER"
        totals = [
            (n - 1) // stride * stride + dilation * (taps - 1) + 1 - n
            for n, taps, stride, dilation in zip(node.x.shape[2:], kernel, strides, dilations)
        ]
        pads = _halves([greatest(total, 0) for total in totals], is_upper)
        # Where the windows leave elements over, onnxruntime skips about half of them at the start.
        slack = (not is_upper) + ("Pool" not in node.op_type)
        for axis, total in enumerate(totals):
            if possibly(-total - slack >= 2):
                pads[axis] -= greatest(-total - slack, 0) // 2
    columns = node.x.shape[2:], kernel, strides, dilations, pads, pads[len(kernel) :]
    return [Slide(*axis) for axis in zip(*columns)]


def with_fixed_pads(
    x: Tensor, slides: Sequence[Slide], fill: Operand
) -> tuple[Tensor, dict[str, Any]]:
    """An op's input and attributes. Pads that crop or depend on a symbol become a `hip.pad`."""
    _, taps, strides, dilations, leads, trails = zip(*(vars(slide).values() for slide in slides))
    pads = leads + trails
    if symbols_in(*pads) or min(pads) < 0:
        x, pads = _padded(x, pads, fill), (0,) * len(pads)
    return x, {"kernel_shape": taps, "strides": strides, "pads": pads, "dilations": dilations}


def _padded(x: Tensor, pads: Sequence[int], fill: Operand) -> Tensor:
    for axis, widths in enumerate(zip(pads, pads[len(pads) // 2 :]), 2):
        x = pad(x, axis, *widths, fill)
    return x


def with_room(node: Node, kernel: Sequence[int]) -> Node:
    """Pad an input of an extent such as `past + new` to fit the window. No run reads that pad."""
    x = node.x
    for axis, slide in enumerate(slides_of(node, kernel), 2):
        if surely((least := slide.reach - slide.lead - slide.trail) > 1):
            extent = clamped_below(slide.extent, least, "has a window larger than its input")
            x = pad(x, axis, 0, extent - slide.extent)
    return replace(node, inputs=[x, *node.inputs[1:]])


def conv(node: Node) -> Tensor:
    w = node.input(1)
    node = with_room(node, kernel := node.get("kernel_shape") or w.shape[2:])
    x, geometry = with_fixed_pads(node.x, slides_of(node, kernel), 0)
    return apply("hip.conv", x, w, node.optional(2), group=node["group"], **geometry)


def _conv_transpose(node: Node) -> Tensor:
    x, w = node.x, node.input(1)
    strides, dilations = _per_axis(node, "strides", 1), _per_axis(node, "dilations", 1)
    extras, rank = _per_axis(node, "output_padding", 0), x.rank - 2
    require(w.rank == x.rank, f"cannot apply {w.type} to {x.type}")
    pads = [0] * 2 * rank if node["auto_pad"] == "VALID" else _per_axis(node, "pads", 0, 2)
    require_fixed(w.shape[2:], "a window")
    wanted, is_same = node.get("output_shape", [])[-rank:], node["auto_pad"].startswith("SAME")
    if wanted or is_same:
        extents = wanted or [n * stride for n, stride in zip(x.shape[2:], strides)]
        require(len(extents) == rank, f"needs {rank} values in 'output_shape'")
        axes = zip(x.shape[2:], w.shape[2:], strides, dilations, extras, extents)
        excess = [s * (n - 1) + d * (k - 1) + 1 + extra - want for n, k, s, d, extra, want in axes]
        pads = _halves([greatest(n, 0) for n in excess], node["auto_pad"] == "SAME_UPPER")
        # Only a given shape makes the result longer, in onnxruntime and in ONNX's shape inference.
        if wanted:
            extras = [extra + greatest(-n, 0) for extra, n in zip(extras, excess)]
    convolve = partial(
        apply,
        "hip.conv_transpose",
        x,
        w,
        kernel_shape=tuple(node.get("kernel_shape") or w.shape[2:]),
        strides=tuple(strides),
        dilations=tuple(dilations),
        group=node["group"],
    )
    if not symbols_in(*pads, *extras):
        return convolve(node.optional(2), pads=tuple(pads), output_padding=tuple(extras))
    whole = convolve(None, pads=(0,) * 2 * rank, output_padding=(0,) * rank)
    trails = [want + lead - n for want, lead, n in zip(wanted, pads, whole.shape[2:])]
    y = _padded(whole, [-lead for lead in pads[:rank]] + trails, 0)
    return y + along(node.input(2), 1, y.rank) if node.has(2) else y


RULES: Rules = {
    "Conv": Rule(conv, AUTO_PADS),
    "ConvTranspose": Rule(_conv_transpose, AUTO_PADS),
}
