"""The config that a reduction or a matrix-vector product gets when it has none."""

import math

from rocfuse.dialects.perf_config import ReductionConfig
from rocfuse.elements.spaces import MatmulShape, Rows
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_above, power_of_two_below
from rocfuse.targets.architectures import MOST_THREADS, VECTOR_BYTES, Architecture
from rocfuse.targets.products import typical_gpu

_THREADS = 256
_LARGE_TENSOR = 2**22
_SHORT_COLUMN = 256
_FEWEST_TEAMS = 4


def reduction_config(rows: Rows, architecture: Architecture) -> ReductionConfig:
    """Choose from the op alone, not what is fused with it, as the config fixes the result bits."""
    runs_along_memory, rows = rows.run_along_memory, rows.typical
    units = typical_gpu(architecture.name).compute_units
    if not runs_along_memory:
        return _across_memory(rows, units, architecture)
    # A norm that is spelled out over channels has a 16-bit mean and an f32 variance, which can
    # share a kernel only if they share a config.
    element_bytes = rows.dtype.bytes if rows.innermost < 0 else ceil_div(rows.dtype.bytes, 2)
    vector = math.gcd(rows.run, min(VECTOR_BYTES // element_bytes, 8))
    vectors = rows.length // vector
    fills_the_gpu = rows.count * vectors >= 4 * MOST_THREADS * units
    per_thread = max(2, 16 // vector) if fills_the_gpu else max(1, 4 // vector)
    lanes = min(power_of_two_above(ceil_div(vectors, per_thread)), MOST_THREADS)
    if lanes == 2 * architecture.wave_size and not fills_the_gpu:
        # One wave takes twice as much of the row, but needs no barrier.
        return ReductionConfig(architecture.wave_size, min(vector, 4), waves=4)
    threads = max(lanes, _THREADS if fills_the_gpu else 64)
    return ReductionConfig(lanes, vector, waves=threads // architecture.wave_size)


def _across_memory(rows: Rows, units: int, architecture: Architecture) -> ReductionConfig:
    """Few lanes leave room for neighbouring rows, but few rows need many lanes to hide latency."""
    filling = power_of_two_below(2 * MOST_THREADS * units // max(rows.count, 1))
    most = min(max(filling, 32), MOST_THREADS // _FEWEST_TEAMS)
    lanes = min(power_of_two_below(rows.length // 4), most)
    # Short rows stay in registers, and so need small workgroups to overlap each other's loads.
    is_streamed = rows.count * rows.length >= _LARGE_TENSOR and rows.length > _SHORT_COLUMN
    threads = max(2 * _THREADS if is_streamed else _THREADS, lanes * _FEWEST_TEAMS)
    return ReductionConfig(lanes, 1, waves=threads // architecture.wave_size)


def matrix_vector_config(product: MatmulShape, architecture: Architecture) -> ReductionConfig:
    """Use at most 32 lanes, to leave room for neighbouring sums if memory runs across them."""
    vector = math.gcd(product.k, min(VECTOR_BYTES // product.dtype.bytes, 8))
    lanes = min(32, power_of_two_above(product.k // vector))
    # Small workgroups spread a small product over more compute units.
    units = typical_gpu(architecture.name).compute_units
    is_small = product.batch * product.m * product.n * lanes < MOST_THREADS * units
    threads = _THREADS // 2 if is_small else _THREADS
    return ReductionConfig(lanes, vector, waves=threads // architecture.wave_size)
