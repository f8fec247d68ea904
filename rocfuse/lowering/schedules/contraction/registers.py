"""How many registers a thread of the main loop needs, which decides how far ahead it reads."""

from rocfuse.datatypes import DType
from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.lowering.access import ceil_div
from rocfuse.lowering.schedules.contraction.staging import Staging
from rocfuse.lowering.schedules.contraction.tiling import Tiling
from rocfuse.targets.architectures import SIMDS, Architecture

_REGISTER_BYTES = 4
_MOST_REGISTERS = 256
_FOR_ADDRESSES = 32


def register_budget(waves: int, target: Architecture) -> int:
    """What a thread may have in a workgroup of this many waves."""
    return min(_MOST_REGISTERS, target.vgprs_per_simd // ceil_div(waves, SIMDS))


def reads_ahead(layer: Tiling, dtype: DType, staging: Staging, target: Architecture) -> bool:
    """Whether a wave keeps two sets of fragments, and reads one while it multiplies the other."""
    config = layer.config
    assert isinstance(config, GemmConfig)
    # With one step to a slice, the sets would have to be copied to each other.
    has_steps = config.k // config.layers > layer.unit.k and layer.unit.has_matrix_instruction
    fits = _registers(layer, dtype, staging, 2) <= register_budget(config.waves, target)
    return has_steps and fits and staging.buffers > 1 and config.ping_pong != 1


def registers(layer: Tiling, dtype: DType, staging: Staging, target: Architecture) -> int:
    """An estimate."""
    return _registers(layer, dtype, staging, 1 + reads_ahead(layer, dtype, staging, target))


def _registers(layer: Tiling, dtype: DType, staging: Staging, fragment_sets: int) -> int:
    unit = layer.unit
    sums = layer.accumulators * unit.d_slots * max(dtype.bytes, _REGISTER_BYTES)
    fragments = (layer.tiles_m * unit.a_slots + layer.tiles_n * unit.b_slots) * dtype.bytes
    held = staging.held_bytes // layer.threads
    return (sums + fragments * fragment_sets + held) // _REGISTER_BYTES + _FOR_ADDRESSES
