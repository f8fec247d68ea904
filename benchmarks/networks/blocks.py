"""The parts that several networks share."""

from collections.abc import Callable

from torch import Tensor, nn

Activation = Callable[[], nn.Module]


def conv(
    channels: int,
    filters: int,
    size: int = 1,
    stride: int | tuple[int, int] = 1,
    act: Activation = nn.Identity,
    groups: int = 1,
) -> nn.Module:
    layer = nn.Conv2d(channels, filters, size, stride, size // 2, groups=groups)
    return nn.Sequential(layer, act())


class Residual(nn.Module):
    def __init__(self, *path: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.path, self.shortcut = nn.Sequential(*path), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.path(x)


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int, act: Activation, gate: Activation) -> None:
        super().__init__()
        self.scale = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            conv(channels, squeezed, act=act),
            conv(squeezed, channels, act=gate),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale(x)


def light_squeeze_excite(channels: int) -> nn.Module:
    return SqueezeExcite(channels, channels // 4, nn.ReLU, nn.Hardsigmoid)


def separable(
    channels: int, filters: int, size: int, stride: int | tuple[int, int] = 1, excite: bool = False
) -> nn.Module:
    """The block of PP-LCNet, which is the backbone of both OCR networks."""
    return nn.Sequential(
        conv(channels, channels, size, stride, nn.Hardswish, groups=channels),
        light_squeeze_excite(channels) if excite else nn.Identity(),
        conv(channels, filters, act=nn.Hardswish),
    )
