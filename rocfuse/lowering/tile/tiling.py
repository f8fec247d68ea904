"""What a `gemm:` config means on one architecture: the matrix unit, and each wave's part."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache

from rocfuse.dialects.perf_config import GemmConfig, TiledConfig
from rocfuse.elements.index import Index
from rocfuse.elements.value import Value
from rocfuse.lowering.emit.schedule import thread_count
from rocfuse.lowering.emit.thread import Thread
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture
from rocfuse.targets.matrix_units import MatrixUnit, fma_unit
from rocfuse.types.datatypes import DType

_MOST_ACCUMULATORS = 512


@dataclass(frozen=True)
class Tiling:
    config: TiledConfig
    threads: int
    instruction: MatrixUnit
    unit: MatrixUnit
    """`kpack` instructions as one, with K permuted so that a lane's elements are neighbours."""
    waves_m: int
    waves_n: int

    @property
    def tiles_m(self) -> int:
        """The number of instruction tiles along M in one wave."""
        return self.config.m // (self.waves_m * self.unit.m)

    @property
    def tiles_n(self) -> int:
        return self.config.n // (self.waves_n * self.unit.n)

    @property
    def accumulators(self) -> int:
        return self.tiles_m * self.tiles_n

    def zeros(self, dtype: DType) -> list[Value]:
        return [Value.constant(0, dtype, self.unit.d_slots)] * self.accumulators

    def own_wave(self, thread: Thread) -> Index:
        """The wave's place in the tile. A spare wave repeats another's work and stores nothing."""
        return thread.wave % (self.waves_m * self.waves_n)

    def corner(self, wave: Index, i: int, j: int) -> tuple[Index, Index]:
        """Where a wave's accumulator (i, j) lies. Waves interleave, so each `i` is one band."""
        row, column = (
            wave // self.waves_n + i * self.waves_m,
            wave % self.waves_n + j * self.waves_n,
        )
        return row * self.unit.m, column * self.unit.n


def units_for(dtype: DType, architecture: Architecture) -> list[MatrixUnit]:
    """The matrix units for `dtype`, in order of preference."""
    units = [unit for unit in architecture.matrix_units if dtype in unit.dtypes]
    return sorted(units, key=lambda unit: unit.m) or [fma_unit(architecture.wave_size)]


@cache  # a unit is equal only to itself, and is a key of other caches
def packed(unit: MatrixUnit, kpack: int, dtype: DType) -> MatrixUnit:
    """Join up to `kpack` matrix instructions into one unit, as far as one load can feed them."""
    kpack = min(kpack, VECTOR_BYTES // (unit.a_slots * dtype.bytes))
    return unit.packed(kpack) if kpack > 1 and unit.has_matrix_instruction else unit


def widest_kpack(dtype: DType, target: Architecture) -> int:
    """How many of the best unit's instructions one vector from LDS feeds."""
    instruction = units_for(dtype, target)[0]
    return packed(instruction, VECTOR_BYTES, dtype).k // instruction.k


@lru_cache(maxsize=4096)  # the model asks for the same few at every size
def tiling_of(config: GemmConfig, dtype: DType, architecture: Architecture) -> Tiling:
    if config.stream_k and (config.split_k > 1 or not config.workgroups):
        raise Error("streamK=1 needs a number of workgroups, and no splitKFactor")
    threads = thread_count(config.waves, architecture)
    instruction, unit = choose_unit(config, dtype, architecture, config.layers)
    tiling = Tiling(config, threads, instruction, unit, *_wave_grid(config, unit))
    require_accumulators(tiling.accumulators * unit.d_slots)
    return tiling


@lru_cache(maxsize=4096)
def layer_of(config: GemmConfig, dtype: DType, architecture: Architecture) -> Tiling:
    """How the waves that sum the same depth of a slice cover the tile."""
    whole, count = tiling_of(config, dtype, architecture), config.layers
    if count == 1:
        return whole
    if config.waves % count:
        raise Error("wavesAlongK must divide numWaves")
    waves = config.waves // count
    down, along = _wave_grid(replace(config, waves=waves), whole.unit)
    if down * along < waves:
        raise Error(
            f"the {waves} waves of a layer cannot share the tile equally: "
            "use a larger tile or wavesAlongK, or a smaller numWaves"
        )
    layer = replace(whole, waves_m=down, waves_n=along)
    require_accumulators(layer.accumulators * whole.unit.d_slots)
    return layer


def require_accumulators(count: int) -> None:
    if count > _MOST_ACCUMULATORS:
        raise Error(f"each thread would need {count} accumulators; use more waves")


def choose_unit(
    config: TiledConfig, dtype: DType, architecture: Architecture, layers: int = 1
) -> tuple[MatrixUnit, MatrixUnit]:
    """The best instruction that the config allows, and `kpack` of them as one."""
    _require_implemented(config, architecture)
    units, is_integer = units_for(dtype, architecture), not dtype.is_float
    if config.instruction_size and units[0].has_matrix_instruction:
        sizes = sorted({unit.m for unit in units})
        units = [unit for unit in units if unit.m == config.instruction_size]
        if not units and not is_integer:
            legal = " or ".join(map(str, (0, *sizes)))
            raise Error(f"matrixInstrNonkdim must be {legal} for {dtype} on {architecture.name}")
    # Integer sums are the same on any unit, so a tile that suits no other is left to FMAs.
    units += [fma_unit(architecture.wave_size)] * is_integer
    for instruction in units:
        unit = packed(instruction, config.kpack, dtype)
        if not (config.m % unit.m or config.n % unit.n or config.k % (unit.k * layers)):
            return instruction, unit
    least = min((packed(unit, config.kpack, dtype) for unit in units), key=lambda u: (u.m, u.k))
    raise Error(
        f"the tile must be a multiple of {least.m}x{least.n}x{least.k * layers} "
        f"for {dtype} on {architecture.name}"
    )


def _wave_grid(config: GemmConfig, unit: MatrixUnit) -> tuple[int, int]:
    """Use as many waves as the tile has work for, arranged to read the least from LDS."""
    rows, columns = config.m // unit.m, config.n // unit.n
    grids = [
        (down, along)
        for down in range(1, rows + 1)
        for along in range(1, columns + 1)
        if rows % down == 0 and columns % along == 0 and down * along <= config.waves
    ]

    def cost(grid: tuple[int, int]) -> tuple[int, int]:
        down, along = grid
        return -down * along, rows // down * unit.a_slots + columns // along * unit.b_slots

    return min(grids, key=cost)


def wants_copies(config: TiledConfig, target: Architecture) -> bool:
    """Whether bare operands go straight to LDS. Narrow copies take too many instructions to pay."""
    return config.async_copy == 1 or (config.async_copy == -1 and target.copy_bytes == VECTOR_BYTES)


def _require_implemented(config: TiledConfig, architecture: Architecture) -> None:
    if config.kpack == 3:
        raise Error("kpack must be 1, 2 or 4")
    if config.ping_pong == 1 and (config.waves % 2 or config.stages < 2):
        raise Error("useBlockPingpong=1 needs an even numWaves, and numStages of 2 or more")
    missing = {
        "useAsyncCopy": config.async_copy == 1 and not architecture.copy_bytes,
        "useBlockPingpong": config.ping_pong == 1 and not architecture.counts_barrier_arrivals,
        "useBufferOps": config.buffer_ops == 1 and not architecture.has_buffer_loads,
        "useBufferAtomics": config.buffer_atomics == 1,
        "useReductionLayout": config.reduction_layout == 1,
        "useBf16x3ForF32": config.bf16x3 == 1,
    }
    for key, is_asked_for in missing.items():
        if is_asked_for:
            raise Error(f"{key}=1 is not available on {architecture.name}; use -1 or 0")
