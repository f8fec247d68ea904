"""A table of each target's usual tile for attention, and of the instructions that it uses."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import partial

from rocfuse.dialects.perf_config import AttentionConfig
from rocfuse.elements.spaces import MatmulShape
from rocfuse.targets.architectures import Architecture
from rocfuse.targets.matrix_units import HALVES, SINGLES
from rocfuse.targets.products import typical_gpu
from rocfuse.types.datatypes import DType

_ENDLESS = 2**63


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


def ruled_config(product: MatmulShape, target: Architecture, large: bool = True) -> AttentionConfig:
    """Unless `large`, the rules that need a full GPU are left out."""
    settings: dict[str, int] = {}
    for rule in RULES:
        if rule.holds(product, target) and (large or not rule.least_rows):
            settings |= rule.settings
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


def with_exp2(
    config: AttentionConfig, product: MatmulShape, target: Architecture
) -> AttentionConfig:
    """Take `fast_exp2` from the rules if the config leaves it automatic."""
    if config.fast_exp2 != -1:
        return config
    return replace(config, fast_exp2=ruled_config(product, target).fast_exp2)
