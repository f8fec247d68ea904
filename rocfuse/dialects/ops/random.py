"""`rocfuse.random`: a sample for each counter.

It is a pure function of its inputs, so passes may move, copy and merge it like any pointwise op.
"""

import math

import numpy as np

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op, Trait
from rocfuse.dialects.ops.rules import broadcast, require, require_one_dtype
from rocfuse.elements import random
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.site import Site
from rocfuse.elements.terms import apply
from rocfuse.elements.value import Value, fma
from rocfuse.types.datatypes import DType, TensorType

NAME = "rocfuse.random"

_DISTRIBUTIONS = {"uniform": random.uniform, "normal": random.normal, "gumbel": random.gumbel}


def _infer(op: Op) -> list[TensorType]:
    require_one_dtype(op)
    name, known = op["distribution"], ", ".join(_DISTRIBUTIONS)
    require(name in _DISTRIBUTIONS, f'has distribution = "{name}", not one of {known}')
    dtype = op.result.dtype if op.result_types else DType.F32
    require(dtype.is_float, f"gives floats, not {dtype}")
    largest = float(np.finfo(dtype.widened.numpy).max)
    is_finite = abs(op["location"]) <= largest and abs(op["scale"]) <= largest
    require(is_finite, f"has a distribution that {dtype} cannot hold")
    return [TensorType(broadcast([tensor.shape for tensor in op.types]), dtype)]


def _last_below(limit: float, dtype: DType) -> float:
    with np.errstate(over="ignore"):
        nearest = np.array(limit).astype(dtype.numpy)
        below = np.nextafter(nearest, np.array(-math.inf, dtype.numpy))
    return float(nearest if float(nearest) < limit else below)


def _element(op: Op, site: Site) -> Element:
    name, location, scale = op["distribution"], op["location"], op["scale"]

    def sample(hardware: Hardware, key: Value, stream: Value, counter: Value) -> Value:
        standard = _DISTRIBUTIONS[name](hardware, random.philox(key, stream, counter))
        x = fma(standard, scale, location)
        if name == "uniform" and scale > 0:  # rounding must not reach the excluded end
            return x.at_most(_last_below(location + scale, hardware.result))
        return x

    operands = []
    for number, tensor in enumerate(op.types):
        operands.append((yield site.read(number, site.at.broadcast_from(tensor.shape))))
    return apply(op.result.dtype, sample, *operands)


ROWS = (
    Definition(
        NAME,
        Kind.POINTWISE,
        ("key", "stream", "counter"),
        _infer,
        _element,
        {
            "distribution": Attribute("string", "uniform"),
            "location": Attribute("f64", 0.0),
            "scale": Attribute("f64", 1.0),
        },
        frozenset({DType.I64}),
        # Narrowed, a uniform number could round to 1, and noise would make ties.
        traits=Trait.GROWING,
    ),
)
