"""ResNet-18 and ResNet-50, with their batch norms already folded for both sides."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from workloads.layers import OursInInt8, on_both_sides
from workloads.workload import Contest, Workload


@dataclass(frozen=True)
class _Conv:
    channels: int
    filters: int
    size: int
    stride: int = 1


def _blocks(depths: tuple[int, ...], bottleneck: bool) -> list[tuple[list[_Conv], _Conv | None]]:
    """Each block's convolutions, and the one on its shortcut."""
    blocks, channels = [], 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        filters = 4 * width if bottleneck else width
        for number in range(depth):
            stride = 2 if stage and not number else 1
            path = [_Conv(channels, width, 3, stride), _Conv(width, width, 3)]
            if bottleneck:
                path = [
                    _Conv(channels, width, 1),
                    _Conv(width, width, 3, stride),
                    _Conv(width, filters, 1),
                ]
            shortcut = _Conv(channels, filters, 1, stride) if channels != filters else None
            blocks.append((path, shortcut))
            channels = filters
    return blocks


class _InInt8(Workload):
    """Its weights are quantised per filter. PyTorch, and the truth, stay in floats."""

    def contest(self, torch: Any, folder: Path) -> Contest:
        contest = super().contest(torch, folder)
        weights = in_int8({name: x.numpy() for name, x in contest.weights.items()})
        return replace(contest, weights=weights, precision="int8")

    def placeholders(self) -> dict[str, Any]:
        return in_int8({name: np.ones(x.shape, np.float16) for name, x in self.weights.items()})


def in_int8(weights: dict[str, Any]) -> dict[str, Any]:
    """Each matrix or filter becomes bytes and scales, and each bias f32."""
    stored = {}
    for name, x in weights.items():
        stored[name] = x = x.astype(np.float32)
        if x.ndim > 1:
            scales = np.abs(x).max(tuple(range(1, x.ndim)), keepdims=True) / 127
            stored |= {name: np.rint(x / scales).astype(np.int8), f"{name}_scale": scales}
    return stored


def _with_int8_layers(function: Callable[..., Any]) -> Callable[..., Any]:
    def ours(builder: Any, x: Any, *stored: Any) -> Any:
        layers = OursInInt8(builder)
        triples = zip(stored[::3], stored[1::3], stored[2::3])
        return function(layers, x, *(y for w, s, b in triples for y in (layers.weights(w, s), b)))

    return ours


def _resnet(
    name: str, depths: tuple[int, ...], bottleneck: bool, batch: int, int8: bool = False
) -> Workload:
    stem, blocks = _Conv(3, 64, 7, 2), _blocks(depths, bottleneck)
    convs = [stem, *(conv for path, shortcut in blocks for conv in (*path, shortcut) if conv)]
    types = [f"{c.filters}x{c.size}x{c.size}x{c.channels}xf16 {c.filters}xf16" for c in convs]

    def function(layers: Any, x: Any, *weights: Any) -> Any:
        remaining = list(reversed(weights))

        def conv(x: Any, c: _Conv) -> Any:
            return layers.conv(x, remaining.pop(), remaining.pop(), c.size, c.stride, c.size // 2)

        x = layers.max_pool(layers.relu(conv(layers.enter(x), stem)))
        for path, shortcut in blocks:
            y = x
            for inner in path[:-1]:
                y = layers.relu(conv(y, inner))
            y = conv(y, path[-1])
            x = layers.relu(layers.add(y, x if shortcut is None else conv(x, shortcut)))
        return layers.linear(layers.average(x), remaining.pop(), remaining.pop())

    ours, theirs = on_both_sides(function)
    return (_InInt8 if int8 else Workload)(
        f"{name}{'_int8' * int8}_batch{batch}",
        "models",
        name,
        f"{batch}x224x224x3xf16",
        _with_int8_layers(function) if int8 else ours,
        theirs,
        " ".join([*types, f"1000x{convs[-1].filters}xf16 1000xf16"]),
    )


_RESNET18, _RESNET50 = ("resnet18", (2, 2, 2, 2), False), ("resnet50", (3, 4, 6, 3), True)

WORKLOADS = (
    *(_resnet(*network, batch) for batch in (1, 32) for network in (_RESNET18, _RESNET50)),
    _resnet(*_RESNET50, 32, int8=True),
)
