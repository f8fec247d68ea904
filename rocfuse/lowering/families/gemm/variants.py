"""The variants of a product with dynamic dimensions: the few tiles that serve all sizes best."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, pairwise

from rocfuse.dialects.perf_config import Config, GemmConfig, TiledConfig
from rocfuse.elements.position import Position
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.families.gemm.defaults import gemm_config
from rocfuse.lowering.families.gemm.model import modelled_seconds
from rocfuse.lowering.families.gemm.routing import is_matrix_vector, product_config
from rocfuse.lowering.variants.sizes import ConfigAt, ladder, scaled
from rocfuse.lowering.variants.variant import MOST_SIZES, KernelVariant, typical_near
from rocfuse.targets.architectures import Architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import of, symbols_in, typical
from rocfuse.types.extents.values import Values

_SPARE_BYTES, _PARTIALS_FOR_OPERANDS = 256 * 2**20, 4
"""The partial sums of a split may take this much, and this many times the operands' bytes."""
_REACH = 16
"""Sizes count from this fraction of the typical work, and up to at least this multiple."""
_TILES_TO_FILL_A_UNIT = 4
_HUGE = MatmulShape(1, 2**15, 2**15, 2**12, DType.F16, lambda *place: Position.at((), ()))
_MOST_DOUBLINGS = 16
"""The most times that one symbol is doubled."""
_SAMPLES_IN_A_STEP = 4
_WEIGHT_OF_THE_SMALL = 0.5
"""Sizes below the typical one count less, since the host takes more of their time."""
_JUST_LARGER = 3 / 2
"""The typical size's tile just fills the GPU, so that a little more work takes it twice as long."""
_WEIGHT_OF_THE_NEAR = 1.5
"""Sizes up to twice the typical one are the commonest."""
_WORTH_A_KERNEL = 0.03
"""The share of the time, over all sizes, that one more variant must save."""


def by_work(product: MatmulShape, target: Architecture) -> list[KernelVariant]:
    def config_at(values: Values) -> Config:
        return product_config(product.at(values), target)

    thin = product.m if product.typical.m == 1 else product.n
    if not is_matrix_vector(product.typical):
        variants = _by_tile(product, target)
    elif symbols_in(thin) and (tiled := _by_tile(product, target)):
        variants = [KernelVariant((1 - thin,)), *tiled]
    else:
        variants = ladder(product.work, config_at)
    return with_room_to_split(product, variants, config_at, target)


def with_room_to_split(
    product: MatmulShape, variants: list[KernelVariant], config_at: ConfigAt, target: Architecture
) -> list[KernelVariant]:
    """Limit split-K with a dynamic K, where partial sums of many results could fill the GPU."""
    results = product.batch * product.m * product.n
    if not symbols_in(product.k) or not symbols_in(results):
        return variants
    operands = product.batch * (product.m + product.n) * product.k * product.dtype.bytes
    room = _SPARE_BYTES + _PARTIALS_FOR_OPERANDS * operands

    def guarded(variant: KernelVariant) -> KernelVariant:
        config = config_at(variant.values)
        return variant.then(KernelVariant((room - _partial_bytes(product, config),)))

    variants = list(map(guarded, variants))
    if variants[-1].guard:
        growth = max(_results_to_fill(target) / max(typical(results), 1), 1)
        variants.append(KernelVariant((), scaled(results, symbols_in(results), growth)))
    return variants


def _partial_bytes(product: MatmulShape, config: Config) -> int:
    """Estimate the partial sums. They are whole tiles, but attention's `config.n` counts keys."""
    if not isinstance(config, TiledConfig) or config.split_k == 1:
        return 0
    rows = ceil_div(product.m, config.m) * config.m
    columns = product.n if product.scores else ceil_div(product.n, config.n) * config.n
    sums = config.split_k * product.batch * rows * columns
    return sums * max(product.dtype.bytes, DType.F32.bytes)


@dataclass(frozen=True)
class _Size:
    values: Mapping[str, int]
    product: MatmulShape
    """Its extents are plain numbers."""


def _by_tile(product: MatmulShape, target: Architecture) -> list[KernelVariant]:
    """List variants for the tiled sizes, smallest first. The typical size keeps its own tile."""
    sizes = [size for size in _sizes(product, target) if not is_matrix_vector(size.product)]
    if not sizes:
        return []
    card, usual = typical_gpu(target.name), product.typical.work
    samples = [*(x for a, b in pairwise(sizes) for x in _between(a, b)), sizes[-1].product]
    weights = [_weight(x.work, usual) for x in samples]
    configs = [gemm_config(size.product, target, may_split=True) for size in sizes]

    @cache
    def log_times(config: GemmConfig) -> list[float]:
        return [n * math.log(modelled_seconds(x, config, card)) for n, x in zip(weights, samples)]

    def cost(chosen: Sequence[int]) -> float:
        total, _ = _divided(chosen, [log_times(configs[n]) for n in chosen])
        return total / sum(weights) + _WORTH_A_KERNEL * len(chosen)

    typical = {n for n, size in enumerate(sizes) if size.product.work == usual}
    near = {*typical, *(n + 1 for n in typical)}
    choices = (x for n in range(MOST_SIZES + 1) for x in combinations(range(len(sizes)), n + 1))
    # Where the typical size is no tile's, it has taken one of the variants already.
    allowed = (x for x in choices if typical.issubset(x) and len({*x} - near) < MOST_SIZES)
    best = min(allowed, key=cost)
    _, cuts = _divided(best, [log_times(configs[n]) for n in best])
    guards = [*((samples[cut].work - product.work,) for cut in cuts), ()]
    return [KernelVariant(guard, sizes[n].values) for guard, n in zip(guards, best)]


def _weight(work: int, usual: int) -> float:
    if work < usual:
        return _WEIGHT_OF_THE_SMALL
    return _WEIGHT_OF_THE_NEAR if usual < work < 2 * usual else 1


def _results_to_fill(target: Architecture) -> int:
    """The number of results above which the default tile stays the same and K is not split."""
    largest = gemm_config(_HUGE, target, may_split=False)
    return _TILES_TO_FILL_A_UNIT * largest.m * largest.n * typical_gpu(target.name).compute_units


def _divided(sizes: Sequence[int], times: Sequence[Sequence[float]]) -> tuple[float, list[int]]:
    """Shares the samples out among the tiles of these sizes, each of which keeps its own sample.

    `times` are those of each tile on every sample. Gives their least total, and the last sample
    of each tile but the largest.
    """
    homes = [size * _SAMPLES_IN_A_STEP for size in sizes]
    total, cuts = sum(times[0][: homes[0] + 1]) + sum(times[-1][homes[-1] + 1 :]), []
    for (low, high), (smaller, larger) in zip(pairwise(homes), pairwise(times)):
        between, cut = min(
            (sum(smaller[low + 1 : sample + 1]) + sum(larger[sample + 1 : high + 1]), sample)
            for sample in range(low, high)
        )
        total += between
        cuts.append(cut)
    return total, cuts


def _sizes(product: MatmulShape, target: Architecture) -> list[_Size]:
    """List the sizes in order of work."""
    usual, full = product.typical.work, _results_to_fill(target)

    def is_large(x: MatmulShape) -> bool:
        return x.work >= usual * _REACH and x.batch * x.m * x.n >= full

    smaller = _walk(product, 1 / 2, lambda x: x.work * _REACH <= usual)
    near = _walk(product, _JUST_LARGER, lambda _: True)
    sizes = [_Size({}, product.typical), *smaller, *_walk(product, 2, is_large), *near]
    by_work = {size.product.work: size for size in reversed(sizes)}
    return [by_work[work] for work in sorted(by_work)]


def _walk(
    product: MatmulShape, factor: float, is_far: Callable[[MatmulShape], bool]
) -> Iterator[_Size]:
    """Walk away from the typical values, scaling one symbol after another."""
    now: dict[str, Symbol] = {symbol.name: symbol for symbol in symbols_in(product.work)}
    for name in list(now) * _MOST_DOUBLINGS:
        if (moved := typical_near(now[name], max(now[name].typical, 1) * factor)) != now[name]:
            now[name] = moved
            values = {symbol.name: of(symbol) for symbol in now.values()}
            yield (size := _Size(values, product.at(values).typical))
            if is_far(size.product):
                return


def _between(small: _Size, large: _Size) -> Iterator[MatmulShape]:
    a, b = small.product, large.product
    for step in range(_SAMPLES_IN_A_STEP):
        ends = (a.batch, b.batch), (a.m, b.m), (a.n, b.n), (a.k, b.k)
        batch, m, n, k = (x + (y - x) * step // _SAMPLES_IN_A_STEP for x, y in ends)
        yield replace(a, batch=batch, m=m, n=n, k=k)
