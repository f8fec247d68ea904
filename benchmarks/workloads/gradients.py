"""The gradients of ResNet-50's distinct convolutions at batch 32, channels-last and in f16."""

from typing import Any

from workloads.layers import Ours, Theirs, window
from workloads.workload import Workload

_BATCH = 32
_PACKED = {"group": 1, "rocfuse.channels_innermost": True}


def _gradients(extent: int, channels: int, filters: int, size: int, stride: int) -> list[Workload]:
    """For the input and for the weights, each as the `torch.compile` backend writes it."""
    pad = size // 2
    out, rest = divmod(extent + 2 * pad - size + stride, stride)
    geometry = window(size, stride, pad) | _PACKED
    x_shape, w_shape = (_BATCH, extent, extent, channels), (filters, size, size, channels)
    x_type, w_type, dy_type = (
        "x".join(map(str, (*shape, "f16")))
        for shape in (x_shape, w_shape, (_BATCH, out, out, filters))
    )

    def ours(name: str, **attributes: Any) -> Any:
        def build(builder: Any, *tensors: Any) -> Any:
            layers = Ours(builder)
            return layers.leave(builder.op(name, *map(layers.enter, tensors), **attributes))

        return build

    def theirs(torch: Any, dy: Any, x: Any, w: Any, number: int) -> Any:
        layers, wanted = Theirs(torch), [n == number for n in range(3)]
        arguments = None, [stride] * 2, [pad] * 2, [1, 1], False, [0, 0], 1, wanted
        results = torch.ops.aten.convolution_backward(*map(layers.enter, (dy, x, w)), *arguments)
        return layers.leave(results[number])

    name = f"conv{size}s{stride}_{extent}_{channels}_{filters}"
    of_data = Workload(
        f"{name}_data",
        "gradients",
        "conv backward, data",
        f"{dy_type} {w_type}",
        ours("hip.conv_transpose", output_padding=(rest, rest), **geometry),
        lambda torch, dy, w: theirs(torch, dy, dy.new_empty(x_shape), w, 0),
    )
    of_weights = Workload(
        f"{name}_weights",
        "gradients",
        "conv backward, weights",
        f"{x_type} {dy_type}",
        ours("rocfuse.conv_backward_weights", **geometry),
        lambda torch, x, dy: theirs(torch, dy, x, dy.new_empty(w_shape), 1),
    )
    return [of_data, of_weights]


def _stage(extent: int, width: int, channels: int, stride: int) -> list[tuple[int, ...]]:
    out, wide = extent // stride, 4 * width
    return [
        (extent, channels, width, 1, 1),
        (extent, width, width, 3, stride),
        (extent, channels, wide, 1, stride),
        (out, width, wide, 1, 1),
        (out, wide, width, 1, 1),
        (out, width, width, 3, 1),
    ]


_STAGES = (56, 64, 64, 1), (56, 128, 256, 2), (28, 256, 512, 2), (14, 512, 1024, 2)
_LAYERS = dict.fromkeys(layer for stage in _STAGES for layer in _stage(*stage))
WORKLOADS = (
    _gradients(224, 3, 64, 7, 2)[1],  # the image needs no gradient
    *(workload for layer in _LAYERS for workload in _gradients(*layer)),
)
