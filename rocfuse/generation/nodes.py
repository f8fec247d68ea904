"""Adding nodes to an ONNX graph."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Operand = str | int | float | list[int]
"""A value's name, or the contents of an i64 or f32 constant."""


class Nodes:
    """It appends, since the importer takes nodes in any order."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph, self._names = model.graph, (f"rocfuse.generate.{n}" for n in count())
        own = (x.version for x in model.opset_import if x.domain in ("", "ai.onnx"))
        self.opset: int = max(own, default=0)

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

    def reduce(self, op: str, x: str, axes: list[int]) -> str:
        return self(op, x, axes) if self.opset >= 18 else self(op, x, axes=axes)

    def input(self, name: str, element: int, shape: Sequence[int | str]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def output(self, name: str) -> str:
        self._graph.output.add(name=name)
        return name

    def _constant(self, numbers: int | float | list[int]) -> str:
        array = np.array(numbers, np.float32 if isinstance(numbers, float) else np.int64)
        return self("Constant", value=numpy_helper.from_array(array))
