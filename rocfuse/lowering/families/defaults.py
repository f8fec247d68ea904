"""The config that a kernel gets when it has none. Symbols count as their typical values."""

import math

from rocfuse.dialects.ops.recurrences import recurrence_of
from rocfuse.dialects.perf_config import (
    Config,
    ElementwiseConfig,
    ReductionConfig,
    TransposeConfig,
)
from rocfuse.elements.spaces import MatmulShape, Rows
from rocfuse.elements.terms import Dot, Fold
from rocfuse.lowering.analysis import access
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_above, power_of_two_below
from rocfuse.lowering.analysis.formulas import Formulas, map_formulas
from rocfuse.lowering.analysis.kernel_graph import LONGEST_SERIAL_ROW, KernelGraph
from rocfuse.lowering.families.attention.defaults import attention_config
from rocfuse.lowering.families.gemm.defaults import gemm_config
from rocfuse.lowering.families.map.elementwise import natural_vector
from rocfuse.lowering.families.map.transpose import TransposePlan, plan_transpose
from rocfuse.lowering.families.recurrence.defaults import recurrence_config
from rocfuse.targets.architectures import CACHE_LINE, MOST_THREADS, VECTOR_BYTES, Architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.types.extents.symbolic import Symbolic, possibly, surely, typical

_THREADS = 256
_LARGE_TENSOR = 2**22
_LONGEST_DOT = 2**15


def hip_ep_config(graph: KernelGraph, architecture: Architecture) -> Config:
    """hip-ep's fixed config for elementwise kernels, and for others one that needs no workspace."""
    if graph.kind == "elementwise":
        return ElementwiseConfig()
    if graph.product is not None and graph.product.scores:
        return attention_config(graph.product.typical, architecture, may_split=False)
    if graph.product is not None and is_worth_tiling(graph.product):
        return gemm_config(graph.product.typical, architecture, may_split=False)
    return tuned_config(graph, architecture)


def tuned_config(graph: KernelGraph, architecture: Architecture) -> Config:
    if graph.recurrence is not None:
        return recurrence_config(recurrence_of(graph.recurrence.op), architecture)
    if graph.product is not None and is_worth_tiling(graph.product):
        return product_config(graph.product, architecture)
    if graph.reductions:
        return reduction_config(next(iter(graph.reductions.values())), architecture)
    formulas = map_formulas(graph)
    if (plan := plan_transpose(graph, formulas)) is not None:
        return _transpose_config(plan, architecture)
    return _elementwise_config(formulas, architecture)


def product_config(product: MatmulShape, architecture: Architecture) -> Config:
    product = product.typical
    if product.scores:
        return attention_config(product, architecture, may_split=True)
    if is_matrix_vector(product):
        return _matrix_vector_config(product, architecture)
    return gemm_config(product, architecture, may_split=True)


def is_worth_tiling(product: MatmulShape) -> bool:
    """A depthwise convolution shares nothing between filters, so each thread sums its own."""
    is_thin = surely(product.n < 4) and surely(product.k <= 512)
    is_depthwise = not product.scores and possibly(product.batch > 1) and is_thin
    return not is_depthwise and 0 not in (product.batch, product.m, product.n, product.k)


def _compute_units(architecture: Architecture) -> int:
    return typical_gpu(architecture.name).compute_units


def _elementwise_config(formulas: Formulas, architecture: Architecture) -> ElementwiseConfig:
    [element] = formulas.space
    vector = natural_vector(formulas)
    heaviest = max(formulas.loads, key=access.footprint, default=None)
    if heaviest is not None and any(isinstance(t, Fold | Dot) for t in formulas.terms):
        # Where a window's taps are not vectors, threads side by side coalesce best.
        vector = access.vector_width(heaviest.offset, element, vector, aligned=False)
    threads = 4 * architecture.wave_size
    while threads > 64 and typical(element.extent) < threads * vector * _compute_units(
        architecture
    ):
        threads //= 2
    return ElementwiseConfig(threads * vector, waves=threads // architecture.wave_size)


def _transpose_config(plan: TransposePlan, architecture: Architecture) -> TransposeConfig:
    """Two vectors a thread, which leaves enough LDS for full occupancy."""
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


def reduction_config(rows: Rows, architecture: Architecture) -> ReductionConfig:
    """Choose from the op alone, not what is fused with it, as the config fixes the result bits."""
    runs_along_memory, rows = rows.run_along_memory, rows.typical
    if not runs_along_memory:
        lanes = min(power_of_two_below(rows.length // 4), 32)
        threads = 2 * _THREADS if rows.count * rows.length >= _LARGE_TENSOR else _THREADS
        return ReductionConfig(lanes, 1, waves=threads // architecture.wave_size)
    vector = math.gcd(rows.length, min(VECTOR_BYTES // rows.dtype.bytes, 8))
    vectors = rows.length // vector
    fills_the_gpu = rows.count * vectors >= 4 * MOST_THREADS * _compute_units(architecture)
    per_thread = max(2, 16 // vector) if fills_the_gpu else max(1, 4 // vector)
    lanes = min(power_of_two_above(ceil_div(vectors, per_thread)), MOST_THREADS)
    if lanes == 2 * architecture.wave_size and not fills_the_gpu:
        # One wave takes twice as much of the row, but needs no barrier.
        return ReductionConfig(architecture.wave_size, min(vector, 4), waves=4)
    threads = max(lanes, _THREADS if fills_the_gpu else 64)
    return ReductionConfig(lanes, vector, waves=threads // architecture.wave_size)


def is_matrix_vector(product: MatmulShape) -> bool:
    """Whether one side is a vector, unless its sums are so few and long that K must be split."""
    sums = product.batch * product.m * product.n
    return (
        1 in (product.m, product.n)
        and product.k > LONGEST_SERIAL_ROW
        and (product.k <= _LONGEST_DOT or sums >= 256)
    )


def _matrix_vector_config(product: MatmulShape, architecture: Architecture) -> ReductionConfig:
    """Use at most 32 lanes, to leave room for neighbouring sums if memory runs across them."""
    vector = math.gcd(product.k, min(VECTOR_BYTES // product.dtype.bytes, 8))
    lanes = min(32, power_of_two_above(product.k // vector))
    return ReductionConfig(lanes, vector, waves=_THREADS // architecture.wave_size)
