"""Networks that say what an image, a line of text or a video shows."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from networks.blocks import Residual, SqueezeExcite, conv, separable


def efficientnet() -> nn.Module:
    """EfficientNet-B0."""
    stages = [
        # Expansion, window, stride, filters and depth.
        (1, 3, 1, 16, 1),
        (6, 3, 2, 24, 2),
        (6, 5, 2, 40, 2),
        (6, 3, 2, 80, 3),
        (6, 5, 1, 112, 3),
        (6, 5, 2, 192, 4),
        (6, 3, 1, 320, 1),
    ]
    layers, channels = [conv(3, 32, 3, 2, nn.SiLU)], 32
    for expansion, size, stride, filters, depth in stages:
        for number in range(depth):
            wide = channels * expansion
            path = [
                conv(channels, wide, act=nn.SiLU) if expansion > 1 else nn.Identity(),
                conv(wide, wide, size, 1 if number else stride, nn.SiLU, groups=wide),
                SqueezeExcite(wide, channels // 4, nn.SiLU, nn.Sigmoid),
                conv(wide, filters),
            ]
            layers.append(Residual(*path) if number else nn.Sequential(*path))
            channels = filters
    head = conv(320, 1280, act=nn.SiLU), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, *head, nn.Linear(1280, 1000))


def resnet3d() -> nn.Module:
    """R3D-18, for the 400 actions of Kinetics."""
    layers, channels = [nn.Conv3d(3, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3)), nn.ReLU()], 64
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = filters // channels
        first, second = (
            nn.Conv3d(channels, filters, 3, stride, 1),
            nn.Conv3d(filters, filters, 3, 1, 1),
        )
        shortcut = nn.Conv3d(channels, filters, 1, stride) if stride > 1 else None
        layers += Residual(first, nn.ReLU(), second, shortcut=shortcut), nn.ReLU()
        channels = filters
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(512, 400))


class _SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class TextRecogniser(nn.Module):
    """The shape of PP-OCRv4's mobile recogniser: PP-LCNet, two SVTR blocks and a CTC head."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(
            conv(3, 16, 3, 2),
            separable(16, 32, 3),
            separable(32, 64, 3),
            separable(64, 64, 3),
            separable(64, 128, 3, (2, 1)),
            separable(128, 128, 3),
            separable(128, 240, 3, (1, 2)),
            *(separable(240, 240, 5) for _ in range(4)),
            separable(240, 480, 5, (2, 1), excite=True),
            separable(480, 480, 5, excite=True),
            separable(480, 480, 5, (2, 1)),
            separable(480, 480, 5),
            nn.AvgPool2d((3, 2)),
        )
        self.narrow, self.merge = self._along_the_line(480), self._along_the_line(960)
        blocks = []
        for _ in range(2):
            mlp = nn.Linear(120, 240), nn.SiLU(), nn.Linear(240, 120)
            blocks.append(Residual(nn.LayerNorm(120), _SelfAttention(120, 8)))
            blocks.append(Residual(nn.LayerNorm(120), *mlp))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(120))
        self.widen, self.characters = conv(120, 480, act=nn.SiLU), nn.Linear(120, 6625)

    @staticmethod
    def _along_the_line(channels: int) -> nn.Module:
        first = nn.Conv2d(channels, 60, (1, 3), padding=(0, 1))
        return nn.Sequential(first, nn.SiLU(), conv(60, 120, act=nn.SiLU))

    def forward(self, image: Tensor) -> Tensor:
        features = self.backbone(image)
        mixed = self.blocks(self.narrow(features).flatten(2).mT).mT.unsqueeze(2)
        merged = self.merge(torch.cat([features, self.widen(mixed)], 1))
        return self.characters(merged.flatten(2).mT).softmax(2)
