"""The config that a map gets when it has none."""

import math

from rocfuse.dialects.perf_config import ElementwiseConfig, TransposeConfig
from rocfuse.elements.terms import Dot, Fold
from rocfuse.lowering.analysis import access
from rocfuse.lowering.analysis.access import power_of_two_above, power_of_two_below
from rocfuse.lowering.analysis.formulas import Formulas
from rocfuse.lowering.families.map.elementwise import natural_vector
from rocfuse.lowering.families.map.transpose import TransposePlan
from rocfuse.targets.architectures import CACHE_LINE, VECTOR_BYTES, Architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.types.extents.symbolic import Symbolic, typical

_THREADS = 256


def elementwise_config(formulas: Formulas, architecture: Architecture) -> ElementwiseConfig:
    [element] = formulas.space
    vector = natural_vector(formulas)
    heaviest = max(formulas.loads, key=access.footprint, default=None)
    if heaviest is not None and any(isinstance(t, Fold | Dot) for t in formulas.terms):
        # Where a window's taps are not vectors, threads side by side coalesce best.
        vector = access.vector_width(heaviest.offset, element, vector, aligned=False)
    threads, units = 4 * architecture.wave_size, typical_gpu(architecture.name).compute_units
    while threads > 64 and typical(element.extent) < threads * vector * units:
        threads //= 2
    return ElementwiseConfig(threads * vector, waves=threads // architecture.wave_size)


def transpose_config(plan: TransposePlan, architecture: Architecture) -> TransposeConfig:
    """Give each thread two vectors, which leaves enough LDS for full occupancy."""
    staged_bytes = sum(term.dtype.bytes for term in plan.staged)
    size = power_of_two_below(_THREADS * 2 * VECTOR_BYTES // staged_bytes)
    size = min(size, _THREADS * 4 * min(plan.read_vector, plan.write_vector))
    # A tile is cut down to an extent only if that is fixed.
    across, along = (
        size if isinstance(v.extent, Symbolic) else v.extent for v in (plan.across, plan.along)
    )
    write = min(
        CACHE_LINE // VECTOR_BYTES * plan.write_vector, power_of_two_below(math.isqrt(size))
    )
    if along < write:
        write = along
    read = power_of_two_below(size // write)
    if across < read:
        read = across
        if write != along:
            write = min(power_of_two_below(size // read), power_of_two_above(along))
    return TransposeConfig(read, write, waves=_THREADS // architecture.wave_size)
