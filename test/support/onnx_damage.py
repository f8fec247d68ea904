"""Spoiling ONNX's own operator tests in the ways that a faulty exporter might."""

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

_NUMBERS = (0, 0, 1, -1, 2, -2, 3, 7, -9, 2**31, 2**62, -(2**63))
_TYPES = (np.float32, np.float16, np.float64, np.int64, np.int32, np.uint8, np.bool_)


def with_constant_inputs(model, arrays):
    """A copy in which the inputs that `arrays` names come from Constant nodes."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for info in [info for info in model.graph.input if info.name in arrays]:
        value = numpy_helper.from_array(np.asarray(arrays[info.name]))
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [info.name], value=value))
        model.graph.input.remove(info)
    return model


def _spoil_array(x, random):
    choice = random.randrange(3)
    with np.errstate(all="ignore"):
        if choice == 0:
            shape = [random.choice((0, 1, 1, 2, 3)) for _ in range(random.randrange(5))]
            return np.resize(x, shape) if x.size else np.zeros(shape, x.dtype)
        if choice == 1 or not x.size:
            return x.astype(random.choice(_TYPES))
        x = x.copy()
        value = np.array(random.choice((*_NUMBERS, np.nan, np.inf)))
        x.reshape(-1)[random.randrange(x.size)] = value.astype(x.dtype)
        return x


def _spoil_node(node, random):
    choice = random.randrange(5)
    if choice < 3 and node.attribute:
        attribute = random.choice(node.attribute)
        if attribute.ints and choice == 0:
            del attribute.ints[-1]
        elif attribute.ints:
            attribute.ints[random.randrange(len(attribute.ints))] = random.choice(_NUMBERS)
        elif choice == 0:
            node.attribute.remove(attribute)
        else:
            attribute.i, attribute.f = random.choice(_NUMBERS), random.choice((0, -1, np.nan))
            attribute.s = attribute.s[:-1]
    elif choice == 3 and node.input:
        node.input[random.randrange(len(node.input))] = random.choice(["", *node.input])
    else:
        node.output.append("extra")


def damaged(case, random):
    """The case's model with one fault, or None if the fault leaves no model."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    arrays = {
        info.name: np.asarray(x)
        for info, x in zip(model.graph.input, case.data_sets[0][0])
        if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fiub"
    }
    for info in model.graph.output:
        info.ClearField("type")
    choice = random.randrange(5)
    if choice < 2 and arrays:
        name = random.choice(list(arrays))
        x = arrays[name] = _spoil_array(arrays[name], random)
        declared = onnx.helper.make_tensor_type_proto(numpy_helper.from_array(x).data_type, x.shape)
        next(info for info in model.graph.input if info.name == name).type.CopyFrom(declared)
    elif choice < 4:
        _spoil_node(random.choice(model.graph.node), random)
    fixed = list(arrays)[random.choice((0, 1, 1, 1, 2)) :]
    model = with_constant_inputs(model, {name: arrays[name] for name in fixed})
    if choice < 4:
        return model
    raw = bytearray(model.SerializeToString())
    raw[random.randrange(len(raw))] = random.randrange(256)
    try:
        return onnx.ModelProto.FromString(bytes(raw))
    except DecodeError:
        return None
