"""The registers and LDS that a product's main loop needs.

The schedule decides by them how far ahead it loads and reads, and the search which configs fit.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.families.gemm.layers import Layers
from rocfuse.lowering.tile.patch import Patch, patch_pitch
from rocfuse.lowering.tile.staging import Staging, Traffic, staging_of, whole_staging
from rocfuse.lowering.tile.tiling import wants_copies
from rocfuse.targets.architectures import REGISTER_BYTES, SIMDS, Architecture
from rocfuse.types.datatypes import DType

_MOST_REGISTERS = 256
"""The most registers that instructions can name. CDNA may keep sums in as many more."""
_FOR_ADDRESSES = 40
_FOR_HELD_ADDRESSES = 24
"""The registers that reading ahead leaves free for a convolution's offsets and masks."""
_MOST_HELD = 152
_LEAST_SUMS_FOR_PING_PONG = 64
"""With fewer sums, a turn at the matrix unit is too short to be worth two barriers."""


@dataclass(frozen=True)
class Resources:
    layers: Layers
    staging: Staging
    plays_ping_pong: bool
    reads_ahead: bool
    """Whether a wave keeps two sets of fragments, and reads one while it multiplies the other."""
    registers: int
    """An estimate of one thread's registers."""
    most_registers: int

    @property
    def lds_bytes(self) -> int:
        return max(self.staging.lds_bytes, self.layers.lds_bytes)

    def fits(self, lds_room: int) -> bool:
        """Whether there is room for everything that the config asks for."""
        has_registers = self.registers <= self.most_registers and not self.staging.is_cut_short
        return has_registers and self.lds_bytes <= lds_room


def spare_registers(layers: Layers, dtype: DType, target: Architecture) -> int:
    """What a thread has left for the slices that it holds."""
    sums, fragments = _sums_and_fragments(layers, dtype)
    left = _most_registers(layers.whole.config.waves, target) - sums - fragments - _FOR_ADDRESSES
    return min(left, _MOST_HELD)


def resources_of(
    config: GemmConfig,
    layers: Layers,
    dtype: DType,
    slices: int,
    traffic: Traffic,
    target: Architecture,
) -> Resources:
    spare, unit = spare_registers(layers, dtype, target), layers.one.unit
    spare -= _FOR_HELD_ADDRESSES if traffic.registers else 0
    most = min(_MOST_REGISTERS, _most_registers(config.waves, target))
    whole = whole_staging(config, slices, traffic, target.lds_bytes, most - _FOR_ADDRESSES)
    if whole is None or config.ping_pong == 1:
        staging = staging_of(config, slices, traffic, target.lds_bytes, spare)
    else:
        staging = whole
    sums, fragments = _sums_and_fragments(layers, dtype)
    loaded = staging.register_sets * traffic.registers
    held = 0 if staging.is_whole else loaded
    # Ping-pong suits a workgroup that has a CU to itself, with two waves on each SIMD.
    is_alone = target.wave_size == 64 and sums >= _LEAST_SUMS_FOR_PING_PONG
    suits = is_alone and config.waves == 2 * SIMDS and unit.has_matrix_instruction
    is_pipelined = staging.stages > 1 and not staging.is_whole
    ping_pong = is_pipelined and (config.ping_pong == 1 or (config.ping_pong and suits))
    # With one step to a slice, the two sets of fragments would have to be copied to each other.
    has_steps = layers.depth > unit.k and unit.has_matrix_instruction
    reads_ahead = has_steps and staging.buffers > 1 and held + fragments <= spare and not ping_pong
    registers = max(loaded, sums + fragments * (1 + reads_ahead) + held) + _FOR_ADDRESSES
    return Resources(layers, staging, bool(ping_pong), reads_ahead, registers, most)


@lru_cache(maxsize=1 << 14)  # the search asks for the same few at every size
def usual_resources(
    config: GemmConfig,
    dtype: DType,
    slices: int,
    is_aligned: bool,
    target: Architecture,
    patch: Patch | None = None,
) -> Resources:
    """Estimate for operands with no prologue. In unaligned rows, each element is one load."""
    layers = Layers.of(config, dtype, dtype.summed, target)
    elements = (config.n if patch else config.m + config.n) * config.k
    if is_aligned and wants_copies(config, target):
        traffic = Traffic(elements * dtype.bytes, 0, 0)
    else:
        size = dtype.bytes if is_aligned else max(dtype.bytes, REGISTER_BYTES)
        loads = elements * patch.loads_in_a_cell // patch.channels if patch else elements
        registers = ceil_div(loads * size, layers.one.threads * REGISTER_BYTES)
        traffic = Traffic(0, elements * dtype.bytes, registers)
    if patch:
        pitch = patch_pitch(patch.channels, dtype, layers.one.unit, target)
        traffic = replace(traffic, fixed_bytes=patch.cells * pitch * dtype.bytes)
    return resources_of(config, layers, dtype, slices, traffic, target)


def _most_registers(waves: int, target: Architecture) -> int:
    share = target.vgprs_per_simd // ceil_div(waves, SIMDS)
    return share if target.wave_size == 64 else min(share, _MOST_REGISTERS)


def _sums_and_fragments(layers: Layers, dtype: DType) -> tuple[int, int]:
    """The registers of the accumulators, and those of one step's fragments."""
    one, unit = layers.one, layers.one.unit
    sums = one.accumulators * unit.d_slots * ceil_div(layers.dtype.bytes, REGISTER_BYTES)
    slots = one.tiles_m * unit.a_slots + one.tiles_n * unit.b_slots
    return sums, ceil_div(slots * dtype.bytes, REGISTER_BYTES)
