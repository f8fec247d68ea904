"""Parsing an ONNX file while its large tensors stay where they are.

Protobuf would copy each of them twice: into the message, and out of it again.
"""

from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

_SPAN = "rocfuse.span"
"""The key of `external_data` that says where in the file a tensor's `raw_data` is."""
_LARGE = 1024
_DEEPEST = 64
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def parse_model(contents: bytes) -> onnx.ModelProto:
    """Parse a model, or raise DecodeError. `raw_data_of` gives the data that was left out."""
    model = onnx.ModelProto()
    try:
        _merge(model, memoryview(contents), 0, len(contents), 0)
    except DecodeError:
        model.ParseFromString(contents)  # protobuf has the last word on anything unusual
    return model


def raw_data_of(tensor: onnx.TensorProto, contents: bytes) -> memoryview | None:
    if tensor.HasField("raw_data"):
        return memoryview(tensor.raw_data)
    for entry in reversed(tensor.external_data):
        if entry.key == _SPAN:
            try:
                start, end = map(int, entry.value.split())
            except ValueError:
                return None
            return memoryview(contents)[start:end]
    return None


def _merge(message: Any, data: memoryview, start: int, end: int, depth: int) -> None:
    """Protobuf gets the small fields, in runs. Large messages are entered."""
    if depth > _DEEPEST:
        raise DecodeError
    merged = start
    for number, field_start, value_start, field_end in _large_fields(data, start, end):
        field = message.DESCRIPTOR.fields_by_number.get(number)
        is_raw_data = isinstance(message, onnx.TensorProto) and field and field.name == "raw_data"
        if not is_raw_data and (field is None or field.message_type is None):
            continue
        message.MergeFromString(data[merged:field_start])
        merged = field_end
        if is_raw_data:
            message.ClearField("raw_data")
            message.external_data.add(key=_SPAN, value=f"{value_start} {field_end}")
        else:
            child = getattr(message, field.name)
            child = child.add() if hasattr(child, "add") else child
            _merge(child, data, value_start, field_end, depth + 1)
    message.MergeFromString(data[merged:end])


def _large_fields(data: memoryview, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each large field's number, start, start of its value, and end."""
    while at < end:
        start = at
        tag, at = _varint(data, at, end)
        if tag & 7 == _VARINT:
            _, at = _varint(data, at, end)
        elif tag & 7 in _FIXED_SIZES:
            at += _FIXED_SIZES[tag & 7]
        elif tag & 7 == _DELIMITED:
            size, value_start = _varint(data, at, end)
            at = value_start + size
            if at > end or tag >> 32:
                raise DecodeError
            if size > _LARGE:
                yield tag >> 3, start, value_start, at
        else:
            raise DecodeError


def _varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    """Return the varint's value, and where it ends."""
    value = 0
    for at in range(start, min(start + 10, end)):
        value |= (data[at] & 0x7F) << 7 * (at - start)
        if data[at] < 0x80:
            return value, at + 1
    raise DecodeError
