"""Where the slices that are ahead of a loop wait: in LDS, or in registers."""

from collections.abc import Sequence
from dataclasses import dataclass

from rocfuse.dialects.perf_config import TiledConfig
from rocfuse.elements.index import Index
from rocfuse.elements.value import Value
from rocfuse.lowering.emit.memory import Lds, Memory
from rocfuse.lowering.tile.lds_tile import Fragment
from rocfuse.lowering.tile.operands import Operand, Route
from rocfuse.types.extents.symbolic import bounds

_USUALLY_SPARE = 64
"""The registers of a thread that slices may take, where nobody has counted the others."""


@dataclass(frozen=True)
class Traffic:
    """The bytes and registers that one slice of all the operands needs."""

    copied_bytes: int
    held_bytes: int
    """The LDS bytes of the operands that go through registers."""
    registers: int
    """The registers that one thread needs for those operands."""
    fixed_bytes: int = 0
    """The LDS bytes of what serves all the slices."""

    @staticmethod
    def of(operands: Sequence[Operand]) -> "Traffic":
        copied = sum(x.tile.bytes for x in operands if x.route is Route.COPIED)
        held = sum(x.tile.bytes for x in operands) - copied
        return Traffic(
            copied, held, sum(x.registers for x in operands if x.route is Route.VIA_REGISTERS)
        )


@dataclass(frozen=True)
class Staging:
    """Copies have a buffer in LDS for each stage.

    What goes through registers has a set of them for each stage but the first, as far as they
    last, and two buffers in LDS. Where two do not fit it has one, and a second barrier.
    """

    stages: int
    """How many slices are in use or on their way at once."""
    register_sets: int
    buffers: int
    """The number of LDS buffers for an operand that goes through registers."""
    lds_bytes: int
    holds: bool
    """Whether anything waits in registers."""
    is_cut_short: bool
    """Whether registers ran out before the stages did."""
    is_whole: bool = False
    """Whether all slices go to LDS before the first is used. Each has a stage and a buffer."""

    @property
    def slices_in_flight(self) -> int:
        ahead = self.stages if self.is_whole else self.stages - 1
        return min(ahead, self.register_sets) if self.holds else ahead


def useful_stages(wanted: int, slices: int) -> int:
    most = bounds(slices)[1]
    return min(wanted, most + 1) if most > 1 else 1


def staging_of(
    config: TiledConfig, slices: int, traffic: Traffic, lds_room: int, spare_registers: int
) -> Staging:
    stages = useful_stages(config.stages, slices)
    copied = stages * traffic.copied_bytes + traffic.fixed_bytes
    buffers = 2 if stages > 1 and copied + 2 * traffic.held_bytes <= lds_room else 1
    # The first slice goes to LDS before the loop, and so needs no registers in it.
    ahead = min(stages, bounds(slices)[1]) - 1
    holds = traffic.registers > 0
    sets = max(1, min(ahead, spare_registers // traffic.registers)) if holds else 1
    lds_bytes = copied + buffers * traffic.held_bytes
    return Staging(stages, sets, buffers, lds_bytes, holds, holds and sets < ahead)


def whole_staging(
    config: TiledConfig, slices: int, traffic: Traffic, lds_room: int, spare_registers: int
) -> Staging | None:
    """For a sum of fewer slices than stages, if it fits.

    A sum that is all copied has no need of this, since its pipeline starts every copy at once.
    """
    most, holds = bounds(slices)[1], traffic.registers > 0
    lds_bytes = most * (traffic.copied_bytes + traffic.held_bytes) + traffic.fixed_bytes
    if not (1 < most < config.stages and traffic.held_bytes and lds_bytes <= lds_room):
        return None
    sets = max(1, min(most, spare_registers // traffic.registers)) if holds else 1
    return Staging(most, sets, most, lds_bytes, holds, is_cut_short=False, is_whole=True)


def staging_for(
    config: TiledConfig, slices: int, operands: Sequence[Operand], room: int
) -> Staging:
    return staging_of(config, slices, Traffic.of(operands), room, _USUALLY_SPARE)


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
        """Read this lane's part of the matrix at (`row`, `k`) of a slice."""
        lds = self.memory[x]
        value = x.tile.read(lds, self.stage(x, step), row, k, fragment)
        # A copy has not been in registers before.
        return x.guard(lds.thread.backend, value) if x.guard and x.route is Route.COPIED else value
