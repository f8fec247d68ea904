"""The same few layers on both sides. Images and filters are channels-last, as suits cuDNN."""

from typing import Any

from rocfuse.types.datatypes import DType

_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


class Ours:
    def __init__(self, builder: Any) -> None:
        self.b = builder

    def enter(self, x: Any) -> Any:
        return self.b.transpose(x, _TO_NCHW)

    def leave(self, x: Any) -> Any:
        return self.b.transpose(x, _TO_NHWC)

    def conv(self, x: Any, w: Any, bias: Any, size: int, stride: int, pad: int) -> Any:
        geometry = window(size, stride, pad)
        return self.b.op("hip.conv", x, self.b.transpose(w, _TO_NCHW), bias, group=1, **geometry)

    def linear(self, x: Any, w: Any, bias: Any) -> Any:
        return self.b.op("hip.gemm", x, w, bias, transB=1)

    def matmul(self, x: Any, y: Any, transposed: bool = False) -> Any:
        return self.b.op("hip.matmul", x, y, transB=int(transposed))

    def add(self, x: Any, y: Any) -> Any:
        return self.b.op("hip.add", x, y)

    def scale(self, x: Any, factor: float) -> Any:
        return self.b.op("hip.mul", x, self.b.scalar(factor, DType.F16))

    def relu(self, x: Any) -> Any:
        return self.b.op("hip.max", x, self.b.scalar(0, DType.F16))

    def gelu(self, x: Any) -> Any:
        return self.b.op("hip.gelu", x)

    def max_pool(self, x: Any) -> Any:
        return self.b.op(
            "hip.pool", x, pool_mode=1, ceil_mode=0, storage_order=0, **window(3, 2, 1)
        )

    def average(self, x: Any) -> Any:
        return self.b.op("hip.reduce_mean", x, self.b.integers([2, 3]), keepdims=0)


class OursInInt8(Ours):
    """The layers as a QDQ model has them: in f32, with every tensor quantised and dequantised."""

    STEP = 1 / 16
    """The scale of every activation. With the benchmarks' random weights, few saturate."""

    def __init__(self, builder: Any) -> None:
        super().__init__(builder)
        self.quantized: set[Any] = set()

    def weights(self, values: Any, scales: Any) -> Any:
        return self.b.op("hip.mul", self.b.cast(values, DType.F32), scales)

    def enter(self, x: Any) -> Any:
        return self._through_bytes(super().enter(self.b.cast(x, DType.F32)), 0)

    def add(self, x: Any, y: Any) -> Any:
        return super().add(self._through_bytes(x, 0), self._through_bytes(y, 0))

    def relu(self, x: Any) -> Any:
        return self._through_bytes(x, -128)

    def max_pool(self, x: Any) -> Any:
        return self.relu(super().max_pool(x))

    def average(self, x: Any) -> Any:
        return self.relu(super().average(x))

    def linear(self, x: Any, w: Any, bias: Any) -> Any:
        return self.b.cast(super().linear(x, w, bias), DType.F16)

    def _through_bytes(self, x: Any, zero: int) -> Any:
        def op(name: str, x: Any, number: float) -> Any:
            return self.b.op(name, x, self.b.scalar(number, DType.F32))

        if x not in self.quantized:
            steps = op("hip.sub", op("hip.mul", x, 1 / self.STEP), -zero)
            stored = self.b.cast(self.b.op("hip.round", steps), DType.I8)
            x = op("hip.mul", op("hip.sub", self.b.cast(stored, DType.F32), zero), self.STEP)
            self.quantized.add(x)
        return x


def window(size: int, stride: int, pad: int) -> dict[str, tuple[int, ...]]:
    return {
        "kernel_shape": (size, size),
        "strides": (stride, stride),
        "pads": (pad,) * 4,
        "dilations": (1, 1),
    }


class Theirs:
    def __init__(self, torch: Any) -> None:
        self.f = torch.nn.functional

    def enter(self, x: Any) -> Any:
        return x.permute(_TO_NCHW)

    def leave(self, x: Any) -> Any:
        return x.permute(_TO_NHWC).contiguous()

    def conv(self, x: Any, w: Any, bias: Any, size: int, stride: int, pad: int) -> Any:
        return self.f.conv2d(x, self.enter(w), bias, stride, pad)

    def linear(self, x: Any, w: Any, bias: Any) -> Any:
        return self.f.linear(x, w, bias)

    def matmul(self, x: Any, y: Any, transposed: bool = False) -> Any:
        return x @ (y.mT if transposed else y)

    def add(self, x: Any, y: Any) -> Any:
        return x + y

    def scale(self, x: Any, factor: float) -> Any:
        return x * factor

    def relu(self, x: Any) -> Any:
        return self.f.relu(x)

    def gelu(self, x: Any) -> Any:
        return self.f.gelu(x)

    def max_pool(self, x: Any) -> Any:
        return self.f.max_pool2d(x, 3, 2, 1)

    def average(self, x: Any) -> Any:
        return x.mean((2, 3))


def on_both_sides(function: Any) -> tuple[Any, Any]:
    """A Workload's `ours` and `theirs`, from a function of a set of layers and the tensors."""
    return (
        lambda builder, *tensors: function(Ours(builder), *tensors),
        lambda torch, *tensors: function(Theirs(torch), *tensors),
    )
