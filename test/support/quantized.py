"""Values, scales and zero points for quantised ops."""

import numpy as np


def integers(dtype, *shape):
    """Every value of the type is likely, and the ends are certain."""
    limits = np.iinfo(dtype)
    x = np.random.default_rng([7, *shape]).integers(limits.min, limits.max, shape, dtype, True)
    x.flat[:2] = [limits.min, limits.max][: x.size]
    return x


def scales(*shape, around=0.02):
    return (np.random.default_rng([3, *shape]).uniform(0.5, 1.5, shape) * around).astype(np.float32)


def middle(dtype, offset=0):
    return np.array((0 if dtype is np.int8 else 128) + offset, dtype)


def assert_within_one_step(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert len(np.unique(expected)) > 2, "the case saturates"
    assert np.abs(actual.astype(int) - expected).max() <= 1
