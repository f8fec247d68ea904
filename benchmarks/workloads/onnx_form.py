"""The elementwise and reduction workloads as ONNX, for peers that read it."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rocfuse.types.datatypes import DType
from workloads.workload import Workload

_OPSET = 23
_OP_TYPES = {
    "hip.add": "Add",
    "hip.gelu": "Gelu",
    "hip.layer_norm": "LayerNormalization",
    "hip.max": "Max",
    "hip.miopen.softmax": "Softmax",
    "hip.mul": "Mul",
    "hip.reduce_sum": "ReduceSum",
    "hip.sigmoid": "Sigmoid",
    "hip.sub": "Sub",
    "hip.tanh": "Tanh",
    "hip.where": "Where",
}


class _OnnxBuilder:
    """As much of rocfuse's `Builder` as these workloads use."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []

    def op(self, name: str, *operands: str, **attributes: Any) -> str:
        if name == "hip.silu":
            return self._node("Mul", *operands, self._node("Sigmoid", *operands))
        if name == "hip.rms_norm":
            return self._rms_norm(*operands, attributes["axis"], attributes["epsilon"])
        return self._node(_OP_TYPES[name], *operands, **attributes)

    def transpose(self, x: str, order: tuple[int, ...]) -> str:
        return self._node("Transpose", x, perm=order)

    def cast(self, x: str, dtype: DType) -> str:
        return self._node("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype.numpy))

    def scalar(self, value: float, dtype: DType) -> str:
        return self._node("Constant", value=numpy_helper.from_array(np.array(value, dtype.numpy)))

    def integers(self, values: list[int]) -> str:
        return self._node("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def _rms_norm(self, x: str, scale: str, axis: int, epsilon: float) -> str:
        """Spelled out as exporters do, since IREE does not read RMSNormalization."""
        wide = self.cast(x, DType.F32)
        mean = self._node("ReduceMean", self._node("Mul", wide, wide), self.integers([axis]))
        root = self._node("Sqrt", self._node("Add", mean, self.scalar(epsilon, DType.F32)))
        return self._node("Mul", self._node("CastLike", self._node("Div", wide, root), x), scale)

    def _node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        result = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [result], **attributes))
        return result


def as_onnx(workload: Workload) -> onnx.ModelProto:
    builder = _OnnxBuilder()
    inputs = [
        helper.make_tensor_value_info(
            f"x{number}", helper.np_dtype_to_tensor_dtype(tensor.dtype.numpy), tensor.shape
        )
        for number, tensor in enumerate(workload.inputs)
    ]
    result = workload.ours(builder, *(x.name for x in inputs))
    graph = helper.make_graph(builder.nodes, "main", inputs, [onnx.ValueInfoProto(name=result)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)])
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)
