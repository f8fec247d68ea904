"""Parsing around large tensors must give what protobuf gives."""

import random

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from support.onnx_models import constant, graph_of, model_of, node

import rocfuse
from rocfuse.frontends.onnx import wire

W = np.arange(300, dtype=np.float32)
BRANCH = graph_of([node("Neg", "v", "z")], outputs="z", initializers={"v": W + 2})
CONTENTS = model_of(
    [constant("c", W + 1), node("If", "b", then_branch=BRANCH, else_branch=BRANCH)],
    initializers={"w": W, "small": W[:3]},
).SerializeToString()


def tensors_in(message):
    if isinstance(message, onnx.TensorProto):
        yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in value if hasattr(value, "add") else [value]:
                yield from tensors_in(child)


def restored(contents):
    model = wire.parse_model(contents)
    for tensor in tensors_in(model):
        if (raw := wire.raw_data_of(tensor, contents)) is not None:
            tensor.raw_data = bytes(raw)
            tensor.ClearField("external_data")
    return model


def test_large_tensors_stay_in_the_file_wherever_they_are():
    tensors = tensors_in(wire.parse_model(CONTENTS))
    views = [wire.raw_data_of(tensor, CONTENTS) for tensor in tensors]
    assert [view.obj is CONTENTS for view in views] == [True] * 4 + [False]
    assert restored(CONTENTS) == onnx.ModelProto.FromString(CONTENTS)


@pytest.mark.parametrize("size", [3, 300])
def test_the_limit_of_nesting_is_named(size):
    model = model_of([])
    graph = model.graph
    for _ in range(34):
        graph = graph.node.add().attribute.add().g
    graph.initializer.add(raw_data=W[:size].tobytes())
    with pytest.raises(rocfuse.Error, match="limit of 100 messages"):
        rocfuse.compile(model)


def test_damaged_files_are_read_or_refused_as_by_protobuf():
    chance = random.Random(0)
    data = np.arange(302, dtype=np.float32).tobytes()
    places = [n for n in range(len(CONTENTS)) if CONTENTS[n : n + 8] not in data]
    for _ in range(400):
        damaged = bytearray(CONTENTS)
        damaged[chance.choice(places)] = chance.randrange(256)
        contents = bytes(damaged[: chance.choice([None, None, chance.choice(places)])])
        try:
            expected = onnx.ModelProto.FromString(contents)
        except DecodeError:
            with pytest.raises(DecodeError):
                wire.parse_model(contents)
        else:
            assert restored(contents) == expected
