"""The config that attention gets when it has none: a table of rules, fitted to the problem.

It depends on the op alone, never on what is fused with it, since it fixes the bits.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import partial

from rocfuse.dialects.perf_config import AttentionConfig
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_above, power_of_two_below
from rocfuse.lowering.families.attention.layered import MOST_JOINED_PARTS
from rocfuse.lowering.tile.tiling import units_for
from rocfuse.targets.architectures import KIB, Architecture, round_up
from rocfuse.targets.matrix_units import HALVES, SINGLES
from rocfuse.targets.products import typical_gpu
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import possibly, symbols_in

_ENDLESS = 2**63
_LEAST_KEYS_IN_A_PART = 256
_MOST_DECODED_ROWS, _MOST_DECODED_KEYS, _MOST_DECODING_WAVES = 16, 64, 4


@dataclass(frozen=True)
class ConfigRule:
    """A rule overrides the settings of earlier rules wherever all its conditions hold."""

    settings: Mapping[str, int]
    targets: tuple[str, ...] = ("",)
    """The rule applies to targets whose names begin with one of these."""
    dtypes: Container[DType] = HALVES | SINGLES
    heads: range = range(_ENDLESS)
    """The larger head size, of keys or of values."""
    queries: range = range(_ENDLESS)
    keys: range = range(_ENDLESS)
    least_rows: int = 0
    """The least number of rows, over all heads, for each compute unit."""

    def holds(self, product: MatmulShape, target: Architecture) -> bool:
        assert product.scores is not None
        units = typical_gpu(target.name).compute_units
        return (
            target.name.startswith(self.targets)
            and product.dtype in self.dtypes
            and max(product.scores.depth, product.n) in self.heads
            and product.scores.queries in self.queries
            and product.k in self.keys
            and product.batch * product.m >= self.least_rows * units
        )


def _above(least: int) -> range:
    return range(least + 1, _ENDLESS)


_NVIDIA, _CDNA, _RDNA = ("sm_",), ("gfx9",), ("gfx10", "gfx11", "gfx12")
_WMMA = ("gfx11", "gfx12")
_large = partial(ConfigRule, dtypes=HALVES, queries=_above(511), least_rows=64)
"""A rule for problems that fill the GPU with tiles of 128 queries."""

RULES = (
    ConfigRule({"m": 64, "n": 64, "stages": 2, "fast_exp2": 1}),
    # Measured on an H200.
    ConfigRule({"hold_queries": 1}, _NVIDIA, HALVES, heads=range(129), keys=_above(256)),
    ConfigRule({"n": 128}, _NVIDIA, HALVES, heads=range(65), keys=range(257)),
    ConfigRule(
        {"m": 128, "n": 32, "stages": 3, "hold_queries": 0},
        _NVIDIA,
        HALVES,
        heads=range(129),
        queries=_above(1536),
    ),
    # The rest of the tiles are the largest that fit LDS and registers.
    ConfigRule({"n": 32}, _NVIDIA, HALVES, heads=_above(128)),
    ConfigRule({"m": 32, "n": 32}, _NVIDIA, SINGLES),
    ConfigRule({"n": 16, "columns": 128}, _NVIDIA, SINGLES, heads=_above(128)),
    # Left to itself, ptxas spills in these to make room for one more workgroup.
    ConfigRule({"waves_per_eu": 2}, _NVIDIA, HALVES, heads=range(65, 97), keys=_above(256)),
    ConfigRule({"waves_per_eu": 4}, _NVIDIA, SINGLES, heads=range(33), queries=_above(512)),
    # Two waves on a SIMD hide each other's softmax.
    ConfigRule({"hold_queries": 1, "kpack": 2, "waves_per_eu": 2}, _CDNA),
    ConfigRule({"n": 32}, _CDNA, HALVES, heads=_above(128)),
    _large({"m": 128, "instruction_size": 32}, _CDNA),
    _large({"waves_per_eu": 0}, ("gfx90a", "gfx942"), heads=_above(128)),
    _large({"n": 64, "waves_per_eu": 0}, ("gfx950",), heads=_above(192)),
    # FlyDSL's attention and HipKittens' products alternate two groups of waves on this chip.
    _large(
        {"m": 256, "waves": 8, "stages": 3, "ping_pong": 1},
        ("gfx950",),
        heads=range(65, 129),
        queries=_above(2047),
        least_rows=256,
    ),
    ConfigRule({"n": 32, "kpack": 4}, _CDNA, SINGLES),
    ConfigRule({"n": 16}, _CDNA, SINGLES, heads=_above(64)),
    ConfigRule({"m": 32, "stages": 1}, _CDNA, SINGLES, heads=_above(128)),
    ConfigRule({"n": 32}, _RDNA, HALVES),
    _large({"m": 128, "waves": 8}, _WMMA, heads=range(193)),
    _large({"n": 64, "hold_queries": 1}, _WMMA, heads=range(65)),
    # On gfx11 both halves of a wave hold all of an operand, so that queries take twice the room.
    _large({"hold_queries": 1}, ("gfx12",), heads=range(193)),
    ConfigRule({"n": 16, "columns": 96}, _WMMA, HALVES, heads=_above(128)),
    _large({"columns": 0}, _WMMA, heads=range(193)),
    ConfigRule({"columns": 128}, _WMMA, HALVES, heads=_above(192)),
    _large({"columns": 0}, ("gfx12",)),
    ConfigRule({"stages": 1}, ("gfx10",), HALVES, heads=_above(96)),
    ConfigRule({"n": 16, "columns": 128}, ("gfx10",), HALVES, heads=_above(128)),
    ConfigRule({"m": 32, "n": 16, "stages": 1, "columns": 64}, _RDNA, SINGLES),
    # On RDNA2, four rows a lane keep dot2 from waiting for LDS. Its bf16 uses FMAs, as f32 does.
    ConfigRule({"m": 128}, ("gfx10",), {DType.F16}, heads=range(65), queries=_above(512)),
    ConfigRule({"m": 32, "n": 16, "stages": 1, "columns": 64}, ("gfx10",), {DType.BF16}),
    # AMD's measurement of its own rocKE kernel: below 4096 queries, the bare instruction is no
    # faster in this one case.
    ConfigRule({"fast_exp2": 0}, ("gfx942",), {DType.BF16}, range(128, 129), queries=range(4096)),
)


def ruled_config(product: MatmulShape, target: Architecture) -> AttentionConfig:
    settings: dict[str, int] = {}
    for rule in RULES:
        settings |= rule.settings if rule.holds(product, target) else {}
    return AttentionConfig(**settings)


def lengths_that_matter(product: MatmulShape, target: Architecture) -> list[int]:
    """The last number of queries or keys before each rule for this op starts or ends."""
    anywhere = range(_ENDLESS)
    spans = (
        span
        for rule in RULES
        if replace(rule, queries=anywhere, keys=anywhere, least_rows=0).holds(product, target)
        for span in (rule.queries, rule.keys)
    )
    return sorted(
        {end - 1 for span in spans for end in (span.start, span.stop)} - {-1, _ENDLESS - 1}
    )


def attention_config(
    product: MatmulShape, target: Architecture, *, may_split: bool
) -> AttentionConfig:
    """The rules' tile, made no larger than the problem, and small enough to keep the GPU busy."""
    config, units = ruled_config(product, target), typical_gpu(target.name).compute_units
    least_m = units_for(product.dtype, target)[0].m
    m = min(config.m, max(least_m, power_of_two_above(product.m)))
    n = min(config.n, max(32, power_of_two_above(product.k)))

    def tiles(rows: int) -> int:
        return product.batch * ceil_div(product.m, rows)

    while m > 2 * least_m and tiles(m) < units // 2:
        m //= 2
    parts = min(2 * units // tiles(m), product.k // _LEAST_KEYS_IN_A_PART)
    is_idle = may_split and tiles(m) <= units // 2
    if not is_idle or parts < 2:
        return replace(config, m=m, n=n)
    # Waves with no rows of their own help to load, but each would store the part again.
    waves = min(config.waves, max(2, m // least_m))
    return replace(config, m=m, n=n, split_k=parts, waves=waves)


def decode_config(product: MatmulShape, target: Architecture) -> AttentionConfig | None:
    """For one query, if the heads cannot fill the GPU. It serves any number of keys."""
    assert product.scores is not None
    units, unit = typical_gpu(target.name).compute_units, units_for(product.dtype, target)[0]
    if possibly(product.scores.queries != 1) or symbols_in(product.batch, product.m):
        return None
    # A tile of keys and values is as large as lets three of them wait in LDS or in registers.
    room = 64 * KIB if target.lds_bytes > 192 * KIB else 32 * KIB
    heads = sum(power_of_two_above(max(n, unit.n)) for n in (product.scores.depth, product.n))
    keys = min(power_of_two_below(room // (heads * product.dtype.bytes)), _MOST_DECODED_KEYS)
    waves = min(keys // unit.n, _MOST_DECODING_WAVES)
    if (
        product.m > _MOST_DECODED_ROWS
        or product.batch > units
        or waves < 2
        or product.scores.is_causal
    ):
        return None
    return AttentionConfig(
        m=round_up(product.m, unit.m),
        n=keys,
        waves=waves,
        layers=waves,
        stages=3,
        split_k=min(units // product.batch, MOST_JOINED_PARTS),
        unsplit=3,
        fast_exp2=1,
    )


def with_exp2(
    config: AttentionConfig, product: MatmulShape, target: Architecture
) -> AttentionConfig:
    """Take `fast_exp2` from the rules if the config leaves it automatic."""
    if config.fast_exp2 != -1:
        return config
    return replace(config, fast_exp2=ruled_config(product, target).fast_exp2)
