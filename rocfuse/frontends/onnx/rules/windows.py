"""Convolutions and pools."""

from collections.abc import Callable, Sequence
from typing import Any

from rocfuse.dialects.ops.rules import require, require_fixed
from rocfuse.dialects.ops.sliding import Slide
from rocfuse.dialects.ops.windows import AVERAGE, LP, MAX
from rocfuse.extents.symbolic import greatest, surely, symbols_in
from rocfuse.frontends.onnx.node import Node, Rule, Rules
from rocfuse.frontends.vocabulary.folding import bounds
from rocfuse.frontends.vocabulary.operations import pad
from rocfuse.frontends.vocabulary.tensors import Tensor, apply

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
    require_fixed(kernel, "a window")
    strides, dilations = _per_axis(node, "strides", 1), _per_axis(node, "dilations", 1)
    pads = _per_axis(node, "pads", 0, 2)
    if node["auto_pad"] == "VALID":
        pads = [0] * len(pads)
    elif node["auto_pad"] != "NOTSET":
        totals = [
            greatest((n - 1) // stride * stride + dilation * (taps - 1) + 1 - n, 0)
            for n, taps, stride, dilation in zip(node.x.shape[2:], kernel, strides, dilations)
        ]
        pads = _halves(totals, node["auto_pad"] == "SAME_UPPER")
    lists = {"kernel_shape": kernel, "strides": strides, "pads": pads, "dilations": dilations}
    return {name: tuple(values) for name, values in lists.items()}


def _with_fixed_pads(x: Tensor, geometry: dict[str, Any], fill: float) -> Tensor:
    """Pads that depend on a symbol, as those of a strided `auto_pad` do, become an op."""
    pads = geometry["pads"]
    if symbols_in(*pads):
        geometry["pads"] = (0,) * len(pads)
        for axis, widths in enumerate(zip(pads, pads[len(pads) // 2 :]), 2):
            x = pad(x, axis, *widths, fill)
    return x


def conv(node: Node, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    geometry = _geometry(node, node.get("kernel_shape") or w.shape[2:])
    x = _with_fixed_pads(x, geometry, 0)
    return apply("hip.conv", x, w, bias, group=node["group"], **geometry)


def _conv_transpose(node: Node) -> Tensor:
    x, w = node.x, node.input(1)
    strides, dilations = _per_axis(node, "strides", 1), _per_axis(node, "dilations", 1)
    extras, rank = _per_axis(node, "output_padding", 0), x.rank - 2
    require(w.rank == x.rank, f"cannot apply {w.type} to {x.type}")
    pads = [0] * 2 * rank if node["auto_pad"] == "VALID" else _per_axis(node, "pads", 0, 2)
    require_fixed(w.shape[2:], "a window")
    extents = node.get("output_shape", [])[-rank:]
    if not extents and node["auto_pad"].startswith("SAME"):
        extents = [n * stride for n, stride in zip(x.shape[2:], strides)]
    if extents:
        require(len(extents) == rank, f"needs {rank} values in 'output_shape'")
        axes = zip(x.shape[2:], w.shape[2:], strides, dilations, extras, extents)
        excess = [s * (n - 1) + d * (k - 1) + 1 + extra - want for n, k, s, d, extra, want in axes]
        require_fixed(excess, "padding")
        pads = _halves([max(n, 0) for n in excess], node["auto_pad"] == "SAME_UPPER")
        extras = [extra + max(-n, 0) for extra, n in zip(extras, excess)]
    return apply(
        "hip.conv_transpose",
        x,
        w,
        node.optional(2),
        kernel_shape=tuple(node.get("kernel_shape") or w.shape[2:]),
        strides=tuple(strides),
        pads=tuple(pads),
        dilations=tuple(dilations),
        output_padding=tuple(extras),
        group=node["group"],
    )


def _require_agreed_divisor(node: Node, geometry: dict[str, Any]) -> None:
    """With no pads, ONNX's tests count what hangs over the edge, and onnxruntime does not."""
    if "pads" in node.attributes or node["auto_pad"] != "NOTSET":
        return
    columns = (geometry[name] for name in ("kernel_shape", "strides", "dilations", "pads", "pads"))
    slides = [Slide(*axis) for axis in zip(node.x.shape[2:], *columns)]
    require(
        all(surely(slide.steps(ceil=True) <= slide.steps()) for slide in slides),
        "has count_include_pad but no pads, so the divisor of a window that ceil_mode adds is "
        "ambiguous; give pads of 0 to count only its elements",
    )


def _pool(mode: int) -> Rule:
    def convert(node: Node) -> Tensor:
        require(not node.wants(1), "also gives the indices of its maxima, which is not supported")
        geometry = _geometry(node, node["kernel_shape"])
        if node.get("count_include_pad") and node.get("ceil_mode"):
            _require_agreed_divisor(node, geometry)
        if mode == AVERAGE and not node.get("count_include_pad"):
            require_fixed(geometry["pads"], "padding")
        x = _with_fixed_pads(node.x, geometry, bounds(node.x.dtype)[0] if mode == MAX else 0)
        return apply(
            "hip.pool",
            x,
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
