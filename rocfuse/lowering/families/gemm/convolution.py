"""A convolution whose left operand is a patch of the image, so that only its filters stream."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from rocfuse import mlir
from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.elements.index import ZERO, Index, Mask, Var, constant, mask_of, within
from rocfuse.elements.position import Position
from rocfuse.elements.terms import Literal, Term, choose
from rocfuse.elements.value import Value
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.analysis.formulas import term_of
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.emit.memory import Lds
from rocfuse.lowering.emit.schedule import share_of
from rocfuse.lowering.families.gemm.resources import Resources, resources_of, spare_registers
from rocfuse.lowering.families.gemm.schedule import Contraction
from rocfuse.lowering.tile.distribution import Segment
from rocfuse.lowering.tile.lds_tile import Fragment
from rocfuse.lowering.tile.operands import Operand, Route, stream_what_would_spill
from rocfuse.lowering.tile.patch import CHANNEL_RUN, Patch, PatchTile, takes_patches
from rocfuse.lowering.tile.pieces import Piece
from rocfuse.lowering.tile.pipeline import Pipeline, Use
from rocfuse.lowering.tile.slices import Slices
from rocfuse.lowering.tile.staging import Buffers, Traffic
from rocfuse.lowering.tile.tasks import Task, run_all
from rocfuse.lowering.tile.tiling import Tiling
from rocfuse.lowering.tile.walks import Walk, WalkKind
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture
from rocfuse.types.extents.symbolic import possibly

_LEAST_REGISTERS, _MOST_REGISTERS = 16, 64
"""How much of a patch a thread holds on its way to LDS."""


def _along_channels(x: Operand, walk: Walk, patch: Patch, beside: int) -> Walk:
    """Keep a walk that loads vectors of channels. Any other gives way to a gather of them."""
    channels, full = patch.window.channels, VECTOR_BYTES // x.term.dtype.bytes
    if walk.kind is WalkKind.ALONG_K and walk.width > 1 and channels >= CHANNEL_RUN:
        return walk
    padding = full - patch.loads_in_a_cell if patch.channels == full else 0
    return Walk(WalkKind.GATHER, x.rows, x.depth, (1, full), beside, padding=padding)


class _Image(Operand):
    """Its rows are the cells of a patch, and its K is their channels."""

    def __init__(
        self, term: Term, cell: Var, k: Var, patch: Patch, tiling: Tiling, target: Architecture
    ) -> None:
        self.patch, fragment = patch, Fragment(tiling.unit.a, tiling.unit.a_slots)
        tiling = replace(tiling, config=replace(tiling.config, k=patch.channels))
        super().__init__(term, cell, k, patch.cells, tiling, target, fragment)
        self.tile = PatchTile(**vars(self.tile), patch=patch)
        if self.is_in_lane_order:  # such a copy cannot skip the padding
            self.walk = replace(self.walk, depth=self.tile.pitch)

    def _walk(self, tiling: Tiling, target: Architecture) -> Walk:
        return _along_channels(self, super()._walk(tiling, target), self.patch, self.rows)


class _Filters(Operand):
    """If they are channels-first, neighbouring threads gather neighbouring taps."""

    def __init__(
        self, term: Term, n: Var, k: Var, patch: Patch, tiling: Tiling, target: Architecture
    ) -> None:
        self.patch, fragment = patch, Fragment(tiling.unit.b, tiling.unit.b_slots)
        super().__init__(term, n, k, tiling.config.n, tiling, target, fragment)

    def _walk(self, tiling: Tiling, target: Architecture) -> Walk:
        return _along_channels(self, super()._walk(tiling, target), self.patch, 1)


class PatchConvolution(Contraction):
    """Workgroups divide a tile's sum by whole patches."""

    def __init__(
        self, graph: KernelGraph, config: GemmConfig, target: Architecture, fast: bool
    ) -> None:
        assert graph.product is not None
        self.patch = Patch.of(
            graph.product.window, config.m, config.patch_width, config.patch_channels
        )
        if not takes_patches(graph.product.dtype, target):
            raise Error(f"patchWidth is not available for {graph.product.dtype} on {target.name}")
        self.block, self.number = Var("block", self.patch.tiles), Var("patch", self.patch.count)
        super().__init__(graph, config, target, fast)

    def _extents(self) -> tuple[int, int]:
        return self.patch.tiles, self.patch.count

    def _operands(
        self, graph: KernelGraph, target: Architecture, fast: bool
    ) -> tuple[Operand, Operand]:
        patch, (batch, _, n) = self.patch, self.formulas.space
        cell, channel = Var("cell", patch.cells), Var("channel", patch.channels)
        k, window = Var("k", patch.depth), patch.window

        def factor(number: int, axes: list[Index], channel: Index) -> Term:
            assert graph.contraction is not None
            value = graph.contraction.op.inputs[number]
            shape = mlir.type_of(value).shape
            bounds = (c for axis, extent in zip(axes, shape) for c in within(axis, extent))
            inside = mask_of(*bounds, window.channels - 1 - channel)
            term = term_of(graph, value, Position.at(shape, axes), inside)
            return choose(inside, term, Literal(term.dtype, 0))

        sample = patch.sample(self.block.index, self.number.index, cell.index, channel.index)
        weight = patch.weight(self.number.index, k.index)
        image = factor(0, window.sample(batch.index, *sample), sample[1])
        filters = factor(1, window.weight(batch.index, n.index, *weight), weight[0])
        return (
            _Image(image, cell, channel, patch, self.tiling, target),
            _Filters(filters, n, k, patch, self.tiling, target),
        )

    def _resources(self, target: Architecture) -> Resources:
        (image, filters), dtype = self.operands, self.operands[0].term.dtype
        spare = spare_registers(self.layers, dtype, target)
        stream_what_would_spill([filters], spare)
        traffic = replace(Traffic.of([filters]), fixed_bytes=image.tile.bytes)
        slices = ceil_div(self.patch.depth, self.config.k)
        needs = resources_of(self.config, self.layers, dtype, slices, traffic, target)
        # Until the first patch is in LDS, the sums take no registers.
        room = needs.most_registers // 2 if self.distribution.longest == 1 else spare
        room -= needs.staging.register_sets * traffic.registers
        self.patch_registers = min(max(room, _LEAST_REGISTERS), _MOST_REGISTERS)
        return needs

    def _pipeline(self, kernel: Kernel, lds: Lds) -> Pipeline:
        image, filters = self.operands
        buffers = Buffers(lds, [filters], self.resources.staging, [image])
        return _PatchPipeline(kernel, buffers, self)

    def row_of(self, row: Index) -> tuple[Index, Mask]:
        return self.patch.pixel(row)


class _PatchPipeline(Pipeline):
    """Runs the filters past one patch after another."""

    def __init__(self, kernel: Kernel, buffers: Buffers, schedule: PatchConvolution) -> None:
        super().__init__(kernel, buffers, ping_pong=schedule.resources.plays_ping_pong)
        self.schedule = schedule

    def run(
        self,
        corner: Mapping[Var, Index],
        var: Var,
        depth: int,
        segment: Segment,
        carried: list[Value],
        use: Use,
    ) -> list[Value]:
        schedule, thread, [image] = self.schedule, self.thread, self.buffers.fixed
        slices, run = ceil_div(var.extent, depth), super().run
        whole = Segment(segment.tile, ZERO, constant(slices), ZERO, slices)
        block = corner[schedule.formulas.space[1]] // schedule.config.m
        start = {**corner, schedule.block: block, image.row: ZERO, image.k: ZERO}

        def one_patch(step: Index, carried: list[Value]) -> list[Value]:
            if possibly(segment.count.high > 1):
                thread.barrier()
            number = thread.narrowed(segment.first + step, segment.bound)
            return run({**start, schedule.number: number}, var, depth, whole, carried, use)

        return thread.loop(segment.count, carried, one_patch, may_unroll=False)

    def _fetch_fixed(self, slices: Slices) -> None:
        """Its addresses are worked out anew for each patch, or they would take many registers."""
        thread, [x] = self.thread, self.buffers.fixed
        with thread.afresh() if self.schedule.distribution.longest > 1 else nullcontext():
            if x.route is Route.COPIED:
                slices.fetch(x, ZERO)
                return
            turns = ceil_div(x.walk.count, thread.threads)
            together = ceil_div(turns, ceil_div(x.registers, self.schedule.patch_registers) or 1)

            def requested(batch: Index) -> list[Task]:
                own = (
                    share_of(thread, x.walk.count, batch * together + n) for n in range(together)
                )
                pieces = (Piece(self.kernel.evaluator, x, share, slices.corner) for share in own)
                return [partial(y.stash, y.request(), self.buffers.memory[x], ZERO) for y in pieces]

            if together == turns:
                slices.arriving += requested(ZERO)
                return
            with thread.repeat(ceil_div(turns, together)) as batch:
                run_all(requested(batch))
