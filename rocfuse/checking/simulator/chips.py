"""What the simulator knows of a chip. It is kept apart from `targets`, which it has to check."""

import enum
import re
from dataclasses import dataclass

from rocfuse.checking.simulator.faults import Unsupported


class Family(enum.Enum):
    GCN = enum.auto()
    CDNA1 = enum.auto()
    CDNA2 = enum.auto()
    CDNA3 = enum.auto()
    CDNA4 = enum.auto()
    RDNA2 = enum.auto()
    RDNA3 = enum.auto()
    RDNA4 = enum.auto()
    NVIDIA = enum.auto()


_FAMILIES = (
    ("gfx908", Family.CDNA1),
    ("gfx90a", Family.CDNA2),
    ("gfx94.", Family.CDNA3),
    ("gfx95.", Family.CDNA4),
    ("gfx9..", Family.GCN),
    ("gfx10..", Family.RDNA2),
    ("gfx11..", Family.RDNA3),
    ("gfx120.", Family.RDNA4),
    (r"sm_\d+[af]?", Family.NVIDIA),
)


@dataclass(frozen=True)
class Chip:
    name: str
    family: Family

    @staticmethod
    def named(name: str) -> "Chip":
        for pattern, family in _FAMILIES:
            if re.fullmatch(pattern, name):
                return Chip(name, family)
        raise Unsupported(f"unknown chip '{name}'")

    @property
    def is_nvidia(self) -> bool:
        return self.family is Family.NVIDIA

    @property
    def wave_size(self) -> int:
        return 64 if self.name.startswith("gfx9") else 32

    @property
    def segment_bytes(self) -> int:
        """The unit in which global memory is fetched."""
        return 32 if self.is_nvidia else 64
