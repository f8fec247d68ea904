"""Pools."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rocfuse.dialects.ops.rules import require
from rocfuse.dialects.ops.sliding import Slide
from rocfuse.dialects.ops.windows import AVERAGE, LP, MAX
from rocfuse.frontends.onnx.node import Node, Rule, Rules
from rocfuse.frontends.onnx.rules.windows import AUTO_PADS, slides_of, with_fixed_pads, with_room
from rocfuse.frontends.vocabulary.operations import (
    cast,
    expand,
    gather,
    iota,
    narrow,
    reduce,
    reshape,
    unsqueeze,
    where,
    widened,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant, integers
from rocfuse.types.arrays import bounds
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import surely, symbols_in


def _overhang(slide: Slide) -> int:
    """How much longer than the padded input the window is known to be."""
    excess = slide.reach - slide.extent - slide.lead - slide.trail
    return 0 if symbols_in(excess) else max(excess, 0)


def _count(slide: Slide, ceil: bool) -> int:
    """Count the windows. Runtimes allow one that is too long by less than a stride."""
    overhang = _overhang(slide)
    return 1 - overhang // slide.stride if overhang else slide.steps(ceil)


def pool(mode: int, node: Node) -> list[Tensor]:
    ceil, counts_pads = bool(node.get("ceil_mode")), node.get("count_include_pad", 0)
    node = node if ceil else with_room(node, node["kernel_shape"])
    x, slides = node.x, slides_of(node, node["kernel_shape"])
    counts = [_count(slide, ceil) for slide in slides]
    require(not any(surely(n < 0) for n in counts), f"has a window too large for {x.type}")
    if 0 in counts:
        return [expand(constant(0, t), (*x.shape[:2], *counts)) for t in (x.dtype, DType.I64)]
    if counts_pads and node.version < 19 and not ceil:
        # In these opsets onnxruntime then divides by the whole window.
        slides = [replace(slide, trail=slide.trail + _overhang(slide)) for slide in slides]
    ceil = ceil or any(map(_overhang, slides))
    options = {"ceil_mode": int(ceil), "count_include_pad": counts_pads, "p": node.get("p", 2)}

    def pooled(x: Tensor) -> Tensor:
        x, geometry = with_fixed_pads(x, slides, bounds(x.dtype)[0] if mode == MAX else 0)
        y = apply("hip.pool", x, pool_mode=mode, storage_order=0, **options, **geometry)
        for axis, count in enumerate(counts, 2):
            y = y if y.shape[axis] == count else narrow(y, axis, 0, count)
        return y

    pads = [width for slide in slides for width in (slide.lead, slide.trail)]
    if mode == AVERAGE and not counts_pads and (symbols_in(*pads) or min(pads) < 0):
        # Such pads are an op of their own, so the pool counts them, and that is divided out.
        ones = expand(constant(1, x.dtype.widened), (1, 1, *x.shape[2:]))
        return [cast(pooled(widened(x)) / pooled(ones), x.dtype)]
    y = pooled(x)
    return [y, _places_of_maxima(x, y, slides, node["storage_order"])] if node.wants(1) else [y]


def _places_of_maxima(x: Tensor, y: Tensor, slides: Sequence[Slide], by_columns: int) -> Tensor:
    """Find the first maximum in each window, as an offset into all of `x`."""
    windows, peaks, offsets, inside = x, y, integers(0), constant(True)
    for number, (slide, count) in enumerate(zip(slides, y.shape[2:])):
        taps = iota(slide.taps) * slide.dilation - slide.lead
        places = unsqueeze(iota(count) * slide.stride, 1) + taps
        windows = gather(windows, places.maximum(0).minimum(slide.extent - 1), 2 + 2 * number)
        peaks = unsqueeze(peaks, 3 + 2 * number)
        places = reshape(places, places.shape + (1, 1) * (len(slides) - 1 - number))
        offsets = offsets * slide.extent + places
        inside &= (places >= 0) & (places < slide.extent)
    is_peak = windows.equals(peaks) | ~windows.equals(windows)
    pixels = math.prod(x.shape[2:])
    candidates = where(is_peak & inside, offsets, pixels - 1)
    first = reduce("min", candidates, range(3, candidates.rank, 2), keep=False)
    if by_columns:
        rest, first = first, integers(0)
        for slide in reversed(slides):
            outer = rest / slide.extent
            rest, first = outer, first * slide.extent + (rest - outer * slide.extent)
    planes = reshape(iota(math.prod(x.shape[:2])), x.shape[:2] + (1,) * len(slides))
    return planes * pixels + first


def _global_pool(mode: int) -> Callable[[Node], Tensor]:
    return lambda node: apply("hip.global_pool", node.x, mode=mode, p=node.get("p", 2))


RULES: Rules = {
    "AveragePool": Rule(partial(pool, AVERAGE), AUTO_PADS),
    "MaxPool": Rule(partial(pool, MAX), AUTO_PADS),
    "LpPool": Rule(partial(pool, LP), AUTO_PADS),
    "GlobalAveragePool": _global_pool(AVERAGE),
    "GlobalMaxPool": _global_pool(MAX),
    "GlobalLpPool": _global_pool(LP),
}
