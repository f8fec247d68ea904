"""The main loop: each workgroup sums one tile, while later slices of K are on their way to LDS."""

from collections.abc import Mapping
from dataclasses import dataclass

from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.elements.index import ZERO, Index, Var, constant
from rocfuse.elements.value import Value
from rocfuse.lowering.access import ceil_div
from rocfuse.lowering.emit.kernel import Kernel, require_lds
from rocfuse.lowering.emit.memory import Memory
from rocfuse.lowering.formulas import product_formulas
from rocfuse.lowering.kernel_graph import KernelGraph
from rocfuse.lowering.schedules.contraction import instructions
from rocfuse.lowering.schedules.contraction.epilogue import Epilogue
from rocfuse.lowering.schedules.contraction.operands import Operand, Piece
from rocfuse.lowering.schedules.contraction.tiling import tiling_of
from rocfuse.targets.architectures import Architecture

_DEFAULT_GROUP = 8


@dataclass(frozen=True)
class _Staged:
    operand: Operand
    lds: Memory


class Contraction:
    def __init__(self, graph: KernelGraph, config: GemmConfig, architecture: Architecture) -> None:
        self.formulas, self.dot = product_formulas(graph)
        self.config, self.tiling = config, tiling_of(config, self.dot.a.dtype, architecture)
        self.threads = self.tiling.threads
        _, m, n = self.formulas.space
        self.operands = (
            Operand(self.dot.a, m, self.dot.var, config.m, self.tiling, architecture),
            Operand(self.dot.b, n, self.dot.var, config.n, self.tiling, architecture),
        )
        self.slices = ceil_div(self.dot.var.extent, config.k)
        self.stages = max(1, min(config.stages, self.slices + 1 if self.slices > 1 else 1))
        self.sizes = [x.stage_size * self.stages * x.term.dtype.bytes for x in self.operands]
        self.epilogue = Epilogue(
            self.formulas, self.dot, self.tiling, architecture, sum(self.sizes)
        )
        self.lds_bytes = max(sum(self.sizes), self.epilogue.lds_bytes)
        require_lds(self.lds_bytes, architecture)

    def emit(self, kernel: Kernel) -> None:
        lds, dtype = kernel.allocate_lds(self.lds_bytes), self.dot.dtype
        staged = [
            _Staged(x, lds.view(sum(self.sizes[:n]), x.term.dtype, x.stage_size * self.stages))
            for n, x in enumerate(self.operands)
        ]
        slab = lds.view(0, dtype, self.epilogue.lds_bytes // dtype.bytes)
        batch, m, n = self.formulas.space
        down, across = ceil_div(m.extent, self.config.m), ceil_div(n.extent, self.config.n)
        with kernel.thread.tiles(batch.extent * down * across) as tile:
            row, column = self._tile_order(tile % (down * across), down, across)
            corner = {
                batch: tile // (down * across),
                m: row * self.config.m,
                n: column * self.config.n,
            }
            self.epilogue.emit(kernel, slab, corner, self._sum(kernel, staged, corner))

    def _tile_order(self, tile: Index, down: int, across: int) -> tuple[Index, Index]:
        """Tiles that run at the same time form a block, and so share operands in the cache."""
        wanted = self.config.group or _DEFAULT_GROUP
        group = max(n for n in range(1, min(wanted, down) + 1) if down % n == 0)
        return tile // (group * across) * group + tile % group, tile // group % across

    def _sum(
        self, kernel: Kernel, staged: list[_Staged], corner: Mapping[Var, Index]
    ) -> list[Value]:
        thread, evaluator = kernel.thread, kernel.evaluator
        ahead = self.stages - 1
        copied = [x for x in staged if x.operand.is_async]
        loaded = [x for x in staged if not x.operand.is_async]

        def pieces(x: _Staged, part: Index) -> list[Piece]:
            return x.operand.pieces(thread, {**corner, self.dot.var: part * self.config.k})

        def copy(part: Index) -> None:
            if copied:
                with thread.below(part, self.slices) as existing:
                    for x in copied:
                        x.operand.copy(evaluator, pieces(x, existing), x.lds, part % self.stages)
                instructions.commit_copies()

        def request(part: Index) -> list[list[Piece]]:
            # Past the end the last slice is fetched again, which costs less than a branch.
            requested = [pieces(x, part.at_most(self.slices - 1)) for x in loaded]
            for x, own in zip(loaded, requested):
                x.operand.request(evaluator, own)
            return requested

        def stash(part: Index, requested: list[list[Piece]]) -> None:
            for x, own in zip(loaded, requested):
                x.operand.stash(evaluator, own, x.lds, part % self.stages)

        def synchronise(pending: int) -> None:
            if copied:
                instructions.wait_for_copies(token, pending)
            thread.barrier()

        def unpipelined(part: Index, sums: list[Value]) -> list[Value]:
            requested = request(part)
            if self.slices > 1:
                thread.barrier()
            copy(part)
            stash(part, requested)
            synchronise(0)
            return self._multiply(kernel, staged, ZERO, sums)

        def pipelined(part: Index, sums: list[Value]) -> list[Value]:
            synchronise(ahead - 1)
            copy(part + ahead)
            requested = request(part + ahead)
            sums = self._multiply(kernel, staged, part % self.stages, sums)
            stash(part + ahead, requested)
            return sums

        token = instructions.commit_copies() if copied else None
        for first in map(constant, range(ahead)):
            copy(first)
            stash(first, request(first))
        zero = Value.constant(0, self.dot.dtype, self.tiling.unit.d_slots)
        sums = [zero] * (self.tiling.tiles_m * self.tiling.tiles_n)
        return thread.loop(self.slices, sums, pipelined if ahead else unpipelined)

    def _multiply(
        self, kernel: Kernel, staged: list[_Staged], stage: Index, sums: list[Value]
    ) -> list[Value]:
        """Add the product of one slice in LDS to this wave's accumulators."""
        tiling, unit, (a, b) = self.tiling, self.tiling.unit, staged
        wave_size = kernel.thread.architecture.wave_size
        # Waves beyond those that the tile has work for repeat one, and hand nothing over.
        wave = kernel.thread.id // wave_size % (tiling.waves_m * tiling.waves_n)
        lane = kernel.thread.id % wave_size
        rows = [tiling.corner(wave, i, 0)[0] for i in range(tiling.tiles_m)]
        columns = [tiling.corner(wave, 0, j)[1] for j in range(tiling.tiles_n)]
        for k in range(0, self.config.k, unit.k):
            left = [
                a.operand.fragment(a.lds, stage, i, k, unit.a, unit.a_slots, lane) for i in rows
            ]
            right = [
                b.operand.fragment(b.lds, stage, j, k, unit.b, unit.b_slots, lane) for j in columns
            ]
            pairs = ((x, y) for x in left for y in right)
            sums = [
                instructions.multiply(tiling.instruction, x, y, d) for (x, y), d in zip(pairs, sums)
            ]
        return sums
