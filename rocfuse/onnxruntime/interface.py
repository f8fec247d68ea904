"""A model's inputs and outputs as onnxruntime describes them, and its rules for a feed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from rocfuse.frontends.onnx.initializers import name_of, stored_in
from rocfuse.onnxruntime.graph import Graph
from rocfuse.runtime.arguments import listed

_FIRST_WITH_OVERRIDES = 4
"""Before this IR version every initializer had to be listed as an input, and was constant."""


@dataclass
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Interface:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, graph = model, model.graph
        stored = set(map(name_of, stored_in(graph)))
        self.required = {x.name: x for x in graph.input if x.name not in stored}
        can_override = model.ir_version >= _FIRST_WITH_OVERRIDES
        self.overridable = {x.name: x for x in graph.input if x.name in stored and can_override}
        self.outputs = [x.name for x in graph.output]
        """A name may come twice."""
        self._types = {name: x.type for name, x in (self.required | self.overridable).items()}
        self._tensors = {
            name: (onnx.helper.tensor_dtype_to_np_dtype(x.tensor_type.elem_type), _shape(x))
            for name, x in self._types.items()
            if x.tensor_type.elem_type != onnx.TensorProto.UNDEFINED
        }

    @cached_property
    def described_outputs(self) -> list[NodeArg]:
        """onnxruntime adds what it can infer to what the model declares."""
        graph = Graph(self._model)
        return [_completed(x, graph.type_of(x.name)) for x in self._model.graph.output]

    def metadata(self) -> ModelMetadata:
        model = self._model
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.graph.doc_string,
            model.domain,
            model.doc_string,
            model.model_version if model.HasField("model_version") else 2**63 - 1,
            {entry.key: entry.value for entry in model.metadata_props},
        )

    def checked(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Return the feed with its tensors as arrays, or raise what onnxruntime would."""
        absent = (name for name in self.required if name not in feed)
        if missing := [name for name in absent if not self._types[name].HasField("optional_type")]:
            raise ValueError(f"the feed lacks the inputs {listed(missing)}")
        if unknown := [name for name in feed if name not in self._types]:
            raise InvalidArgument(f"unknown input {listed(unknown)}, not in {listed(self._types)}")
        return {name: self._converted(name, value) for name, value in feed.items()}

    def _converted(self, name: str, value: Any) -> Any:
        if isinstance(value, onnxruntime.OrtValue) and value.is_tensor():
            value = value.numpy()
        if name not in self._tensors:
            return value
        dtype, shape = self._tensors[name]
        array = np.array(value, dtype) if isinstance(value, list) else np.asarray(value)
        is_text = dtype.kind == "O" and array.dtype.kind in "SU"
        if array.dtype != dtype and not is_text:
            raise InvalidArgument(f"input {name!r} has type {array.dtype}, expected {dtype}")
        fits = all(n == m for n, m in zip(array.shape, shape) if isinstance(m, int))
        if shape and (array.ndim != len(shape) or not fits):
            raise InvalidArgument(f"input {name!r} has shape {array.shape}, expected {shape}")
        return array


def described(infos: Iterable[onnx.ValueInfoProto]) -> list[NodeArg]:
    return [NodeArg(x.name, _spelled(x.type), _shape(x.type)) for x in infos]


def _completed(info: onnx.ValueInfoProto, inferred: onnx.TypeProto | None) -> NodeArg:
    type = info.type if inferred is None or info.type.WhichOneof("value") else inferred
    declared = _shape(info.type)
    # ONNX's inference makes up names of this form for the extents that it does not know.
    found = [None if str(x).startswith("unk__") else x for x in _shape(inferred or type)]
    if len(declared) != len(found):
        return NodeArg(info.name, _spelled(type), declared or found)
    shape = [
        ours if isinstance(ours, int) or (ours and not isinstance(other, int)) else other
        for ours, other in zip(declared, found)
    ]
    return NodeArg(info.name, _spelled(type), shape)


def _shape(type: onnx.TypeProto) -> list[int | str | None]:
    if type.HasField("optional_type"):
        return _shape(type.optional_type.elem_type)
    return [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None
        for x in type.tensor_type.shape.dim
    ]


def _spelled(type: onnx.TypeProto) -> str:
    def element(code: int) -> str:
        return str(onnx.TensorProto.DataType.Name(code)).lower()

    match type.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelled(type.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(type.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(type.map_type.key_type)},{_spelled(type.map_type.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element(type.sparse_tensor_type.elem_type)})"
    return f"tensor({element(type.tensor_type.elem_type)})"
