"""The tile, pipeline and split that a contraction gets when it has no config.

They depend on the product alone, never on what is fused with it, since they fix the bits.
"""

from dataclasses import replace

from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.elements.spaces import Product
from rocfuse.lowering.access import ceil_div, power_of_two_above
from rocfuse.lowering.schedules.contraction.partials import FAN_IN, tree_levels
from rocfuse.lowering.schedules.contraction.tiling import packed, units_for
from rocfuse.targets import cost
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture
from rocfuse.targets.products import typical_product

_TILES = ((128, 128), (64, 128), (128, 64), (64, 64), (32, 64), (64, 32), (32, 32))
_CACHE_LINE = 128
_SHALLOWEST_PART = 256
"""K is not split into parts shallower than this."""

# Fitted on an H200. AMD's are assumed: its operands pass through registers, one slice at a time.
_MATRIX_EFFICIENCY = 0.55
_SLICE_SECONDS = {"nvidia": 0.19e-6, "amd": 0.5e-6}
_HANDOVER_SECONDS = {"nvidia": 1.3e-6, "amd": 2.5e-6}


def gemm_config(product: Product, architecture: Architecture, *, may_split: bool) -> GemmConfig:
    """The one modelled to be fastest, among those that keep half the GPU busy if any does."""
    units = typical_product(architecture.name).compute_units
    candidates = []
    for config in _tile_configs(product, architecture):
        tiles = _tiles(product, config)
        deepest = max(1, product.k // _SHALLOWEST_PART) if may_split else 1
        splits = {1, ceil_div(units, 2 * tiles), units // tiles, 2 * units // tiles}
        candidates += [
            replace(config, split_k=n) for n in sorted({max(1, min(n, deepest)) for n in splits})
        ]

    def rank(config: GemmConfig) -> tuple[int, float]:
        busy = _tiles(product, config) * _parts(product, config)
        return -min(busy, ceil_div(units, 2)), _modelled_seconds(product, config, architecture)

    return min(candidates, key=rank)


def _tile_configs(product: Product, architecture: Architecture) -> list[GemmConfig]:
    dtype = product.dtype
    instruction = units_for(dtype, architecture)[0]
    kpack = max(1, VECTOR_BYTES // (instruction.a_slots * dtype.bytes))
    unit = packed(instruction, kpack, dtype)
    # LLVM loads all of an FMA slice's operands at once, so a larger one would spill.
    largest, deepest = (64, 16) if unit.instruction == "fma" else (128, 64)
    most_m, most_n = (min(largest, max(16, power_of_two_above(x))) for x in (product.m, product.n))
    configs = []
    for m, n in dict.fromkeys((min(m, most_m), min(n, most_n)) for m, n in _TILES):
        has_room = m + n <= 128 or architecture.lds_bytes > 64 * 1024
        line = _CACHE_LINE if has_room else _CACHE_LINE // 2
        k = max(unit.k, min(line // dtype.bytes, deepest, power_of_two_above(product.k)))
        is_rdna = architecture.is_amd and architecture.wave_size == 32
        waves = min(8 if is_rdna and m * n >= 64 * 64 else 4, m * n // (unit.m * unit.n))
        stages = 2 if architecture.is_amd else 4 if m + n < 256 else 3
        packs = kpack if unit.instruction == "mfma" else 1
        configs.append(GemmConfig(m, n, k, packs, waves=waves, stages=stages))
    return configs


def _tiles(product: Product, config: GemmConfig) -> int:
    return product.batch * ceil_div(product.m, config.m) * ceil_div(product.n, config.n)


def _slices_in_a_part(product: Product, config: GemmConfig) -> int:
    return ceil_div(ceil_div(product.k, config.k), config.split_k)


def _parts(product: Product, config: GemmConfig) -> int:
    return ceil_div(ceil_div(product.k, config.k), _slices_in_a_part(product, config))


def _modelled_seconds(product: Product, config: GemmConfig, architecture: Architecture) -> float:
    """The time of the busiest compute unit, which latency, its cache or its matrix unit bounds."""
    card, vendor = typical_product(architecture.name), "amd" if architecture.is_amd else "nvidia"
    parts = _parts(product, config)
    workgroups = ceil_div(_tiles(product, config) * parts, card.compute_units)

    def loading(count: int) -> float:
        return cost.memory_seconds(count * card.compute_units, card, working_set=0)

    flops = 2 * config.m * config.n * config.k * card.compute_units
    multiplying = flops / (cost.matrix_flops_per_second(product.dtype, card) * _MATRIX_EFFICIENCY)
    feeding = loading((config.m + config.n) * config.k * product.dtype.bytes)
    # The smaller of the two still counts a little, which settles ties for the larger tile.
    one_slice = max(multiplying, feeding) + min(multiplying, feeding) / 8
    summing = _slices_in_a_part(product, config) * max(
        _SLICE_SECONDS[vendor], workgroups * one_slice
    )
    gathering = 2 * loading(min(parts, FAN_IN) * config.m * config.n * 4)
    return summing + tree_levels(parts) * (_HANDOVER_SECONDS[vendor] + gathering)
