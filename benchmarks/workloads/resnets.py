"""ResNet-18 and ResNet-50, with their batch norms already folded for both sides."""

from dataclasses import dataclass
from typing import Any

from workloads.layers import on_both_sides
from workloads.workload import Workload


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


def _resnet(name: str, depths: tuple[int, ...], bottleneck: bool, batch: int) -> Workload:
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

    return Workload(
        f"{name}_batch{batch}",
        "models",
        name,
        f"{batch}x224x224x3xf16",
        *on_both_sides(function),
        " ".join([*types, f"1000x{convs[-1].filters}xf16 1000xf16"]),
    )


WORKLOADS = tuple(
    _resnet(name, depths, bottleneck, batch)
    for batch in (1, 32)
    for name, depths, bottleneck in (
        ("resnet18", (2, 2, 2, 2), False),
        ("resnet50", (3, 4, 6, 3), True),
    )
)
