"""Networks that find objects or text, through a pyramid of features."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from networks.blocks import Residual, conv, light_squeeze_excite, separable


def _enlarged(x: Tensor, factor: int = 2) -> Tensor:
    return functional.interpolate(x, scale_factor=factor)


def _silu_conv(channels: int, filters: int, size: int = 1, stride: int = 1) -> nn.Module:
    return conv(channels, filters, size, stride, nn.SiLU)


class _CrossStage(nn.Module):
    """YOLOv8's C2f block."""

    def __init__(self, channels: int, filters: int, depth: int = 1, adds: bool = False) -> None:
        super().__init__()
        half, block = filters // 2, Residual if adds else nn.Sequential
        self.enter = _silu_conv(channels, filters)
        self.blocks = nn.ModuleList(
            block(_silu_conv(half, half, 3), _silu_conv(half, half, 3)) for _ in range(depth)
        )
        self.leave = _silu_conv((2 + depth) * half, filters)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class _PoolPyramid(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter = _silu_conv(channels, channels // 2)
        self.leave = _silu_conv(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.leave(torch.cat(parts, 1))


class Yolo(nn.Module):
    """YOLOv8n for 640x640 images and 80 classes, up to its decoded boxes and scores."""

    def __init__(self) -> None:
        super().__init__()

        def stage(channels: int, depth: int) -> nn.Module:
            blocks = _CrossStage(2 * channels, 2 * channels, depth, adds=True)
            return nn.Sequential(_silu_conv(channels, 2 * channels, 3, 2), blocks)

        def heads(width: int, results: int) -> nn.Module:
            return nn.ModuleList(
                nn.Sequential(
                    _silu_conv(n, width, 3), _silu_conv(width, width, 3), conv(width, results)
                )
                for n in (64, 128, 256)
            )

        self.to_8 = nn.Sequential(_silu_conv(3, 16, 3, 2), stage(16, 1), stage(32, 2))
        self.to_16, self.to_32 = stage(64, 2), nn.Sequential(stage(128, 1), _PoolPyramid(256))
        self.up_16, self.up_8 = _CrossStage(384, 128), _CrossStage(192, 64)
        self.shrink_8, self.down_16 = _silu_conv(64, 64, 3, 2), _CrossStage(192, 128)
        self.shrink_16, self.down_32 = _silu_conv(128, 128, 3, 2), _CrossStage(384, 256)
        self.boxes, self.classes = heads(64, 64), heads(80, 80)

        self.expectation = nn.Conv2d(16, 1, 1, bias=False)
        lines = {stride: torch.arange(640 // stride) + 0.5 for stride in (8, 16, 32)}
        centres = [torch.cartesian_prod(x, x).flip(1) for x in lines.values()]
        strides = [torch.full((len(x) ** 2,), float(stride)) for stride, x in lines.items()]
        self.register_buffer("centres", torch.cat(centres).T.contiguous())
        self.register_buffer("strides", torch.cat(strides))

    def forward(self, image: Tensor) -> Tensor:
        at_8 = self.to_8(image)
        at_16 = self.to_16(at_8)
        at_32 = self.to_32(at_16)
        at_16 = self.up_16(torch.cat([_enlarged(at_32), at_16], 1))
        at_8 = self.up_8(torch.cat([_enlarged(at_16), at_8], 1))
        at_16 = self.down_16(torch.cat([self.shrink_8(at_8), at_16], 1))
        at_32 = self.down_32(torch.cat([self.shrink_16(at_16), at_32], 1))

        levels = zip((at_8, at_16, at_32), self.boxes, self.classes)
        found = [torch.cat([box(x), classes(x)], 1).flatten(2) for x, box, classes in levels]
        bins, scores = torch.cat(found, 2).split((64, 80), 1)
        shares = bins.unflatten(1, (4, 16)).transpose(1, 2).softmax(1)
        before, after = self.expectation(shares).flatten(1, 2).chunk(2, 1)
        low, high = self.centres - before, self.centres + after
        boxes = torch.cat([(low + high) / 2, high - low], 1) * self.strides
        return torch.cat([boxes, scores.sigmoid()], 1)


class TextDetector(nn.Module):
    """The shape of PP-OCRv4's mobile detector: PP-LCNet, a feature pyramid and DBNet's head."""

    def __init__(self) -> None:
        super().__init__()
        stages = [
            [
                conv(3, 16, 3, 2),
                separable(16, 32, 3),
                separable(32, 48, 3, 2),
                separable(48, 48, 3),
            ],
            [separable(48, 96, 3, 2), separable(96, 96, 3)],
            [separable(96, 192, 3, 2), *(separable(192, 192, 5) for _ in range(4))],
            [
                separable(192, 384, 5, 2, excite=True),
                separable(384, 384, 5, excite=True),
                *(separable(384, 384, 5) for _ in range(2)),
            ],
        ]
        self.stages = nn.ModuleList(nn.Sequential(*layers) for layers in stages)

        def excited(channels: int, filters: int, size: int) -> nn.Module:
            return nn.Sequential(
                conv(channels, filters, size), Residual(light_squeeze_excite(filters))
            )

        self.laterals = nn.ModuleList(
            nn.Sequential(conv(channels, narrow), excited(narrow, 96, 1))
            for channels, narrow in ((48, 12), (96, 18), (192, 42), (384, 360))
        )
        self.smoothers = nn.ModuleList(excited(96, 24, 3) for _ in stages)
        self.head = nn.Sequential(
            conv(96, 24, 3, act=nn.ReLU),
            nn.ConvTranspose2d(24, 24, 2, 2),
            nn.ReLU(),
            nn.ConvTranspose2d(24, 1, 2, 2),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        levels = []
        for stage, lateral in zip(self.stages, self.laterals):
            x = stage(x)
            levels.append(lateral(x))
        for number in (2, 1, 0):
            levels[number] = levels[number] + _enlarged(levels[number + 1])
        levels = [smoother(level) for smoother, level in zip(self.smoothers, levels)]
        coarse = (_enlarged(levels[number], 2**number) for number in (3, 2, 1))
        return self.head(torch.cat([*coarse, levels[0]], 1))
