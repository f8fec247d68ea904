"""Reading a model file and the tensors in it."""

import math
import re
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from rocfuse.frontends.model import Model
from rocfuse.frontends.onnx import wire
from rocfuse.frontends.vocabulary.folding import MOST_ELEMENTS
from rocfuse.frontends.vocabulary.tensors import require_representable
from rocfuse.storage.model_files import Extent
from rocfuse.support.errors import Error
from rocfuse.types.arrays import unpacked
from rocfuse.types.datatypes import Array, DType, TensorType

_Proto = onnx.TensorProto

# fmt: off
DTYPES: dict[int, DType] = {
    _Proto.FLOAT16: DType.F16, _Proto.BFLOAT16: DType.BF16, _Proto.FLOAT: DType.F32,
    _Proto.DOUBLE: DType.F64, _Proto.BOOL: DType.I1,
    _Proto.FLOAT8E4M3FN: DType.F8E4M3FN, _Proto.FLOAT8E4M3FNUZ: DType.F8E4M3FNUZ,
    _Proto.FLOAT8E5M2: DType.F8E5M2, _Proto.FLOAT8E5M2FNUZ: DType.F8E5M2FNUZ,
    _Proto.INT8: DType.I8, _Proto.INT16: DType.I16, _Proto.INT32: DType.I32,
    _Proto.INT64: DType.I64, _Proto.UINT8: DType.UI8, _Proto.UINT16: DType.UI16,
    _Proto.UINT32: DType.UI32, _Proto.UINT64: DType.UI64,
    _Proto.INT4: DType.I4, _Proto.UINT4: DType.UI4, _Proto.INT2: DType.I2, _Proto.UINT2: DType.UI2,
}
# fmt: on
TYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}

_LFS_POINTER = b"version https://git-lfs"


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        name = _Proto.DataType.Name(code).lower() if code in _Proto.DataType.values() else code
        raise Error(f"has the unsupported element type {name}")
    return DTYPES[code]


def type_of(proto: onnx.TensorProto) -> TensorType:
    tensor = TensorType(tuple(proto.dims), dtype_of(proto.data_type))
    require_representable(tensor)
    return tensor


def require_text(*names: object) -> None:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    if not all(isinstance(name, str) for name in names):
        raise Error("the model is damaged: it has a name that is not valid UTF-8")


def load_model(model: Model) -> onnx.ModelProto:
    """Large tensors and external data are left where they are, for a TensorReader."""
    if model.oversized is not None:
        return cast(onnx.ModelProto, model.oversized)
    if model.edited:
        return cast(onnx.ModelProto, onnx.ModelProto.FromString(model.edited))
    if model.contents.startswith(_LFS_POINTER):
        raise Error("this is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    try:
        return wire.parse_model(model.contents)
    except DecodeError as problem:
        if re.search("depth|recursion", str(problem), re.IGNORECASE):
            raise Error("the model is nested more than the limit of 100 messages deep") from None
        raise Error("this is not an ONNX model, or it is damaged or cut short") from None


def files_named_in(model: onnx.ModelProto) -> set[str]:
    """The files that any tensor names, even one that nothing reads."""
    tensors = (x for x in _tensors_in(model) if x.data_location == _Proto.EXTERNAL)
    names = (x.value for tensor in tensors for x in tensor.external_data if x.key == "location")
    return {name for name in names if isinstance(name, str)}


def _tensors_in(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    pending: list[Any] = [model]
    while pending:
        if isinstance(message := pending.pop(), _Proto):
            yield message
        elif not isinstance(message, onnx.ValueInfoProto | onnx.StringStringEntryProto):
            for field, value in message.ListFields():
                if field.message_type is not None:
                    pending += value if hasattr(value, "add") else [value]


class TensorReader:
    def __init__(self, model: Model) -> None:
        self._model = model

    def read(self, proto: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        if isinstance(proto, onnx.SparseTensorProto):
            return self._densify(proto)
        tensor, stored = type_of(proto), self.read_packed(proto)
        if not tensor.dtype.is_sub_byte:
            return stored
        return unpacked(stored, tensor.dtype.bits, tensor.shape).astype(tensor.dtype.numpy)

    def read_packed(self, proto: onnx.TensorProto) -> Array:
        """A tensor of a sub-byte type comes as the vector of bytes that the file has."""
        tensor = type_of(proto)
        if is_packed := tensor.dtype.is_sub_byte:
            tensor = TensorType((-(-tensor.size * tensor.dtype.bits // 8),), tensor.dtype.byte)
        if tensor.size == 0:
            return np.empty(tensor.shape, tensor.dtype.numpy)
        if proto.data_location == _Proto.EXTERNAL:
            return _from_bytes(self._external(proto, tensor.bytes), tensor)
        if (raw := wire.raw_data_of(proto, self._model.contents)) is not None:
            return _from_bytes(raw, tensor)
        if is_packed:
            return _from_bytes(np.array(proto.int32_data, np.int32).astype(np.uint8).data, tensor)
        try:
            return onnx.numpy_helper.to_array(proto)
        except (ValueError, TypeError):
            raise Error(f"does not hold the {tensor.size} elements of {tensor}") from None

    def inlined(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """A copy that holds the data which `load_model` left in files."""
        whole = onnx.ModelProto()
        whole.CopyFrom(model)
        for proto in (x for x in _tensors_in(whole) if x.external_data):
            if proto.data_location == _Proto.EXTERNAL:
                try:
                    proto.raw_data = self.read_packed(proto).tobytes()
                except Error as problem:
                    message = f"the tensor '{proto.name}' {problem.message}"
                    raise Error(message, self._model.name) from None
            elif (raw := wire.raw_data_of(proto, self._model.contents)) is not None:
                proto.raw_data = bytes(raw)
            proto.ClearField("external_data")
            proto.ClearField("data_location")
        return whole

    def _densify(self, proto: onnx.SparseTensorProto) -> Array:
        values, indices = self.read(proto.values), self.read(proto.indices)
        if math.prod(proto.dims) > 256 * MOST_ELEMENTS:
            raise Error("is a sparse tensor too large to make dense")
        try:
            dense = np.zeros(tuple(proto.dims), values.dtype)
            if indices.ndim == 1:
                dense.reshape(-1)[indices] = values
            else:
                dense[tuple(indices.T)] = values
        except (ValueError, IndexError):
            raise Error("is a sparse tensor whose indices do not fit it") from None
        return dense

    def _external(self, proto: onnx.TensorProto, size: int) -> memoryview:
        fields = {entry.key: entry.value for entry in proto.external_data}
        name = fields.get("location", "")
        require_text(name)
        try:
            offset, length = int(fields.get("offset", 0)), int(fields.get("length", size))
        except ValueError:
            raise Error("has an external offset or length that is not a number") from None
        if self._model.path is None:
            raise Error(f"is in the file '{name}', so pass the model's path, or load its data")
        try:
            return self._model.read(Extent(name, offset, length)).data
        except Error as problem:
            raise Error(f"is in the file '{name}', which {problem.message}") from None


def _from_bytes(raw: memoryview, tensor: TensorType) -> Array:
    if raw.nbytes != tensor.bytes:
        raise Error(f"holds {raw.nbytes} bytes, but {tensor} needs {tensor.bytes}")
    if tensor.dtype.is_bool:
        return np.frombuffer(raw, np.uint8).astype(np.bool_).reshape(tensor.shape)
    return np.frombuffer(raw, tensor.dtype.numpy).reshape(tensor.shape)
