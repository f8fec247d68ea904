"""Awkward rows to scan, sort, search and suppress."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rocfuse.checking.selftest.data import Data
from rocfuse.types.datatypes import Array, DType

_Variant = tuple[list[Array], Mapping[str, Any]]


def _ties(d: Data, *shape: int) -> Array:
    return d.generator.choice(d.edges(), shape)


def scans(d: Data) -> Iterator[_Variant]:
    if d.dtype.is_unsigned:
        yield [d(3, 70, 5), d.generator.random((70, 1)) < 0.1], {"axis": 1, "kind": "max"}
    else:
        yield [d.spoiled(13, 37)], {}
    if d.dtype is DType.F32:
        yield [d(7, 9)], {"axis": 0, "kind": "prod"}
        yield [d.spoiled(9, 7)], {"kind": "min"}
        yield [d(2, 9001), d.generator.random(9001) < 0.001], {}


def sorts(d: Data) -> Iterator[_Variant]:
    yield [_ties(d, 3, 70)], {"results": 2}
    if d.dtype is DType.F32:
        yield [_ties(d, 2, 2500)], {"results": 2, "descending": True, "count": 5}
    if d.dtype is DType.F16:
        yield [d(11, 6)], {"results": 2, "axis": 0, "descending": True, "count": 7}


def searches(d: Data) -> Iterator[_Variant]:
    keys = _ties(d, 37, 3)
    keys = np.take_along_axis(keys, keys.astype(d.dtype.widened.numpy).argsort(0), 0)
    yield [keys, d.edges()[:, None]], {"axis": 0, "inclusive": d.dtype.bits > 16}


def suppressions(d: Data) -> Iterator[_Variant]:
    def boxes(dtype: type, *shape: int) -> Array:
        low, size = d.generator.integers(0, 12, (2, *shape, 2))
        return np.concatenate([low, low + size - 1], -1).astype(dtype)

    yield [d(2, 600), boxes(np.float32, 2, 600), np.array(2**62), np.array(0.25, np.float32)], {}
    yield [d(2, 3, 19), boxes(np.float16, 2, 3, 19), np.array(4), np.array(0, np.float32)], {}
