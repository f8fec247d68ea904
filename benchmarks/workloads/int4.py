"""Products by 4-bit weights in blocks of 32, beside PyTorch's int4 and bf16 products.

Each workload is a chain of products with weights of their own, more than any cache holds. Divide
its time by the number at the end of its name.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workloads.workload import Contest, Workload, random_tensor

_BLOCK = 32
_SPREAD = 4.64
"""The root mean square of a random nibble less 8."""


def _ours(builder: Any, x: Any, *weights: Any) -> Any:
    for packed, scales in zip(weights[::2], weights[1::2]):
        n, blocks = scales.type.shape
        sizes = {"K": blocks * _BLOCK, "N": n, "bits": 4, "block_size": _BLOCK}
        x = builder.op("hip.matmul_nbits", _start(builder, x, sizes["K"]), packed, scales, **sizes)
    return x


def _start(builder: Any, x: Any, k: int) -> Any:
    return x if x.type.shape[1] == k else builder.slice(x, 1, 0, k)


def _ours_in_f16(builder: Any, x: Any, *weights: Any) -> Any:
    for w in weights:
        x = builder.op("hip.matmul", x, w, transB=1)
    return x


def _dense(_: Any, x: Any, *weights: Any) -> Any:
    for w in weights:
        x = x[:, : w.shape[1]] @ w.T
    return x


def _int4(torch: Any, x: Any, weights: Sequence[tuple[Any, Any]]) -> Any:
    for packed, factors in weights:
        x = torch._weight_int4pack_mm(x[:, : len(factors) * _BLOCK], packed, _BLOCK, factors)
    return x


@dataclass(frozen=True)
class _OfNibbles(Workload):
    def contest(self, torch: Any, folder: Path) -> Contest:
        [x] = (random_tensor(torch, tensor) for tensor in self.inputs)
        ours, exact, theirs = [], [], []
        for n, blocks in (tensor.shape for tensor in list(self.weights.values())[1::2]):
            low, high = torch.randint(0, 16, (2, n, blocks, _BLOCK // 2), device="cuda").byte()
            # The scales are rounded so that both f16 and bf16 hold them.
            scales = torch.randn(n, blocks, device="cuda") / _SPREAD / (blocks * _BLOCK) ** 0.5
            scales = scales.half().bfloat16().half()
            codes = torch.stack([low, high], -1).flatten(2)
            ours += [low | high << 4, scales]
            exact.append(((codes.float() - 8) * scales[..., None]).flatten(1))
            packed = torch._convert_weight_to_int4pack((low << 4 | high).flatten(1), 8)
            factors = torch.stack([scales.T, torch.zeros_like(scales.T)], -1)
            theirs.append((packed, factors.bfloat16().contiguous()))
        truth = _dense(torch, x.double(), *(w.double() for w in exact))
        narrow, dense = x.bfloat16(), [w.bfloat16() for w in exact]
        peers = {
            "int4": lambda *_: _int4(torch, narrow, theirs),
            "bf16": lambda *_: _dense(torch, narrow, *dense),
        }
        if len(x) > 1:  # PyTorch's int4 kernel is meant for one row, and loses to bf16 on more
            peers = dict(reversed(peers.items()))
        weights = {name: w.cpu() for name, w in zip(self.weights, ours)}
        return Contest([x], weights, peers["bf16"], [x, *ours], truth, own_peers=peers)


def _chain(m: int, n: int, k: int, length: int) -> Workload:
    weights = f"{n}x{k // _BLOCK}x{_BLOCK // 2}xui8 {n}x{k // _BLOCK}xf16 " * length
    name = f"int4_{m}_{n}_{k}_x{length}"
    return _OfNibbles(name, "int4", "x@w.T", f"{m}x{k}xf16", _ours, _dense, weights)


WORKLOADS = (
    _chain(1, 14336, 4096, 6),
    _chain(1, 4096, 4096, 12),
    _chain(16, 4096, 4096, 12),
    _chain(2048, 4096, 4096, 4),
    Workload(
        "f16_2048_4096_4096_x4",
        "int4",
        "x@w.T",
        "2048x4096xf16",
        _ours_in_f16,
        _dense,
        "4096x4096xf16 " * 4,
    ),
)
