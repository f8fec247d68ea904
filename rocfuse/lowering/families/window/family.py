"""The record of the window family."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops.contractions import CONVS
from rocfuse.dialects.perf_config import Config, WindowConfig
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.analysis.kernel_graph import KernelGraph, Member
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.base import C, Family
from rocfuse.lowering.families.gemm.routing import is_worth_tiling
from rocfuse.lowering.families.map.family import MapFamily
from rocfuse.lowering.families.window import model
from rocfuse.lowering.families.window.schedule import Window
from rocfuse.lowering.families.window.shape import WindowShape
from rocfuse.lowering.families.window.stencil import Stencil
from rocfuse.lowering.variants.sizes import ladder
from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture, architecture
from rocfuse.targets.products import Gpu, typical_gpu
from rocfuse.types.extents.symbolic import typical
from rocfuse.types.extents.values import Values, substitute

_WIDEST_GROUP = 8
"""The channels of a group, on either side, up to which FMAs beat a matrix unit's padded tiles."""
_SHORT_SUM, _LONG_SUM, _FEWEST_LONG_SUMS = 128, 4096, 2**14
"""Longer or fewer sums are better shared among threads, as a reduction's are."""


class WindowFamily(Family[WindowConfig]):
    configs = (WindowConfig,)

    def accepts(self, graph: KernelGraph) -> bool:
        if (window := _window_in(graph)) is None:
            return False
        return graph.product is None or _is_thin(window.op, graph.product)

    def default(self, graph: KernelGraph, target: Architecture, plain_abi: bool) -> Config:
        """If the results do not follow the window, an elementwise kernel gives the same bits."""
        keeps_fixed_config = plain_abi and graph.kind == "elementwise"
        if keeps_fixed_config or (shape := _shape_of(graph)) is None:
            return MapFamily().default(graph, target, plain_abi)
        return model.default_config(shape.typical, typical_gpu(target.name))

    def schedule(
        self, graph: KernelGraph, config: WindowConfig, target: Architecture, fast: bool
    ) -> Schedule:
        if (window := _window_in(graph)) is None:
            raise Error("it needs one convolution or pool with fixed weights' sizes, and elements")
        return Window(Stencil.of(graph, window), config, target)

    def variants(
        self, graph: KernelGraph, values: Values, target: Architecture
    ) -> list[KernelVariant]:
        window, shape, card = _window_in(graph), _shape_of(graph), typical_gpu(target.name)
        if window is None or shape is None:
            return super().variants(graph, values, target)

        def config_at(sizes: Values) -> Config:
            return model.default_config(shape.at(values).at(sizes).typical, card)

        return ladder(substitute(window.op.result.size, values), config_at, (1, 32))

    def leaner(self, graph: KernelGraph, config: WindowConfig, target: Architecture) -> Config:
        return halved(config, ("vector", "rows", "columns"))

    def space(
        self, graph: KernelGraph, default: WindowConfig, card: Gpu, values: Values
    ) -> Iterator[tuple[WindowConfig, float]]:
        shape = _shape_of(graph)
        assert shape is not None
        shape = shape.at(values).typical
        for config in model.candidates(shape, architecture(card.arch).wave_size):
            lanes = [config.lanes * n for n in (1, 4)] if config.lanes > 1 else [1]
            for abreast, more in itertools.product(lanes, (1, 2)):
                other = replace(config, lanes=abreast, waves=config.waves * more)
                yield other, model.seconds(shape, other, card)

    def seconds(self, graph: KernelGraph, config: WindowConfig, card: Gpu, values: Values) -> float:
        shape = _shape_of(graph)
        assert shape is not None
        return model.seconds(shape.at(values).typical, config, card)


def halved(config: C, sides: Sequence[str]) -> C:
    """Halve the longest of these sides of the block, or else the taps in flight."""
    side = max(sides, key=lambda name: getattr(config, name))
    side = side if getattr(config, side) > 1 else "unroll"
    return replace(config, **{side: -(-getattr(config, side) // 2)})


def _window_in(graph: KernelGraph) -> Member | None:
    """The kernel's convolution, or else its only pool."""
    pools = [member for member in graph.members if member.op.name == "hip.pool"]
    window = graph.contraction or (pools[0] if len(pools) == 1 else None)
    if window is None or window.op.name not in (*CONVS, "hip.conv_transpose", "hip.pool"):
        return None
    x, *weights = window.op.types[:2]
    is_empty = 0 in (x.size, window.op.result.size)
    return None if is_empty or graph.reductions or any(w.symbols for w in weights) else window


def _is_thin(conv: Op, product: MatmulShape) -> bool:
    """Whether too few filters share their samples to fill a matrix unit."""
    if not is_worth_tiling(product):
        return True
    groups, sums = conv["group"], typical(product.batch * product.m * product.n)
    widest = max(product.n, typical(conv.types[0].shape[1]) // groups)
    is_serial = product.k <= _SHORT_SUM or (product.k <= _LONG_SUM and sums >= _FEWEST_LONG_SUMS)
    return groups > 1 and widest <= _WIDEST_GROUP and is_serial


def _shape_of(graph: KernelGraph) -> WindowShape | None:
    if (window := _window_in(graph)) is not None:
        with suppress(Error):
            return WindowShape.of(Stencil.of(graph, window))
    return None
