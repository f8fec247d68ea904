"""One step of a model of Llama's kind, for rocfuse and for PyTorch.

Every layer has the same values in its weights, which keeps them quick to make. Each still has its
own copy on the GPU.
"""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import rocfuse
from rocfuse.types.datatypes import DType, Shape, TensorType

CONTEXT, STEPS = 512, 32
CAPACITY = CONTEXT + 2 * STEPS
"""PyTorch attends to all of its static cache, so that is kept short."""
_BLOCK, _EPSILON = 32, 1e-5
_HOLES = "weights.bin"
_SPREAD = 4.64
"""The root mean square of a random nibble less 8."""


@dataclass(frozen=True)
class Decoder:
    name: str
    layers: int
    width: int
    heads: int
    key_heads: int
    inner: int
    words: int
    is_packed: bool

    @property
    def size(self) -> int:
        return self.width // self.heads

    @property
    def matrices(self) -> dict[str, Shape]:
        return {
            "qkv": ((self.heads + 2 * self.key_heads) * self.size, self.width),
            "out": (self.width, self.width),
            "gate_up": (2 * self.inner, self.width),
            "down": (self.width, self.inner),
            "head": (self.words, self.width),
        }

    def bytes_of_a_step(self, context: int) -> int:
        *layer, head = map(math.prod, self.matrices.values())
        weight = 1 / 2 + 2 / _BLOCK if self.is_packed else 2
        cache = self.layers * 2 * self.key_heads * context * self.size * 2
        return int((self.layers * sum(layer) + head) * weight) + cache

    def prepare(self, arch: str, path: Path, fusion: str = "graph") -> None:
        """The token and the caches are state. Its weights lie in a file of holes."""
        from rocfuse.checking.selftest.graphs import graph
        from rocfuse.types.extents.atoms import Symbol
        from rocfuse.types.extents.symbolic import of

        past = of(Symbol("past", 0, CONTEXT, CAPACITY))
        caches = [TensorType((1, self.key_heads, past, self.size), DType.F16)] * 2 * self.layers
        module = graph(self._step, "1xi64", *caches)
        state = {f"output{n + 1}": f"input{n}" for n in range(1 + len(caches))}
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, _HOLES).open("wb") as holes:
                holes.truncate(self.words * self.width * 2 + self.bytes_of_a_step(0))
            (model := Path(folder, "model.mlir")).write_text(str(module))
            rocfuse.compile(model, arch, fusion, state=state, cache=False).save(path, weights=False)

    def _step(self, b: Any, token: Any, *caches: Any) -> list[Any]:
        from rocfuse import mlir
        from rocfuse.checking.selftest.suites.decoders import halves, rotated

        def weight(name: str, *shape: int, dtype: DType = DType.F16) -> Any:
            tensor, text = TensorType(shape, dtype), mlir.ir.StringAttr.get
            place = {
                "location": text(_HOLES),
                "offset": mlir.i64(0),
                "size": mlir.i64(tensor.bytes),
            }
            result = mlir.tensor_type(tensor)
            return mlir.create("hip.constant", (), result, source_name=text(name), **place)

        def product(x: Any, name: str, layer: int = 0) -> Any:
            (n, k), name = self.matrices[name], f"{layer}.{name}"
            if not self.is_packed:
                return b.op("hip.matmul", x, weight(name, n, k), transB=1)
            codes = weight(name, n, k // _BLOCK, _BLOCK // 2, dtype=DType.UI8)
            scales, sizes = weight(f"{name}_scales", n, k // _BLOCK), {"K": k, "N": n}
            return b.op("hip.matmul_nbits", x, codes, scales, **sizes, bits=4, block_size=_BLOCK)

        def normed(x: Any, name: str) -> Any:
            gain = weight(f"{name}.gain", self.width)
            return b.op("hip.rms_norm", x, gain, axis=-1, epsilon=_EPSILON, stash_type=1)

        def row(name: str, place: Any, *shape: int) -> Any:
            return b.op("hip.gather", weight(f"0.{name}", *shape), place, axis=0)

        place = b.extents([mlir.type_of(caches[0]).shape[2]], (1,))
        cos, sin = (row(name, place, CAPACITY + 1, self.size) for name in ("cos", "sin"))
        x, present = row("words", token, self.words, self.width), []
        ends = 0, self.heads, self.heads + self.key_heads, self.heads + 2 * self.key_heads
        for layer, past in enumerate(zip(caches[::2], caches[1::2])):
            y = product(normed(x, f"{layer}.first"), "qkv", layer)
            y = b.reshape(y, (1, ends[-1], 1, self.size))
            q, k, v = (b.slice(y, 1, start, end) for start, end in pairwise(ends))
            q, k = (rotated(b, each, cos, sin) for each in (q, k))
            present += (b.concat(pair, 2) for pair in zip(past, (k, v)))
            y = b.op("rocfuse.attention", q, *present[-2:], scale=self.size**-0.5)
            x = b.op("hip.add", x, product(b.reshape(y, (1, self.width)), "out", layer))
            gate, up = halves(b, product(normed(x, f"{layer}.second"), "gate_up", layer))
            x = b.op(
                "hip.add", x, product(b.op("hip.mul", b.op("hip.silu", gate), up), "down", layer)
            )
        logits = product(normed(x, "last"), "head")
        return [logits, b.op("rocfuse.argmax", logits, axis=1, keepdims=0), *present]


class Peer:
    """It makes the weights and the cache for both sides."""

    def __init__(self, torch: Any, decoder: Decoder) -> None:
        self.torch, self.decoder = torch, decoder
        self.dtype = torch.bfloat16 if decoder.is_packed else torch.float16
        torch.manual_seed(0)
        self._ours: dict[str, Any] = {}
        *matrices, self.head = (self._matrix(*x) for x in decoder.matrices.items())
        steps = torch.arange(0, decoder.size, 2, device="cuda").repeat(2) / decoder.size
        angles = torch.arange(CAPACITY + 1, device="cuda")[:, None] * 1e4**-steps
        self.cos, self.sin = self._shared("cos", angles.cos()), self._shared("sin", angles.sin())
        self.words = self._shared("words", self._random(decoder.words, decoder.width))
        self.gain = self._shared("gain", 1 + self._random(decoder.width) / 8)
        cache = self._shared("cache", self._random(1, decoder.key_heads, CAPACITY, decoder.size))
        self.layers = [
            (cache.clone(), cache.clone(), *([x.clone() for x in parts] for parts in matrices))
            for _ in range(decoder.layers)
        ]
        self.token, self.place = (torch.zeros(1, dtype=torch.long, device="cuda") for _ in range(2))
        self.logits = torch.zeros(1, decoder.words, device="cuda")

    def _random(self, *shape: int) -> Any:
        return self.torch.randn(shape, device="cuda")

    def _shared(self, name: str, values: Any) -> Any:
        """They are rounded so that both f16 and bf16 hold them."""
        values = values.half().bfloat16()
        self._ours[name] = values.half().cpu().numpy()
        return values.to(self.dtype)

    def _matrix(self, name: str, shape: Shape) -> list[Any]:
        torch, (n, k) = self.torch, shape
        if not self.decoder.is_packed:
            return [self._shared(name, self._random(n, k) / k**0.5)]
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
        self._ours[name] = codes.view(n, -1, _BLOCK // 2).cpu().numpy()
        scales = self._shared(f"{name}_scales", self._random(n, k // _BLOCK) / _SPREAD / k**0.5).T
        packed = torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, 8)
        return [packed, torch.stack([scales, torch.zeros_like(scales)], -1).contiguous()]

    def host_weights(self, names: Any) -> dict[str, Any]:
        return {name: self._ours[name.rpartition(".")[2]] for name in names}

    def host_state(self) -> dict[str, Any]:
        cache = np.ascontiguousarray(self._ours["cache"][:, :, :CONTEXT])
        caches = {f"input{n + 1}": cache for n in range(2 * self.decoder.layers)}
        return {"input0": np.zeros(1, np.int64), **caches}

    def rewind(self) -> None:
        self.token.zero_()
        self.place.fill_(CONTEXT)

    def captured(self, *, compiles: bool) -> Callable[[], None]:
        """Coordinate descent lets Inductor write and tune its own matrix-vector products."""
        torch, parts = self.torch, [self._start, self._layer, self._end]
        if compiles:
            torch.compiler.reset()
            options = {"coordinate_descent_tuning": True}
            parts = [
                torch.compile(x, fullgraph=True, dynamic=False, options=options) for x in parts
            ]
        start, layer, end = parts

        def step() -> None:
            x, change, *shared = start()
            for own in self.layers:
                x, change = layer(x, change, *shared, *own)
            end(x, change)

        self.rewind()
        step()
        self.rewind()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        return partial(graph.replay)

    def _start(self) -> tuple[Any, ...]:
        torch, x = self.torch, self.words[self.token]
        is_past = torch.arange(CAPACITY, device="cuda").view(1, 1, 1, -1) <= self.place
        mask = torch.where(is_past, 0, -math.inf).to(self.dtype)
        return x, torch.zeros_like(x), self.cos[self.place], self.sin[self.place], mask

    def _layer(self, x: Any, change: Any, cos: Any, sin: Any, mask: Any, *own: Any) -> Any:
        """The last residual is added by the next layer, where it can fuse with the norm."""
        (keys, values, qkv, out, gate_up, down), decoder = own, self.decoder
        functions, x = self.torch.nn.functional, x + change
        y = self._product(self._normed(x), qkv).view(1, -1, 1, decoder.size)
        y, v = y.split([decoder.heads + decoder.key_heads, decoder.key_heads], 1)
        first, second = y.chunk(2, -1)
        y = y * cos + self.torch.cat([-second, first], -1) * sin
        keys[:, :, self.place], values[:, :, self.place] = y[:, decoder.heads :], v
        # Heads that share keys are rows of one query, so that no key is copied.
        q = y[:, : decoder.heads].reshape(1, decoder.key_heads, -1, decoder.size)
        y = functions.scaled_dot_product_attention(q, keys, values, mask)
        x = x + self._product(y.reshape(1, -1), out)
        gate, up = self._product(self._normed(x), gate_up).chunk(2, -1)
        return x, self._product(functions.silu(gate) * up, down)

    def _end(self, x: Any, change: Any) -> None:
        self.logits.copy_(self._product(self._normed(x + change), self.head))
        self.token.copy_(self.logits.argmax(-1))
        self.place.add_(1)

    def _normed(self, x: Any) -> Any:
        return self.torch.nn.functional.rms_norm(x, self.gain.shape, self.gain, _EPSILON)

    def _product(self, x: Any, parts: list[Any]) -> Any:
        if self.decoder.is_packed:
            return self.torch._weight_int4pack_mm(x, parts[0], _BLOCK, parts[1])
        return x @ parts[0].T


DECODERS = {
    decoder.name: decoder
    for decoder in (
        Decoder("smollm2_135m_f16", 30, 576, 9, 3, 1536, 49152, is_packed=False),
        Decoder("llama_8b_int4", 32, 4096, 32, 8, 14336, 128256, is_packed=True),
    )
}
