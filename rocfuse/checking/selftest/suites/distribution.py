"""Every way to share a product among workgroups, with every form of epilogue."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, product

from rocfuse import mlir
from rocfuse.checking.selftest.graphs import relu
from rocfuse.checking.selftest.recipe import Named, Recipe, by_reference
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DType

RAGGED, DEEP = (70, 45, 299), (512, 512, 8192)
"""Two problem sizes, as (M, N, K)."""

MODES = {
    "tiles": {},
    "persistent": {"workgroups": 4},
    "split-tree": {"split_k": 10},
    "split-kernel": {"split_k": 3, "fixup_kernel": 1},
    "stream-tree": {"stream_k": 1, "workgroups": 23},
    "stream-kernel": {"stream_k": 1, "workgroups": 5, "fixup_kernel": 1},
    "waves-split-tree": {"k": 64, "layers": 2, "split_k": 3},
}
_AXES = (
    tuple(MODES),
    (False, True),
    ("relu", "gelu"),
    ("plain", "auxiliary", "gradient"),
    (DType.F16, DType.BF16, DType.F32),
    ("nn", "nt", "tn", "tt"),
)


@dataclass(frozen=True)
class GemmVariant:
    mode: str
    bias: bool
    activation: str
    form: str
    """`auxiliary` also stores E, transposed and in f32. `gradient` reads E back."""
    dtype: DType
    transposes: str

    def __str__(self) -> str:
        parts = self.mode, "bias" if self.bias else "no-bias", self.activation, self.form
        return "/".join(map(str, (*parts, self.dtype, self.transposes)))

    def recipe(self, m: int, n: int, k: int) -> Recipe:
        trans_a, trans_b = (letter == "t" for letter in self.transposes)
        shapes = [f"{k}x{m}" if trans_a else f"{m}x{k}", f"{n}x{k}" if trans_b else f"{k}x{n}"]
        shapes += [f"{m}x{n}"] * (self.form == "gradient") + [f"{n}"] * self.bias

        def body(b: Builder, x: ir.Value, w: ir.Value, *rest: ir.Value) -> list[ir.Value]:
            flags = {"transA": int(trans_a), "transB": int(trans_b)}
            e = b.op("hip.gemm", x, w, rest[-1] if self.bias else None, alpha=k**-0.5, **flags)
            if self.form == "gradient":
                return [b.op("hip.mul", e, _slope(b, self.activation, rest[0]))]
            d = relu(b, e) if self.activation == "relu" else b.op("hip.gelu", e)
            return [d] if self.form == "plain" else [d, b.transpose(b.cast(e, DType.F32), (1, 0))]

        tile = 32 if m < 128 else 64
        config = replace(GemmConfig(tile, tile, tile // 2, stages=2), **MODES[self.mode])
        types = (f"{shape}x{self.dtype}" for shape in shapes)
        return by_reference(body, *types, gemm_config=str(config))


def _slope(b: Builder, activation: str, e: ir.Value) -> ir.Value:
    """The activation's derivative, as autograd spells it."""
    dtype = mlir.type_of(e).dtype

    def times(x: ir.Value, number: float) -> ir.Value:
        return b.op("hip.mul", x, b.scalar(number, dtype))

    if activation == "relu":
        return b.cast(b.op("hip.less", b.scalar(0, dtype), e), dtype)
    below = times(b.op("hip.add", b.op("hip.erf", times(e, 0.5**0.5)), b.scalar(1, dtype)), 0.5)
    density = times(b.op("hip.exp", times(b.op("hip.mul", e, e), -0.5)), math.tau**-0.5)
    return b.op("hip.add", below, b.op("hip.mul", e, density))


def every_variant() -> list[GemmVariant]:
    return [GemmVariant(*values) for values in product(*_AXES)]


def covering_variants() -> list[GemmVariant]:
    """Choose a few variants in which each value of one axis meets each value of every other."""
    pairs = {v: set(combinations(enumerate(vars(v).values()), 2)) for v in every_variant()}
    missing, chosen = set().union(*pairs.values()), []
    while missing:
        chosen.append(max(pairs, key=lambda variant: len(pairs[variant] & missing)))
        missing -= pairs[chosen[-1]]
    return chosen


def deep_variants() -> list[GemmVariant]:
    forms = ("auxiliary", "gradient")
    return [
        GemmVariant(mode, True, ("gelu", "relu")[n // 2 % 2], forms[n % 2], DType.F16, "nt")
        for n, mode in enumerate(MODES)
    ]


def cases() -> Iterator[Named]:
    for variant in covering_variants():
        yield f"distribution/{variant}", partial(variant.recipe, *RAGGED)
