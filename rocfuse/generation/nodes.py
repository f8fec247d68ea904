"""Adding nodes to an ONNX graph."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Operand = str | int | list[int]
"""A value's name, or the contents of an i64 constant."""


class Nodes:
    """It appends, since the importer takes nodes in any order."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph, self._names = graph, (f"rocfuse.generate.{n}" for n in count())

    def __call__(self, op: str, *operands: Operand, name: str = "", **attributes: Any) -> str:
        [result] = self.several(op, operands, [name], **attributes)
        return result

    def several(
        self, op: str, operands: Sequence[Operand], names: Sequence[str], **attributes: Any
    ) -> list[str]:
        """A result whose name is empty gets a new one."""
        inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
        results = [name or next(self._names) for name in names]
        self._graph.node.append(helper.make_node(op, inputs, results, **attributes))
        return results

    def input(self, name: str, element: int, shape: Sequence[int | str]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def output(self, name: str) -> str:
        self._graph.output.add(name=name)
        return name

    def _constant(self, numbers: int | list[int]) -> str:
        return self("Constant", value=numpy_helper.from_array(np.array(numbers, np.int64)))
