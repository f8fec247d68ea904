"""Tensors of many gibibytes, of which a test touches only the ends."""

import tempfile

import numpy as np
from support.graphs import tensor

ENDS = [0, -1]


def sparse(like):
    """Zeros that take memory only where they are touched."""
    like = tensor(like)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, like.dtype.numpy, "w+", shape=like.shape))


def small_integers(*shape):
    """Never zero, and their sums are exact in f16."""
    return np.random.default_rng(0).integers(1, 4, shape)


def filled(like, places=ENDS):
    array = sparse(like)
    array[places] = small_integers(*array[places].shape)
    return array
