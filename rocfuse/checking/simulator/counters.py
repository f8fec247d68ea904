"""What a launch did, counted in wave-level instructions."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class Traffic:
    """Global memory traffic. Lanes of one access that name the same bytes count them once."""

    bytes_read: int = 0
    bytes_written: int = 0
    accesses: int = 0
    uncoalesced_accesses: int = 0


@dataclass
class Counters:
    """These are all zero unless the launch was asked to count."""

    arguments: dict[int, Traffic] = field(default_factory=lambda: defaultdict(Traffic))
    """The traffic of each kernel argument, by position."""
    lds_accesses: int = 0
    bank_conflict_cycles: int = 0
    """Cycles beyond those that the same accesses would take with no conflict."""
    matrix_instructions: int = 0

    @property
    def bytes_read(self) -> int:
        return sum(traffic.bytes_read for traffic in self.arguments.values())

    @property
    def bytes_written(self) -> int:
        return sum(traffic.bytes_written for traffic in self.arguments.values())

    @property
    def global_accesses(self) -> int:
        return sum(traffic.accesses for traffic in self.arguments.values())

    @property
    def uncoalesced_accesses(self) -> int:
        return sum(traffic.uncoalesced_accesses for traffic in self.arguments.values())
