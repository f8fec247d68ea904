"""Awkward calls of the ops on packed weights."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rocfuse.checking.selftest.data import Data
from rocfuse.types.datatypes import Array

Variant = tuple[Sequence[Array | None], Mapping[str, Any]]


def _bytes(d: Data, *shape: int) -> Array:
    return d.generator.integers(0, 256, shape, np.uint8)


def product(
    d: Data, m: int, n: int, k: int, bits: int = 4, block: int = 32, extras: str = ""
) -> Variant:
    """`extras` names the optional inputs: packed or float zero points, groups and a bias."""
    blocks = -(-k // block)
    zeros = _bytes(d, n, -(-blocks * bits // 8)) if "packed" in extras else None
    if "float" in extras:
        zeros = d.generator.uniform(0, 2**bits, (n, blocks)).astype(d.dtype.numpy)
    groups = d.generator.integers(0, blocks, k, np.int32) if "groups" in extras else None
    weights, bias = _bytes(d, n, blocks, block * bits // 8), d(n) if "bias" in extras else None
    scales = (d(n, blocks) / 2**bits).astype(d.dtype.numpy)
    inputs = d(m, k), weights, scales, zeros, groups, bias
    return inputs, {"K": k, "N": n, "bits": bits, "block_size": block}


def products(d: Data) -> Iterator[Variant]:
    """One row, a few and many each have a schedule of their own."""
    yield product(d, 1, 12, 330, extras="packed bias")
    yield product(d, 5, 19, 200, bits=2, block=16, extras="float")
    yield product(d, 70, 24, 96, bits=8, block=64, extras="packed")
    yield product(d, 3, 5, 40, block=16, extras="packed groups")


def unpackings(d: Data) -> Iterator[Variant]:
    packed = _bytes(d, 3, 11).view(d.dtype.numpy)
    yield [packed], {"bits": 4, "result": d.typed(5, 13)}
    yield [packed], {"bits": 2, "result": d.typed(3, 44)}
