"""Giving a model's inputs the types that a run shows them to have."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import onnx

from rocfuse.frontends.onnx.initializers import name_of, stored_in
from rocfuse.support.errors import Error

Values = Mapping[str, Any]


def lacks_types(model: onnx.ModelProto) -> bool:
    return any(map(_is_open, _required(model)))


def _required(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    stored = set(map(name_of, stored_in(model.graph)))
    return [info for info in model.graph.input if info.name not in stored]


def _is_open(info: onnx.ValueInfoProto) -> bool:
    """Whether its element type or its rank is unknown."""
    tensor = info.type.tensor_type
    is_tensor = info.type.WhichOneof("value") in (None, "tensor_type")
    return is_tensor and not (tensor.elem_type and tensor.HasField("shape"))


class InputTypes:
    """Runs with equal keys can share a model, which `typed` makes."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, required = model, _required(model)
        self._open = [info.name for info in required if _is_open(info)]
        self._overridable = {x.name for x in model.graph.input} - {x.name for x in required}
        axes = defaultdict(list)
        for info in required:
            for axis, dimension in enumerate(info.type.tensor_type.shape.dim):
                axes[dimension.dim_param].append((info.name, axis))
        self._namesakes = [x for name, x in axes.items() if name not in ("", "?") and len(x) > 1]

    def key(self, values: Values) -> Hashable:
        """None for a run that fits the model as it is declared."""
        kinds = tuple(_kind_of(name, values[name]) for name in self._open)
        overridden = frozenset(self._overridable.intersection(values))
        untied = self._untied(values)
        return (kinds, overridden, untied) if kinds or overridden or untied else None

    def _untied(self, values: Values) -> tuple[tuple[str, int], ...]:
        """onnxruntime lets dimensions of one name differ, and exporters reuse names carelessly."""
        return tuple(
            axis
            for axes in self._namesakes
            if len({values[name].shape[number : number + 1] for name, number in axes}) > 1
            for axis in axes
        )

    def typed(self, values: Values) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graph, overridden = model.graph, self._overridable.intersection(values)
        for stored in (graph.initializer, graph.sparse_initializer):
            for number in reversed(range(len(stored))):
                if name_of(stored[number]) in overridden:
                    del stored[number]
        inputs = {info.name: info for info in graph.input}
        for name in self._open:
            inputs[name].type.CopyFrom(_type_of(name, values[name]))
        for name, axis in self._untied(values):
            inputs[name].type.tensor_type.shape.dim[axis].Clear()
        return model


def _kind_of(name: str, value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return _element(value), value.ndim
    return bytes(_type_of(name, value).SerializeToString())


def _element(array: np.ndarray[Any, Any]) -> int:
    """NumPy has a type for each length of string."""
    is_text = array.dtype.kind in "SU"
    return onnx.TensorProto.STRING if is_text else onnx.helper.np_dtype_to_tensor_dtype(array.dtype)


def _type_of(name: str, value: Any) -> onnx.TypeProto:
    if isinstance(value, np.ndarray):
        return onnx.helper.make_tensor_type_proto(_element(value), [None] * value.ndim)
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        code = _element(value[0])
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(code, None))
    raise Error(f"the type of {name!r} cannot be told from the model or from its value")
