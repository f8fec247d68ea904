"""Small PyTorch models of the usual families, and a way to compare them with eager runs."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves


class Residual(nn.Module):
    """A ResNet in little."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
        )
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
        for norm in (self.stem[1], self.block[1]):
            for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(values, 0.5, 1.5)

    def forward(self, x):
        x = self.stem(x)
        y = self.block(x)
        y += x
        return self.head(y.relu())


class Decoder(nn.Module):
    """A block of Llama: RMS norms, rotary positions, shared heads, causal attention and SwiGLU."""

    def __init__(self, width=64, heads=4):
        super().__init__()
        self.size = width // heads
        self.embedding = nn.Embedding(50, width)
        self.norms = nn.Parameter(torch.rand(2, width) + 0.5)
        self.q, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, width // 2, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, bias=False)

    def _normed(self, x, number):
        wide = x.float()
        scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.norms[number] * (wide * scale).to(x.dtype)

    def _rotated(self, x):
        rates = 1e4 ** -(torch.arange(0, self.size, 2, device=x.device) / self.size)
        angles = torch.outer(torch.arange(x.shape[2], device=x.device), rates).repeat(1, 2)
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
        return x * angles.cos().to(x.dtype) + turned * angles.sin().to(x.dtype)

    def forward(self, ids):
        x = self.embedding(ids)
        y = self._normed(x, 0)
        q, k, v = (
            layer(y).view(*ids.shape, -1, self.size).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        y = functional.scaled_dot_product_attention(
            self._rotated(q), self._rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(y.transpose(1, 2).reshape(x.shape))
        y = self._normed(x, 1)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


def simulated(function, dynamic=None, **options):
    options = {"device": "sim", **options}
    return torch.compile(function, backend="rocfuse", dynamic=dynamic, options=options)


def assert_same(actual, expected, **tolerances):
    """In type, shape and value, and in the strides that matter."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    for number, pair in enumerate(zip(actual, expected)):
        if isinstance(pair[0], torch.Tensor) and pair[0].numel():
            ours, theirs = ([s for s, n in zip(x.stride(), x.shape) if n > 1] for x in pair)
            assert ours == theirs, f"result {number} has other strides"
