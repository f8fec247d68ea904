"""The models behind the samples in test/stored. Add to them, but change none."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper

import rocfuse

RELEASE = Path(__file__).parents[1] / "stored" / "0.1.0"


def waves(shape, dtype, phase=0):
    """Values between -1/2 and 1/2 that no release of NumPy can change, as it can random ones."""
    steps = (np.arange(np.prod(shape)) * 37 + 11 * phase) % 101
    return ((steps - 50) / 128).reshape(shape).astype(dtype)


@dataclass(frozen=True)
class Sample:
    graph: str
    arch: str
    dtype: type
    runs: list
    """The shapes of the inputs, for each run whose results are stored."""
    weights: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    has_weights: bool = True
    """Whether its Program is saved with them."""
    opsets: str = '"" : 21'

    def parameters(self):
        return {name: waves(shape, self.dtype, len(name)) for name, shape in self.weights.items()}

    def model(self):
        header = f"<ir_version: 10, opset_import: [{self.opsets}]> sample "
        model = onnx.parser.parse_model(header + self.graph)
        arrays = self.parameters().items()
        model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays)
        return model

    def compile(self, **options):
        return rocfuse.compile(self.model(), self.arch, **self.options, **options)

    def inputs(self):
        return [[waves(x, self.dtype, n) for n, x in enumerate(shapes)] for shapes in self.runs]


_DENSE = """(float16[48, 64] x) => (float16[48, 32] y) {
    product = Gemm <transB = 1> (x, weight, bias)
    y = Relu(product)
}"""
_DENSE_WEIGHTS = {"weight": (32, 64), "bias": (32,)}
_ATTENTION = """(float16[1, 2, 40, 32] q, float16[1, 2, 32, 40] k, float16[1, 2, 40, 32] v)
        => (float16[1, 2, 40, 32] y) {
    scores = MatMul(q, k)
    weights = Softmax(scores)
    y = MatMul(weights, v)
}"""
_HEADS = [[(1, 2, 40, 32), (1, 2, 32, 40), (1, 2, 40, 32)]]

SAMPLES = {
    "gemm-mfma": Sample(_DENSE, "gfx942", np.float16, [[(48, 64)]], _DENSE_WEIGHTS),
    "gemm-wmma": Sample(_DENSE, "gfx1151", np.float16, [[(48, 64)]], _DENSE_WEIGHTS),
    "attention-mfma": Sample(_ATTENTION, "gfx942", np.float16, _HEADS),
    "attention-wmma": Sample(_ATTENTION, "gfx1201", np.float16, _HEADS),
    "conv-norm": Sample(
        """(float[1, 8, 6, 6] x) => (float[1, 16, 36] y) {
            image = Conv <pads = [1, 1, 1, 1]> (x, filter)
            shape = Constant <value_ints = [1, 16, 36]> ()
            rows = Reshape(image, shape)
            normal = LayerNormalization(rows, gamma)
            y = Tanh(normal)
        }""",
        "gfx90a",
        np.float32,
        [[(1, 8, 6, 6)]],
        {"filter": (16, 8, 3, 3), "gamma": (36,)},
    ),
    "split-k": Sample(
        "(float16[32, 4096] x) => (float16[32, 32] y) { y = MatMul(x, weight) }",
        "gfx950",
        np.float16,
        [[(32, 4096)]],
        {"weight": (4096, 32)},
        has_weights=False,
    ),
    "dynamic": Sample(
        """(float16[rows, 32] x) => (float16[rows, 24] y) {
            product = MatMul(x, weight)
            y = Softmax(product)
        }""",
        "gfx942",
        np.float16,
        [[(1, 32)], [(19, 32)], [(48, 32)]],
        {"weight": (32, 24)},
        {"symbols": {"rows": (1, 32, 48)}},
    ),
    "cooperative": Sample(
        """(float[3, 1, 4] x) => (float[3, 1, 1, 256] y) {
            y = GRU <hidden_size = 256> (x, input, recurrent)
        }""",
        "gfx942",
        np.float32,
        [[(3, 1, 4)]],
        {"input": (1, 768, 4), "recurrent": (1, 768, 256)},
        has_weights=False,
    ),
}


NARROWED = {
    "hard-swish": Sample(
        """(float[8, 16] x) => (float[8, 16] y) {
            product = MatMul(x, weight)
            active = HardSwish(product)
            fifth = Constant <value_float = 0.2> ()
            y = Mul(active, fifth)
        }""",
        "gfx942",
        np.float32,
        [[(8, 16)]],
        {"weight": (16, 16)},
        {"dtype": "f16"},
    ),
}

REWRITTEN = {
    "batch-norm": Sample(
        """(float16[1, 8, 6, 6] x) => (float16[1, 16, 6, 6] y) {
            image = Conv <pads = [1, 1, 1, 1]> (x, filter)
            variance = Exp(spread)
            normal = BatchNormalization(image, gamma, beta, mean, variance)
            y = Relu(normal)
        }""",
        "gfx942",
        np.float16,
        [[(1, 8, 6, 6)]],
        {"filter": (16, 8, 3, 3), **dict.fromkeys(("gamma", "beta", "mean", "spread"), (16,))},
    ),
    "folded-norm": Sample(
        """(float16[1, 8, 5, 5] x) => (float16[1, 16, 5, 5] y) {
            image = Conv <pads = [1, 1, 1, 1]> (x, filter)
            normal = BatchNormalization <epsilon = 1.0> (image, gamma, beta, mean, variance)
            y = Relu(normal)
        }""",
        "gfx942",
        np.float16,
        [[(1, 8, 5, 5)]],
        {"filter": (16, 8, 3, 3), **dict.fromkeys(("gamma", "beta", "mean", "variance"), (16,))},
    ),
    "finite-fill": Sample(
        """(float[1, 2, 40, 32] q, float[1, 2, 32, 40] k, float[1, 2, 40, 32] v, float[40, 40] m)
                => (float[1, 2, 40, 32] y) {
            zero = Constant <value_float = 0.0> ()
            fill = Constant <value_float = -10000.0> ()
            visible = Greater(m, zero)
            scores = MatMul(q, k)
            masked = Where(visible, scores, fill)
            weights = Softmax(masked)
            mixed = MatMul(weights, v)
            y = Tanh(mixed)
        }""",
        "gfx942",
        np.float32,
        [[*_HEADS[0], (40, 40)]],
    ),
    "scatter": Sample(
        """(float[4, 8] x, float[2, 2] at, float[2] new) => (float[4, 8] y) {
            scaled = Exp(at)
            places = Cast <to = 7> (scaled)
            updates = Neg(new)
            written = ScatterND(x, places, updates)
            squashed = Tanh(written)
            y = Add(squashed, x)
        }""",
        "gfx942",
        np.float32,
        [[(4, 8), (2, 2), (2,)]],
    ),
    "shared-weight": Sample(
        """(float16[48, 64] x) => (float16[48, 64] y) {
            first = MatMul(x, weight)
            hidden = Relu(first)
            second = MatMul(hidden, weight)
            y = Tanh(second)
        }""",
        "gfx942",
        np.float16,
        [[(48, 64)]],
        {"weight": (64, 64)},
    ),
}
"""Models that later releases rewrite in other ways. Each has a plan, and entries in a database."""


RESPELLED = {
    "upsample": Sample(
        """(float[1, 4, 16, 16] x) => (float[1, 4, 32, 32] y) {
            scales = Constant <value_floats = [1.0, 1.0, 2.0, 2.0]> ()
            small = Neg(x)
            large = Resize <mode = "nearest"> (small, , scales)
            image = Conv <pads = [1, 1, 1, 1]> (large, filter)
            y = Relu(image)
        }""",
        "gfx942",
        np.float32,
        [[(1, 4, 16, 16)]],
        {"filter": (4, 4, 3, 3)},
    ),
    "heads": Sample(
        """(float[1, 4, 5, 5] x) => (float[1, 8, 5, 5] y, float[1, 16, 5, 5] z) {
            boxes = Conv(x, box)
            y = Relu(boxes)
            z = Conv(x, classes)
        }""",
        "gfx942",
        np.float32,
        [[(1, 4, 5, 5)]],
        {"box": (8, 4, 1, 1), "classes": (16, 4, 1, 1)},
    ),
    "channels-first-attention": Sample(
        """(float[1, 8, 12] x) => (float[1, 8, 12] y) {
            q = Transpose <perm = [0, 2, 1]> (x)
            k = Relu(x)
            scores = MatMul(q, k)
            weights = Softmax(scores)
            turned = Transpose <perm = [0, 2, 1]> (weights)
            y = MatMul(x, turned)
        }""",
        "gfx942",
        np.float32,
        [[(1, 8, 12)]],
    ),
    "scale-by-head": Sample(
        """(float[2, 5, 8] x) => (float[2, 5, 5] y) {
            products = MatMul(x, keys)
            scores = Mul(products, temperature)
            y = Softmax(scores)
        }""",
        "gfx942",
        np.float32,
        [[(2, 5, 8)]],
        {"keys": (2, 8, 5), "temperature": (2, 1, 1)},
    ),
    "wide-scores": Sample(
        """(float[5, 8] x) => (float[5, 5] y) {
            half = Cast <to = 10> (x)
            q = Cast <to = 1> (half)
            k = Transpose(q)
            products = MatMul(q, k)
            scores = Tanh(products)
            y = Softmax(scores)
        }""",
        "gfx942",
        np.float32,
        [[(5, 8)]],
    ),
    "top-p": Sample(
        """(float[2, 9] x) => (float[2, 3] y, int64[2, 3] at) {
            k = Constant <value_ints = [3]> ()
            axis = Constant <value_int = 1> ()
            weights = Softmax(x)
            best, at = TopK(weights, k)
            totals = CumSum(best, axis)
            y = Sub(totals, best)
        }""",
        "gfx942",
        np.float32,
        [[(2, 9)]],
    ),
    "branch": Sample(
        """(float[2, 4] x, float limit) => (float[2, 4] y) {
            hidden = Relu(x)
            condition = Cast <to = 9> (limit)
            chosen = If <
                then_branch = dense () => (float[2, 4] a) { p = MatMul(hidden, weight) a = Exp(p) },
                else_branch = plain () => (float[2, 4] b) { b = Neg(hidden) }
            > (condition)
            y = Add(chosen, hidden)
        }""",
        "gfx942",
        np.float32,
        [[(2, 4), ()]],
        {"weight": (4, 4)},
    ),
    "scan": Sample(
        """(float[4] x, float[9, 4] u) => (float[4] y) {
            first = Relu(x)
            last = Scan <
                num_scan_inputs = 1,
                body = step (float[4] h, float[4] e) => (float[4] g) { s = Add(h, e) g = Tanh(s) }
            > (first, u)
            y = Mul(last, first)
        }""",
        "gfx942",
        np.float32,
        [[(4,), (9, 4)]],
    ),
}
"""Models whose nodes later releases import as other ops, or into bodies. Each has a plan."""


_WITH_CONTRIB = '"" : 24, "com.microsoft" : 1'
_TWO_OR_THREE = """two = Constant <value_float = 2.0> ()
            near = Exp(at)
            place = Add(near, two)"""


def _grouped_query(past, total, projections="k = Identity(fresh) v = Neg(fresh)"):
    cache = f"float[2, 1, {past}, 16]"
    return Sample(
        f"""(float[2, 1, 32] q, float[2, 1, 16] fresh, {cache} past_k,
                {cache} past_v, float[2] at) => (y, new_k, new_v) {{
            {_TWO_OR_THREE}
            {projections}
            last = Cast <to = 6> (place)
            total = Constant <value = int32 {{{total}}}> ()
            mixed, new_k, new_v = com.microsoft.GroupQueryAttention
                <num_heads = 2, kv_num_heads = 1> (q, k, v, past_k, past_v, last, total)
            y = MatMul(mixed, out)
        }}""",
        "gfx942",
        np.float32,
        [[(2, 1, 32), (2, 1, 16), *[(2, 1, past, 16)] * 2, (2,)]],
        {"out": (32, 24), "key": (32, 16), "values": (32, 16)},
        opsets=_WITH_CONTRIB,
    )


DECODERS = {
    "tensor-scatter": Sample(
        f"""(float[2, 2, 8, 4] cache, float[2, 2, 2, 4] x, float[2] at) => (y, present) {{
            {_TWO_OR_THREE}
            places = Cast <to = 7> (place)
            rows = Tanh(x)
            present = TensorScatter(cache, rows, places)
            y = Softmax(present)
        }}""",
        "gfx942",
        np.float32,
        [[(2, 2, 8, 4), (2, 2, 2, 4), (2,)]],
        opsets=_WITH_CONTRIB,
    ),
    "shared-buffer": _grouped_query(8, 8),
    "projected": _grouped_query(8, 8, "k = MatMul(q, key) v = MatMul(q, values)"),
    "growing-cache": _grouped_query(3, 4),
    "layer": Sample(
        """(float[1, 1, 64] x, float[1, 1, 8] cos, float[1, 1, 8] sin,
                float[1, 2, 9, 16] past_k, float[1, 2, 9, 16] past_v) => (y, new_k, new_v) {
            normal = RMSNormalization(x, gain)
            q = MatMul(normal, query)
            k = MatMul(normal, key)
            v = MatMul(normal, values)
            turned_q = RotaryEmbedding <num_heads = 4> (q, cos, sin)
            turned_k = RotaryEmbedding <num_heads = 2> (k, cos, sin)
            mixed, new_k, new_v = Attention <q_num_heads = 4, kv_num_heads = 2>
                (turned_q, turned_k, v, , past_k, past_v)
            change = MatMul(mixed, out)
            middle = Add(x, change)
            again = RMSNormalization(middle, gain)
            g = MatMul(again, gate)
            u = MatMul(again, up)
            open = Sigmoid(g)
            soft = Mul(g, open)
            hidden = Mul(soft, u)
            more = MatMul(hidden, down)
            y = Add(middle, more)
        }""",
        "gfx942",
        np.float32,
        [[(1, 1, 64), *[(1, 1, 8)] * 2, *[(1, 2, 9, 16)] * 2]],
        {"gain": (64,), "query": (64, 64), "key": (64, 32), "values": (64, 32), "out": (64, 64)}
        | {"gate": (64, 96), "up": (64, 96), "down": (96, 64)},
        opsets=_WITH_CONTRIB,
    ),
}
"""Later releases write these caches with other ops, and fuse more. Each has a plan and tuning."""
