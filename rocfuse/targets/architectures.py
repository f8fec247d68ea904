"""One record for each instruction set. A new gfx name is one row of `ARCHITECTURES`."""

from dataclasses import dataclass, replace
from typing import Literal

from rocfuse.support.errors import Error
from rocfuse.targets.matrix_units import (
    AMPERE_UNITS,
    CDNA2_UNITS,
    CDNA3_UNITS,
    CDNA4_UNITS,
    HOPPER_UNITS,
    RDNA2_UNITS,
    RDNA3_UNITS,
    RDNA4_UNITS,
    MatrixUnit,
)
from rocfuse.targets.target_ids import TargetId
from rocfuse.types.datatypes import DType

KIB = 1024
MOST_THREADS = 1024
"""The most threads in one workgroup."""
SIMDS = 4
"""The SIMDs that share one pool of LDS: a CU on CDNA, a WGP on RDNA, an SM on NVIDIA."""
CACHE_LINE = 128
REGISTER_BYTES = 4
VECTOR_BYTES = 16
"""The widest load or store. Every buffer starts at a multiple of it."""


@dataclass(frozen=True)
class Architecture:
    name: str
    wave_size: int
    matrix_units: tuple[MatrixUnit, ...]
    """Units of one size are listed deepest first."""
    lds_bytes: int
    """The most that one workgroup can have."""
    lds_pool_bytes: int
    """The LDS that the four SIMDs of a CU (CDNA), a WGP (RDNA) or an SM share."""
    lds_granule: int
    vgprs_per_simd: int
    vgpr_granule: int
    waves_per_simd: int
    lds_banks: int = 32
    reserved_lds_bytes: int = 0
    """The LDS that the driver reserves for each workgroup."""
    copy_bytes: int = 0
    """What one lane moves in a load straight to LDS, or 0 if there is no such load."""
    transposes: Literal["lds", "global", None] = None
    """Which memory it can read 16-bit matrices from and transpose them on the way."""
    has_row_xmask: bool = False
    """Whether one DPP move can make any exchange within a row of 16 lanes."""
    permlane: Literal["x16", "swap", None] = None
    """How it moves values between rows without the LDS crossbar."""
    has_dot2: bool = False
    """Whether one instruction adds two f16 products to an f32, and keeps subnormals."""
    rounds_to_bf16: bool = False
    """Whether one instruction rounds f32 to bf16."""
    flushes_narrow_floats: bool = False
    """Whether its f16 and bf16 matrix instructions take subnormal operands and sums for zero."""

    def __hash__(self) -> int:
        """Searches look up targets all the time, and hashing every field is slow."""
        return hash(self.name)

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def dialect(self) -> Literal["rocdl", "nvvm"]:
        """The MLIR dialect of its instructions, which also decides its toolchain."""
        return "rocdl" if self.is_amd else "nvvm"

    @property
    def needs_alignment(self) -> bool:
        """Whether a vector in global memory must start at a multiple of its size."""
        return not self.is_amd

    @property
    def has_buffer_loads(self) -> bool:
        """Whether a load can go through a descriptor, and give zeros where it is out of bounds."""
        return self.is_amd

    @property
    def copies_in_lane_order(self) -> bool:
        """Whether a load straight to LDS must put each lane's bytes right after the last lane's."""
        return self.is_amd

    @property
    def counts_barrier_arrivals(self) -> bool:
        """Whether waves may meet at a barrier from different places in the code."""
        return self.is_amd

    @property
    def compute_units_in_a_pool(self) -> int:
        """RDNA's CUs come in pairs, which share their LDS and take workgroups together."""
        return 2 if self.is_amd and self.wave_size == 32 else 1

    def multiplies_as(self, dtype: DType) -> DType:
        """An 8-bit float that no unit takes is widened to 16 bits, which hold it exactly."""
        is_taken = any(dtype in unit.dtypes for unit in self.matrix_units)
        return DType.F16 if dtype.is_fp8 and not is_taken else dtype

    def occupancy(self, vgprs: int, lds_bytes: int, threads: int) -> int:
        """Waves that one SIMD can hold of a kernel with these needs."""
        by_registers = self.vgprs_per_simd // round_up(max(vgprs, 1), self.vgpr_granule)
        waves = min(self.waves_per_simd, by_registers)
        if lds_bytes:
            workgroups = self.lds_pool_bytes // round_up(lds_bytes, self.lds_granule)
            waves = min(waves, -(-workgroups * -(-threads // self.wave_size) // SIMDS))
        return waves


def round_up(number: int, granule: int) -> int:
    return -(-number // granule) * granule


_CDNA2 = Architecture("gfx90a", 64, CDNA2_UNITS, 64 * KIB, 64 * KIB, 512, 512, 8, 8, copy_bytes=4)
_CDNA4 = Architecture(
    "gfx950", 64, CDNA4_UNITS, 160 * KIB, 160 * KIB, 1280, 512, 8, 8,
    lds_banks=64, copy_bytes=16, transposes="lds", permlane="swap",
    rounds_to_bf16=True,
)  # fmt: skip
_RDNA3 = Architecture(
    "gfx1100", 32, RDNA3_UNITS, 64 * KIB, 128 * KIB, 1024, 1536, 24, 16,
    has_row_xmask=True, permlane="x16", has_dot2=True,
)  # fmt: skip
_RDNA3_SMALL = replace(_RDNA3, vgprs_per_simd=1024, vgpr_granule=16)
_RDNA2 = replace(_RDNA3_SMALL, matrix_units=RDNA2_UNITS)
_RDNA4 = replace(_RDNA3, matrix_units=RDNA4_UNITS, transposes="global")
_AMPERE = Architecture(
    "sm_80", 32, AMPERE_UNITS, 163 * KIB, 164 * KIB, 128, 512, 8, 16,
    reserved_lds_bytes=KIB, copy_bytes=16, transposes="lds", rounds_to_bf16=True,
)  # fmt: skip
_HOPPER = replace(_AMPERE, matrix_units=HOPPER_UNITS, lds_bytes=227 * KIB, lds_pool_bytes=228 * KIB)

ARCHITECTURES = {
    row.name: row
    for row in (
        replace(_CDNA2, flushes_narrow_floats=True),
        replace(_CDNA2, name="gfx942", matrix_units=CDNA3_UNITS),
        _CDNA4,
        *(replace(_RDNA2, name=f"gfx{number}") for number in range(1030, 1037)),
        _RDNA3,
        replace(_RDNA3, name="gfx1101"),
        replace(_RDNA3_SMALL, name="gfx1102"),
        replace(_RDNA3_SMALL, name="gfx1103"),
        replace(_RDNA3_SMALL, name="gfx1150"),
        replace(_RDNA3, name="gfx1151"),
        replace(_RDNA3_SMALL, name="gfx1152"),
        replace(_RDNA3_SMALL, name="gfx1153"),
        replace(_RDNA4, name="gfx1200"),
        replace(_RDNA4, name="gfx1201"),
        _AMPERE,
        replace(_HOPPER, name="sm_90"),
    )
}


def architecture(name: str) -> Architecture:
    """Look up a name, or a target ID such as `amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-`."""
    if isinstance(name, str) and name in ARCHITECTURES:
        return ARCHITECTURES[name]
    target_id = TargetId.parse(name) if isinstance(name, str) else None
    if target_id is None or target_id.processor not in ARCHITECTURES:
        raise Error(f"unknown architecture '{name}'; known: {', '.join(ARCHITECTURES)}")
    target_id.require_known_features()
    return ARCHITECTURES[target_id.processor]
