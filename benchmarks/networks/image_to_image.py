"""Networks whose result is an image."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from networks.blocks import Residual, conv


class UNet(nn.Module):
    """The original U-Net, with padding, for two classes."""

    def __init__(self) -> None:
        super().__init__()

        def twice(channels: int, filters: int) -> nn.Module:
            first = conv(channels, filters, 3, act=nn.ReLU)
            return nn.Sequential(first, conv(filters, filters, 3, act=nn.ReLU))

        widths = (64, 128, 256, 512)
        self.enter, self.leave = twice(3, 64), conv(64, 2)
        self.downs = nn.ModuleList(nn.Sequential(nn.MaxPool2d(2), twice(n, 2 * n)) for n in widths)
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in reversed(widths))
        self.merges = nn.ModuleList(twice(2 * n, n) for n in reversed(widths))

    def forward(self, image: Tensor) -> Tensor:
        x, skips = self.enter(image), []
        for down in self.downs:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.ups, self.merges):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.leave(x)


def _normed_conv(channels: int, filters: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, channels, 1e-6), nn.SiLU(), conv(channels, filters, 3))


def _block(channels: int, filters: int) -> nn.Module:
    shortcut = conv(channels, filters) if channels != filters else None
    path = _normed_conv(channels, filters), _normed_conv(filters, filters)
    return Residual(*path, shortcut=shortcut)


class _PixelAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, channels, 1e-6)
        self.q, self.k, self.v, self.out = (nn.Linear(channels, channels) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.norm(x).flatten(2).mT.unsqueeze(1)
        q, k, v = self.q(pixels), self.k(pixels), self.v(pixels)
        return self.out(functional.scaled_dot_product_attention(q, k, v)).mT.reshape(x.shape)


class VaeDecoder(nn.Sequential):
    """The decoder of Stable Diffusion's autoencoder."""

    def __init__(self) -> None:
        layers = [conv(4, 4), conv(4, 512, 3)]
        layers += _block(512, 512), Residual(_PixelAttention(512)), _block(512, 512)
        for channels, filters in pairwise((512, 512, 512, 256, 128)):
            layers += _block(channels, filters), _block(filters, filters), _block(filters, filters)
            if filters > 128:
                layers += nn.Upsample(scale_factor=2), conv(filters, filters, 3)
        super().__init__(*layers, _normed_conv(128, 3))


class Edsr(nn.Sequential):
    """EDSR's baseline, which enlarges an image four times."""

    def __init__(self) -> None:
        blocks = (Residual(conv(64, 64, 3, act=nn.ReLU), conv(64, 64, 3)) for _ in range(16))
        doublers = (nn.Sequential(conv(64, 256, 3), nn.PixelShuffle(2)) for _ in range(2))
        body = Residual(*blocks, conv(64, 64, 3))
        super().__init__(conv(3, 64, 3), body, *doublers, conv(64, 3, 3))
