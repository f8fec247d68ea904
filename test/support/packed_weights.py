"""Nodes and initializers for ONNX Runtime's ops on packed weights."""

import numpy as np
from support.onnx_models import node

from rocfuse.checking.selftest.data import Data
from rocfuse.checking.selftest.packed_variants import product
from rocfuse.types.datatypes import DType


def microsoft(op_type, inputs, outputs="y", **attributes):
    return node(op_type, inputs, outputs, domain="com.microsoft", **attributes)


def projection(n, k, *form, source="x", name="y", dtype=DType.F32, **options):
    """A MatMulNBits node, and its weights by name."""
    (_, *arrays), attributes = product(Data(dtype, [*name.encode()]), 1, n, k, *form, **options)
    weights = {f"{name}{number}": x for number, x in enumerate(arrays) if x is not None}
    names = (f"{name}{number}" if x is not None else "_" for number, x in enumerate(arrays))
    made = microsoft("MatMulNBits", " ".join([source, *names]), name, name=name, **attributes)
    return made, weights


def weight_bytes(program):
    return sum(x["bytes"] for x in program.report()["buffers"].values() if x["role"] == "weight")


def assert_close(actual, expected, share):
    """`share` is of the largest result."""
    np.testing.assert_allclose(actual, expected, 0, share * np.abs(expected).max(), strict=True)
