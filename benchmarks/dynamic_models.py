"""The models of dynamic.py. They travel as ONNX without their matrices, which are seeded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from recurrence import Layer

from rocfuse.types.datatypes import Array

Point = tuple[int, ...]
"""A value for each of a model's symbols."""


@dataclass(frozen=True)
class Model:
    name: str
    source: Callable[[Path], onnx.ModelProto]
    """From the folder of export_models.py."""
    inputs: Callable[..., dict[str, Array]]
    """From a generator and a point."""
    dtype: str
    timed: tuple[Point, ...]
    """Beside a Program that is compiled for just that point."""
    checked: tuple[Point, ...]
    """As the timed ones are."""
    flags: tuple[str, ...] = ()
    """For the dynamic Program."""

    def inputs_at(self, point: Point) -> dict[str, Array]:
        return self.inputs(np.random.default_rng(point), *point)


def spelled(point: Point) -> str:
    return "x".join(map(str, point))


def hollow(model: onnx.ModelProto) -> onnx.ModelProto:
    for tensor in _matrices(model):
        tensor.ClearField("raw_data")
        tensor.ClearField("float_data")
    return model


def filled(model: onnx.ModelProto) -> onnx.ModelProto:
    """Scaled so that a deep network's values neither vanish nor overflow."""
    random = np.random.default_rng(0)
    for tensor in _matrices(model):
        fan_in = math.prod(tensor.dims[1:]) if len(tensor.dims) == 4 else tensor.dims[-1]
        values = random.standard_normal(tuple(tensor.dims), np.float32) * fan_in**-0.5
        tensor.raw_data = values.tobytes()
    return model


def weights_of(model: onnx.ModelProto) -> dict[str, Array]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def _matrices(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    floats = (x for x in model.graph.initializer if x.data_type == onnx.TensorProto.FLOAT)
    return [tensor for tensor in floats if len(tensor.dims) >= 2]


def _opened(model: onnx.ModelProto, names: dict[int, str]) -> onnx.ModelProto:
    """With symbols for these axes of its input."""
    for axis, name in names.items():
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.ClearField("type")
    return model


def _sentences(random: np.random.Generator, batch: int, length: int) -> dict[str, Array]:
    positions = np.arange(length)
    lengths = random.integers((length + 1) // 2, length + 1, (batch, 1))
    return {
        "input_ids": random.integers(0, 30_000, (batch, length)),
        "attention_mask": (positions < lengths).astype(np.int64),
        "token_type_ids": (positions > lengths // 2).astype(np.int64),
    }


def _images(random: np.random.Generator, batch: int, height: int, width: int) -> dict[str, Array]:
    return {"input": random.standard_normal((batch, 3, height, width), np.float32)}


_LSTM = Layer("lstm")


def _lstm(_: Path) -> onnx.ModelProto:
    model = _opened(_LSTM.model(), {0: "steps"})
    size = onnx.helper.make_attribute("hidden_size", _LSTM.hidden)  # onnxruntime insists on it
    model.graph.node[0].attribute.append(size)
    model.ir_version = 10  # its opset's, since onnxruntime may be older than onnx
    return model


def _steps(random: np.random.Generator, steps: int) -> dict[str, Array]:
    return {"x": random.standard_normal((steps, _LSTM.batch, _LSTM.size), np.float32)}


_IMAGE_AXES = {0: "batch", 2: "height", 3: "width"}

MODELS = (
    Model(
        "minilm",
        lambda folder: onnx.load(folder / "minilm.onnx"),
        _sentences,
        "f16",
        ((1, 16), (1, 128), (2, 61), (1, 512), (8, 128), (8, 257), (32, 128), (32, 512)),
        ((1, 1), (1, 7), (3, 200), (1, 257), (5, 511)),
    ),
    Model(
        "resnet18",
        lambda folder: _opened(onnx.load(folder / "resnet18.onnx"), _IMAGE_AXES),
        _images,
        "f16",
        (
            *((1, 128, 128), (1, 224, 224), (3, 97, 131), (1, 480, 640)),
            *((2, 512, 384), (8, 224, 224), (16, 160, 160), (32, 224, 224)),
        ),
        ((1, 1, 1), (1, 32, 32)),
        ("--symbol=height=1:224:4096", "--symbol=width=1:224:4096"),
    ),
    Model(
        "lstm",
        _lstm,
        _steps,
        "f32",
        ((7,), (16,), (61,), (128,), (256,), (500,), (1024,), (2000,)),
        ((1,), (2,)),
        ("--symbol=steps=0:256:100000",),
    ),
)
