"""Waves that share a tile along K. Each layer of them sums its own depth of every slice.

A wave then has more of the tile, and so reads less from LDS for each multiply.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.elements.index import ZERO, Index, mask_of
from rocfuse.elements.value import Value
from rocfuse.lowering.emit.memory import Lds
from rocfuse.lowering.emit.thread import Thread
from rocfuse.lowering.tile.tiling import Tiling, layer_of, tiling_of
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture
from rocfuse.types.datatypes import DType


@dataclass(frozen=True)
class Layers:
    count: int
    one: Tiling
    """How the waves of one layer cover the tile."""
    whole: Tiling
    """How all the waves cover the tile, once the layers are added."""
    dtype: DType

    @property
    def depth(self) -> int:
        return self.whole.config.k // self.count

    @staticmethod
    def of(config: GemmConfig, operands: DType, sums: DType, target: Architecture) -> "Layers":
        tilings = layer_of(config, operands, target), tiling_of(config, operands, target)
        return Layers(config.layers, *tilings, sums)

    @property
    def _size(self) -> int:
        return self.whole.config.m * self.whole.config.n

    @property
    def lds_bytes(self) -> int:
        return self.count * self._size * self.dtype.bytes if self.count > 1 else 0

    def own(self, thread: Thread) -> Index:
        return thread.wave // (self.one.waves_m * self.one.waves_n) if self.count > 1 else ZERO

    def added(self, lds: Lds, sums: Sequence[Value]) -> list[Value]:
        """Add the layers in order, turning the accumulators of `one` into those of `whole`."""
        if self.count == 1:
            return list(sums)
        thread, memory = lds.thread, lds.view(0, self.dtype, self.count * self._size)
        slots = self.whole.unit.d_slots
        width = min(slots, VECTOR_BYTES // self.dtype.bytes)

        def cells(tiling: Tiling, layer: Index | int, number: int) -> list[Index]:
            # As they lie in registers, so no lane changes hands and no two share a bank.
            m, n = tiling.corner(tiling.own_wave(thread), *divmod(number, tiling.tiles_n))
            start = layer * self._size + m * tiling.config.n + n * tiling.unit.m
            lanes = thread.architecture.wave_size
            return [start + x * lanes + thread.lane * width for x in range(0, slots, width)]

        def read(layer: int, number: int) -> Value:
            places = cells(self.whole, layer, number)
            return Value.join([memory.load_vector(cell, width) for cell in places])

        def totals() -> list[Value]:
            return [
                reduce(Value.__add__, (read(layer, number) for layer in range(self.count)))
                for number in range(self.whole.accumulators)
            ]

        thread.barrier()
        for number, total in enumerate(sums):
            for n, cell in enumerate(cells(self.one, self.own(thread), number)):
                memory.store_vector(total.slice(n * width, width), cell)
        thread.barrier()
        is_busy = mask_of(self.whole.waves_m * self.whole.waves_n - 1 - thread.wave)
        zeros = self.whole.zeros(self.dtype)
        return thread.branch(is_busy, zeros, totals, zeros.copy)
