"""The tile, pipeline and split that a contraction gets when it has no config.

They depend on the product alone, never on what is fused with it, since they fix the bits.
"""

from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.elements.spaces import Product
from rocfuse.lowering.access import ceil_div, power_of_two_above
from rocfuse.lowering.schedules.contraction.tiling import packed, units_for
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture
from rocfuse.targets.products import typical_product

_CACHE_LINE = 128


def gemm_config(product: Product, architecture: Architecture, *, may_split: bool) -> GemmConfig:
    dtype = product.dtype
    units = typical_product(architecture.name).compute_units
    instruction = units_for(dtype, architecture)[0]
    kpack = max(1, VECTOR_BYTES // (instruction.a_slots * dtype.bytes))
    unit = packed(instruction, kpack, dtype)
    largest = 64 if unit.instruction == "fma" else 128
    m, n = (min(largest, max(16, power_of_two_above(extent))) for extent in (product.m, product.n))

    def workgroups() -> int:
        return product.batch * ceil_div(product.m, m) * ceil_div(product.n, n)

    while max(m, n) > 32 and workgroups() < units:
        m, n = (m // 2, n) if m >= n else (m, n // 2)
    line = _CACHE_LINE if m + n <= 128 or architecture.lds_bytes > 64 * 1024 else _CACHE_LINE // 2
    # LLVM loads all of an FMA slice's operands at once, so a deeper one would spill.
    deepest = 16 if unit.instruction == "fma" else 64
    k = max(unit.k, min(line // dtype.bytes, deepest, power_of_two_above(product.k)))
    waves = 8 if architecture.is_amd and architecture.wave_size == 32 and m * n > 64 * 64 else 4
    waves = min(waves, m * n // (unit.m * unit.n))
    stages = 2 if architecture.is_amd else 4 if m + n < 256 else 3
    split = max(1, min(units // workgroups(), product.k // 512)) if may_split else 1
    return GemmConfig(
        m,
        n,
        k,
        kpack if unit.instruction == "mfma" else 1,
        waves=waves,
        stages=stages,
        split_k=split,
    )
