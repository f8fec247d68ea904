"""Where the slices that are ahead of a loop wait: in LDS, or in registers."""

from collections.abc import Sequence
from dataclasses import dataclass

from rocfuse.dialects.perf_config import TiledConfig
from rocfuse.elements.index import Index
from rocfuse.elements.value import Value
from rocfuse.extents.symbolic import bounds
from rocfuse.lowering.emit.memory import Lds, Memory
from rocfuse.lowering.schedules.contraction.lds_tile import Fragment
from rocfuse.lowering.schedules.contraction.operands import Operand, Route


@dataclass(frozen=True)
class Staging:
    """Copies have a buffer in LDS for each stage.

    What goes through registers has one set of them for each stage but the first, and two buffers
    in LDS. Where two do not fit it has one, and waits at a second barrier to overwrite it.
    """

    stages: int
    """How many slices are in use or on their way at once."""
    register_sets: int
    buffers: int
    """Of what goes through registers."""
    lds_bytes: int
    held_bytes: int
    """In the registers of all threads together."""


def useful_stages(wanted: int, slices: int) -> int:
    most = bounds(slices)[1]
    return min(wanted, most + 1) if most > 1 else 1


def staging_of(config: TiledConfig, slices: int, copied: int, held: int, room: int) -> Staging:
    """`copied` and `held` are the bytes of a slice that go each way, and `room` is that of LDS."""
    stages = useful_stages(config.stages, slices)
    buffers = 2 if stages > 1 and stages * copied + 2 * held <= room else 1
    # The first slice goes to LDS before the loop, and so needs no registers in it.
    sets = max(1, min(stages, bounds(slices)[1]) - 1) if held else 1
    return Staging(stages, sets, buffers, stages * copied + buffers * held, sets * held)


def staging_for(
    config: TiledConfig, slices: int, operands: Sequence[Operand], room: int
) -> Staging:
    copied = sum(x.tile.bytes for x in operands if x.route is Route.COPIED)
    return staging_of(config, slices, copied, sum(x.tile.bytes for x in operands) - copied, room)


class Buffers:
    """The operands' places in LDS."""

    def __init__(
        self, lds: Lds, operands: Sequence[Operand], staging: Staging, fixed: Sequence[Operand] = ()
    ) -> None:
        """`fixed` operands are loaded once, for all slices."""
        self.operands, self.staging, self.fixed = operands, staging, fixed
        self.counts = {
            x: staging.stages if x.route is Route.COPIED else staging.buffers for x in operands
        } | dict.fromkeys(fixed, 1)
        self.memory: dict[Operand, Memory] = {}
        start = 0
        for x, count in self.counts.items():
            self.memory[x] = lds.view(start, x.term.dtype, x.tile.size * count)
            start += x.tile.bytes * count

    def stage(self, x: Operand, step: Index) -> Index:
        return step % self.counts[x]

    def read(self, x: Operand, step: Index, row: Index, k: Index, fragment: Fragment) -> Value:
        """This lane's part of the matrix at (`row`, `k`) of a slice."""
        return x.tile.read(self.memory[x], self.stage(x, step), row, k, fragment)
