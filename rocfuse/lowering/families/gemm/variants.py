"""The variants of a product with dynamic dimensions."""

from rocfuse.dialects.perf_config import Config, TiledConfig
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.families.gemm.routing import is_matrix_vector, product_config
from rocfuse.lowering.families.gemm.tile_variants import by_tile, results_to_fill
from rocfuse.lowering.variants.sizes import ConfigAt, ladder, scaled
from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.targets.architectures import Architecture
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import symbols_in, typical
from rocfuse.types.extents.values import Values

_SPARE_BYTES, _PARTIALS_FOR_OPERANDS = 256 * 2**20, 4
"""The partial sums of a split may take this much, and this many times the operands' bytes."""


def by_work(product: MatmulShape, target: Architecture) -> list[KernelVariant]:
    def config_at(values: Values) -> Config:
        return product_config(product.at(values), target)

    thin = product.m if product.typical.m == 1 else product.n
    if not is_matrix_vector(product.typical):
        variants = by_tile(product, target)
    elif symbols_in(thin) and (tiled := by_tile(product, target)):
        variants = [KernelVariant((1 - thin,)), *tiled]
    else:
        variants = ladder(product.work, config_at)
    return with_room_to_split(product, variants, config_at, target)


def with_room_to_split(
    product: MatmulShape, variants: list[KernelVariant], config_at: ConfigAt, target: Architecture
) -> list[KernelVariant]:
    """If K is open, little work can be many results, whose partial sums would fill the GPU."""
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
        growth = max(results_to_fill(target) / max(typical(results), 1), 1)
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
