"""How a recurrence's units and rows are dealt out, and whether one launch can walk it."""

from dataclasses import dataclass

from rocfuse.dialects.perf_config import RecurrenceConfig
from rocfuse.elements.gate_functions import parse_functions
from rocfuse.elements.recurrence import USUAL_FUNCTIONS, Recurrence
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_below
from rocfuse.lowering.backends import backend_for
from rocfuse.lowering.emit.schedule import thread_count
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import bounds, least, possibly

VECTOR = 4
"""A lane takes this many neighbouring states at a time. With `lanes`, it fixes the bits."""
WORDS_AT_ONCE = 8
"""How many states a thread waits for together."""

_MOST_REGISTERS = 255
_OTHER_REGISTERS = 56
"""These registers hold addresses, the states being multiplied, and the gates' arithmetic."""
_POINTER_REGISTERS = 4
"""The extra registers needed where global addresses have no scalar base."""


@dataclass(frozen=True)
class Partition:
    """A team of workgroups shares the units of one direction, for a tile of the batch's rows."""

    space: Recurrence
    config: RecurrenceConfig
    target: Architecture

    def __post_init__(self) -> None:
        lanes, rows = self.config.lanes, self.config.rows
        if lanes != power_of_two_below(min(lanes, self.target.wave_size)):
            raise Error(f"lanes must be a power of two up to {self.target.wave_size}, not {lanes}")
        if rows != power_of_two_below(min(rows, lanes)):
            raise Error(f"rows must be a power of two up to lanes, {lanes}, not {rows}")

    @property
    def threads(self) -> int:
        return thread_count(self.config.waves, self.target)

    @property
    def units(self) -> int:
        """The number of hidden units in one workgroup."""
        return self.threads // self.config.lanes

    @property
    def members(self) -> int:
        return ceil_div(self.space.unit.extent, self.units)

    @property
    def tiles(self) -> int:
        return ceil_div(self.space.row.extent, self.config.rows)

    @property
    def teams(self) -> int:
        """The number of teams for each direction."""
        return least(self.config.teams or self.tiles, self.tiles)

    @property
    def turns(self) -> int:
        """How many tiles each team walks, one after another."""
        return ceil_div(self.tiles, self.teams)

    @property
    def workgroups(self) -> int:
        return self.space.direction.extent * self.teams * self.members

    @property
    def chunks(self) -> int:
        """How many vectors of a state each lane takes."""
        return ceil_div(self.space.unit.extent, self.config.lanes * VECTOR)

    @property
    def padded_units(self) -> int:
        return self.chunks * self.config.lanes * VECTOR

    @property
    def awaited(self) -> int:
        """How many states each thread of the single launch collects from the team."""
        states = self.config.rows * self.space.unit.extent
        return ceil_div(states, self.threads) if self.members > 1 else 0

    @property
    def lds_bytes(self) -> int:
        """The single launch keeps two copies of a tile's states, and one number."""
        return (2 * self.config.rows * self.padded_units + 1) * DType.F32.bytes

    @property
    def registers(self) -> int:
        """Estimate the registers that a thread of the single launch needs."""
        rows, gates = self.config.rows, self.space.gate.extent
        busiest = max(rows * (gates + VECTOR), 4 * min(self.awaited, WORDS_AT_ONCE))
        others = _OTHER_REGISTERS + (
            0 if backend_for(self.target).has_scalar_base else _POINTER_REGISTERS
        )
        return self.chunks * VECTOR * gates + busiest + others

    @property
    def has_registers(self) -> bool:
        waves = self.target.occupancy(self.registers, self.lds_bytes, self.threads) * 4
        return self.registers <= _MOST_REGISTERS and waves >= self.config.waves

    def misfit(self) -> str | None:
        """Why these workgroups cannot all stay on the GPU with their weights, if they cannot."""
        target = self.target
        if self.lds_bytes > target.lds_bytes:
            return f"the states need {self.lds_bytes} bytes of LDS, more than {target.name} has"
        if not self.has_registers:
            return (
                f"the weights of hidden size {self.space.unit.extent} need about {self.registers} "
                f"registers in each of {self.threads} threads, more than {target.name} has"
            )
        _, workgroups = bounds(self.workgroups)
        if self.members > 1 and workgroups > (room := processors(target)):
            return (
                f"the weights of hidden size {self.space.unit.extent} need {workgroups} "
                f"workgroups at once, and {typical_gpu(target.name).name} has room for {room}"
            )
        return None


def processors(target: Architecture) -> int:
    """How many workgroups can wait for each other: one for each CU, RDNA's WGP or SM.

    Two on one processor would share its ALUs at every step, so no more are counted on.
    """
    return typical_gpu(target.name).processors


def unsupported(space: Recurrence) -> str | None:
    """Name a feature of the op that the single launch lacks, if there is one."""
    usual = parse_functions(USUAL_FUNCTIONS[space.cell])
    if space.dtype is DType.F64:
        return "its states are f64"
    if space.has_lengths and possibly(space.row.extent > 1):
        return "its sequences may have unequal lengths"
    if space.has_peepholes:
        return "it has peepholes"
    if other := next((listed for listed in space.functions if listed != usual), None):
        return f"its activations are {','.join(map(str, other))}, not {USUAL_FUNCTIONS[space.cell]}"
    return None
