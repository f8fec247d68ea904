"""What a workload is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rocfuse.datatypes import DType, TensorType


def _tensors(spellings: str) -> list[TensorType]:
    parts = [spelling.split("x") for spelling in spellings.split()]
    return [TensorType(tuple(map(int, part[:-1])), DType(part[-1])) for part in parts]


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    formula: str
    input_types: str
    """Such as "8x16xf16 16xf16"."""
    ours: Callable[..., Any]
    """From a `Builder`, the inputs and the weights."""
    theirs: Callable[..., Any]
    """From the `torch` module, the inputs and the weights."""
    weight_types: str = ""

    @property
    def inputs(self) -> list[TensorType]:
        return _tensors(self.input_types)

    @property
    def weights(self) -> dict[str, TensorType]:
        return {f"w{n}": tensor for n, tensor in enumerate(_tensors(self.weight_types))}

    def module(self) -> Any:
        """Its weights are placeholders, to be bound when the Program is loaded."""
        from rocfuse.checking.selftest.graphs import graph
        from rocfuse.dialects import constants

        def body(builder: Any, *inputs: Any) -> Any:
            weights = (
                constants.create(np.zeros(tensor.shape, tensor.dtype.numpy), name)
                for name, tensor in self.weights.items()
            )
            return self.ours(builder, *inputs, *weights)

        return graph(body, *self.inputs)
