"""Each workgroup computes a run of consecutive elements, a vector at a time."""

from collections.abc import Sequence
from functools import reduce

from rocfuse.dialects.perf_config import ElementwiseConfig
from rocfuse.elements.index import Index, Var, mask_of
from rocfuse.elements.terms import Load
from rocfuse.lowering.analysis import access
from rocfuse.lowering.analysis.formulas import Formulas, map_formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.evaluator import Point
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.emit.lanes import lane_variable
from rocfuse.lowering.emit.memory import SCALAR
from rocfuse.lowering.emit.schedule import Schedule, thread_count
from rocfuse.targets.architectures import Architecture
from rocfuse.types.extents.symbolic import Symbolic, greatest, possibly, typical

_MOST_UNROLLED_TURNS = 8
_FEW_VALUES = 256


def is_cached(load: Load, element: Var) -> bool:
    """Whether it reads few values many times, as that of a scale for each channel does."""
    return access.footprint(load) * _FEW_VALUES < typical(element.extent) * load.dtype.bytes


def natural_vector(formulas: Formulas) -> int:
    element, stored = formulas.space[0], (store.term for store in formulas.stores)
    streamed = (x for x in formulas.loads if not is_cached(x, element))
    return access.widest_vector(streamed, element, *stored)


def without_core(graph: KernelGraph, waves: int, target: Architecture) -> Schedule:
    """Schedule another family's kernel as a map, because its core op has nothing to compute."""
    return Elementwise(map_formulas(graph), ElementwiseConfig(waves=waves), target)


class Elementwise(Schedule):
    def __init__(
        self, formulas: Formulas, config: ElementwiseConfig, architecture: Architecture
    ) -> None:
        self.formulas, self.tile = formulas, config.tile
        self.threads = thread_count(config.waves, architecture)
        # With symbols, the result that is typically the largest need not always be.
        sizes = (store.domain[0].extent for store in formulas.stores)
        self.size = reduce(greatest, sizes, formulas.space[0].extent)
        per_thread = access.power_of_two_below(self.tile // self.threads)
        divides_tile = self.tile & -self.tile
        self.lane = lane_variable(min(natural_vector(formulas), per_thread, divides_tile))

    def emit(self, kernel: Kernel) -> None:
        thread = kernel.thread
        whole_tiles, rest = divmod(self.size, self.tile)
        with thread.tiles(access.ceil_div(self.size, self.tile)) as tile:

            def whole() -> None:
                self._run(kernel, thread.narrowed(tile, whole_tiles) * self.tile, self.tile)

            def last() -> None:
                if isinstance(rest, Symbolic):
                    self._run_to_the_end(kernel, tile * self.tile)
                else:
                    self._run(kernel, Index(constant=whole_tiles * self.tile), rest)

            thread.either(mask_of(whole_tiles - 1 - tile), whole, last)

    def _run(self, kernel: Kernel, start: Index, length: int) -> None:
        """Emit the full turns of vectors, then the spare vectors, then the spare elements."""
        thread, width = kernel.thread, self.lane.extent
        vectors, elements = divmod(length, width)
        turns, spare = divmod(vectors, self.threads)
        stride = self.threads * width
        mine = start + thread.id * width + self.lane.index
        batches, remaining = divmod(turns, _MOST_UNROLLED_TURNS)
        if batches:
            with thread.repeat(batches) as batch:
                first = mine + batch * _MOST_UNROLLED_TURNS * stride
                self._compute(
                    kernel, [first + n * stride for n in range(_MOST_UNROLLED_TURNS)], self.lane
                )
        self._compute(
            kernel, [mine + n * stride for n in range(turns - remaining, turns)], self.lane
        )
        if spare:
            with thread.below(thread.id, spare) as vector:
                place = start + turns * stride + vector * width + self.lane.index
                self._compute(kernel, [place], self.lane)
        if elements:
            with thread.below(thread.id, elements) as element:
                self._compute(kernel, [start + vectors * width + element], SCALAR)

    def _run_to_the_end(self, kernel: Kernel, start: Index) -> None:
        """Compute the last partial tile, whose length is known only at launch."""
        thread, width = kernel.thread, self.lane.extent
        with thread.repeat(access.ceil_div(self.tile, self.threads * width)) as turn:
            number = start // width + turn * self.threads + thread.id
            with thread.below(number, self.size // width) as vector:
                self._compute(kernel, [vector * width + self.lane.index], self.lane)
        if possibly(self.size % width != 0):
            with thread.below(self.size // width * width + thread.id, self.size) as element:
                self._compute(kernel, [element], SCALAR)

    def _compute(self, kernel: Kernel, places: Sequence[Index], lane: Var) -> None:
        stores = self.formulas.stores
        points = [Point({store.domain[0]: place for store in stores}, lane) for place in places]
        if len(points) > 1:
            for point in points:
                kernel.evaluator.prefetch((store.term for store in stores), point)
        for point in points:
            for store in stores:
                kernel.evaluator.store(store, point)
