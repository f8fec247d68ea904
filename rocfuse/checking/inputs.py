"""Seeded random inputs, which need no MLIR."""

from collections.abc import Mapping

import numpy as np

from rocfuse.types.datatypes import Array, TensorType


def random_inputs(types: Mapping[str, TensorType], seed: int = 0) -> dict[str, Array]:
    generator = np.random.default_rng(seed)
    return {name: random_array(tensor, generator) for name, tensor in types.items()}


def random_array(tensor: TensorType, generator: np.random.Generator) -> Array:
    """Draw normal floats, fair booleans, or integers small enough to make sense as indices.

    Half of all unsigned bytes are 0, since hip-ep imports a bool as `ui8`.
    """
    dtype, shape = tensor.dtype, tensor.shape
    values: Array
    if dtype.is_float:
        values = generator.standard_normal(shape)
    elif dtype.is_bool:
        values = generator.integers(0, 2, shape)
    else:
        values = generator.integers(-100 if dtype.is_signed else 0, 101, shape)
        if dtype.is_unsigned and dtype.bits == 8:
            values = values * generator.integers(0, 2, shape)
    return np.asarray(values).astype(dtype.numpy)
