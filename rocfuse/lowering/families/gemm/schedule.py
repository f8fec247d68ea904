"""Tiles of a matrix product: sum a segment, join it with the tile's others, run the epilogue."""

from dataclasses import replace
from itertools import pairwise

from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.elements.index import ZERO, Index, Mask, Var, lesser, mask_of
from rocfuse.elements.terms import Dot, Term, converted
from rocfuse.lowering.analysis.access import ceil_div, largest_divisor, read_once
from rocfuse.lowering.analysis.formulas import product_formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.kernel import Kernel, require_lds
from rocfuse.lowering.emit.memory import Lds, LoadPolicy
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.gemm.layers import Layers
from rocfuse.lowering.families.gemm.main_loop import MainLoop
from rocfuse.lowering.families.gemm.resources import Resources, resources_of, spare_registers
from rocfuse.lowering.tile.distribution import Segment, distribution_of
from rocfuse.lowering.tile.epilogue import Epilogue
from rocfuse.lowering.tile.fnuz import halved
from rocfuse.lowering.tile.lds_tile import Fragment
from rocfuse.lowering.tile.operands import Guard, Operand, stream_what_would_spill
from rocfuse.lowering.tile.partials import Partials, workspace_for
from rocfuse.lowering.tile.pipeline import Pipeline
from rocfuse.lowering.tile.staging import Buffers, Traffic
from rocfuse.lowering.tile.subnormals import guarded, needs_guard
from rocfuse.lowering.tile.unsigned import shifted
from rocfuse.targets.architectures import CACHE_LINE, Architecture
from rocfuse.targets.matrix_units import MatrixUnit
from rocfuse.targets.products import typical_gpu
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import content, possibly

_DEFAULT_GROUP = 8


def _factors(dot: Dot, target: Architecture) -> tuple[Term, Term]:
    """Widen 8-bit floats that no unit takes, to a type in which the unit flushes none of them."""
    types = {dot.a.dtype, dot.b.dtype}
    if not dot.a.dtype.is_fp8 or types == {target.multiplies_as(dot.a.dtype)}:
        return dot.a, dot.b
    would_flush = target.flushes_narrow_floats and types & {DType.F8E5M2, DType.F8E5M2FNUZ}
    wide = DType.BF16 if would_flush else DType.F16
    return converted(dot.a, wide), converted(dot.b, wide)


def _guard_for(dtype: DType, unit: MatrixUnit) -> Guard | None:
    return None if unit.reads_as(dtype) is dtype else halved if dtype.is_fp8 else shifted


class Contraction(Schedule):
    def __init__(
        self, graph: KernelGraph, config: GemmConfig, architecture: Architecture, fast: bool
    ) -> None:
        self.formulas, self.dot = product_formulas(graph)
        dtype = _factors(self.dot, architecture)[0].dtype
        self.layers = Layers.of(config, dtype, self.dot.dtype, architecture)
        self.config, self.tiling = config, self.layers.whole
        self.threads, (batch, _, n), k = self.tiling.threads, self.formulas.space, self.dot.var
        self.operands = self._operands(graph, architecture, fast)
        (self.down, parts), self.across = self._extents(), ceil_div(n.extent, config.n)
        self.distribution = distribution_of(config, batch.extent * self.down * self.across, parts)
        assert graph.product is not None
        depths = (k.extent // x.denominator * x.numerator for x in graph.product.shares_of_k)
        self.slices = [ceil_div(depth, config.k) for depth in depths]
        """How many slices each batch needs, repeating."""
        # Given neighbouring tiles, a few chiplets would have all the long ones.
        is_even = len(set(self.slices)) == 1
        self.chiplets = typical_gpu(architecture.name).chiplets if is_even else 1
        self.resources = self._resources(architecture)
        self.lds_bytes = self.resources.lds_bytes
        self.loads = LoadPolicy.of(config.buffer_ops, self._read_once(graph, architecture))
        self.epilogue = Epilogue(
            self.formulas, self.dot, self.tiling, architecture, self.lds_bytes, self.row_of
        )

        if self.distribution.most_parts > 1:
            per_slot = self.tiling.accumulators * self.tiling.unit.d_slots * self.threads
            self.workspace = workspace_for(self.distribution, per_slot, self.dot.dtype)
            if config.fixup_kernel:
                self.workspace = replace(self.workspace, flags=0)
                self.follow_up = FixUp(self, architecture)
        if self.follow_up is None:
            self.lds_bytes = max(self.lds_bytes, self.epilogue.lds_tile.bytes)
        require_lds(self.lds_bytes, architecture)

    def _extents(self) -> tuple[int, int]:
        """The tiles along M, and the parts of a sum that workgroups can share out."""
        m, k = self.formulas.space[1].extent, self.dot.var.extent
        return ceil_div(m, self.config.m), ceil_div(k, self.config.k)

    def _operands(
        self, graph: KernelGraph, target: Architecture, fast: bool
    ) -> tuple[Operand, Operand]:
        (a, b), (_, m, n), k = _factors(self.dot, target), self.formulas.space, self.dot.var
        unit = self.tiling.unit
        left, right = Fragment(unit.a, unit.a_slots), Fragment(unit.b, unit.b_slots)
        guard = guarded if needs_guard(self.dot.a.dtype, target, fast) else None
        of_a, of_b = (_guard_for(x.dtype, unit) or guard for x in (a, b))
        return (
            Operand(a, m, k, self.config.m, self.tiling, target, left, of_a),
            Operand(b, n, k, self.config.n, self.tiling, target, right, of_b),
        )

    def _resources(self, target: Architecture) -> Resources:
        dtype, slices = self.operands[0].term.dtype, self.distribution.longest
        stream_what_would_spill(self.operands, spare_registers(self.layers, dtype, target))
        traffic = Traffic.of(self.operands)
        return resources_of(self.config, self.layers, dtype, slices, traffic, target)

    def _pipeline(self, kernel: Kernel, lds: Lds) -> Pipeline:
        buffers = Buffers(lds, self.operands, self.resources.staging)
        return Pipeline(kernel, buffers, ping_pong=self.resources.plays_ping_pong)

    def row_of(self, row: Index) -> tuple[Index, Mask]:
        return row, ()

    def _read_once(self, graph: KernelGraph, target: Architecture) -> frozenset[int]:
        """Weights that no second tile reads, and no second slice a cache line of.

        The left operand is left alone, since it is most often what the last kernel wrote.
        """
        right, row_bytes = self.operands[1], self.config.k * self.dot.b.dtype.bytes
        if possibly(self.down > 1) or row_bytes < CACHE_LINE:
            return frozenset()
        return read_once(graph, right.term, (self.formulas.space[0], right.row, right.k), target)

    def emit(self, kernel: Kernel) -> None:
        thread, lds = kernel.thread, kernel.allocate_lds(self.lds_bytes)
        pipeline = self._pipeline(kernel, lds)
        with self.distribution.segments(thread, self.chiplets) as segment:
            corner = self.corner(segment.tile)
            loop = MainLoop(pipeline, self.operands, self.resources)
            sums = loop.run(corner, self._trimmed(segment))
            sums = self.layers.added(lds, sums)
            if self.follow_up is not None:
                self.partials(kernel).store(segment.tile, segment.part, sums)
                return
            is_last = ZERO + 1
            if kernel.flags is not None:
                is_last, sums = self.partials(kernel).fix_up(segment, sums, kernel.flags, lds)
            with thread.when(mask_of(is_last - 1)):
                self.epilogue.emit(kernel, lds, corner, sums)

    def _trimmed(self, segment: Segment) -> Segment:
        """Leave out the slices that are zero in this batch. The pipeline needs at least one."""
        if len(set(self.slices)) == 1:
            return segment
        batch = segment.tile // (self.down * self.across) % len(self.slices)
        needed = ZERO + self.slices[0]
        for number, (before, count) in enumerate(pairwise(self.slices)):
            needed += (batch - number).at_least(0).at_most(1) * (count - before)
        return replace(segment, count=lesser(segment.count, needed - segment.first).at_least(1))

    def partials(self, kernel: Kernel) -> Partials:
        assert kernel.partials is not None
        tiling = self.tiling
        return Partials(
            kernel.partials, self.distribution, tiling.accumulators, tiling.unit.d_slots
        )

    def corner(self, tile: Index) -> dict[Var, Index]:
        """Tiles that run at the same time form a block, and so share operands in the cache."""
        wanted = min(self.config.group or _DEFAULT_GROUP, content(self.down))
        group = largest_divisor(self.down, wanted)
        own = tile % (self.down * self.across)
        row, column = own // (group * self.across) * group + own % group, own // group % self.across
        places = tile // (self.down * self.across), row * self.config.m, column * self.config.n
        return dict(zip(self.formulas.space, places))


class FixUp(Schedule):
    """A second kernel that adds the parts and runs the epilogue, a band to a workgroup."""

    def __init__(self, first: Contraction, architecture: Architecture) -> None:
        self.first, self.formulas, self.threads = first, first.formulas, first.threads
        self.workspace = first.workspace
        self.band = first.config.m // first.tiling.tiles_m
        one_band = replace(first.tiling, config=replace(first.config, m=self.band))
        self.epilogue = Epilogue(self.formulas, first.dot, one_band, architecture, 0, first.row_of)
        require_lds(self.epilogue.lds_tile.bytes, architecture)

    def emit(self, kernel: Kernel) -> None:
        first, tiling, work = self.first, self.first.tiling, self.first.distribution
        lds = kernel.allocate_lds(self.epilogue.lds_tile.bytes)
        with kernel.thread.tiles(work.tiles * tiling.tiles_m) as item:
            tile, band = item // tiling.tiles_m, item % tiling.tiles_m
            parts = kernel.thread.narrowed(work.parts(tile) - 1, work.most_parts) + 1
            accumulators = [band * tiling.tiles_n + j for j in range(tiling.tiles_n)]
            sums = first.partials(kernel).total(tile, ZERO, 1, parts, accumulators)
            corner = first.corner(tile)
            corner[self.epilogue.m] += band * self.band
            self.epilogue.emit(kernel, lds, corner, sums)
