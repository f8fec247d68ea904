"""Cases for hip-ep's ops that are expanded, with results from NumPy or onnxruntime."""

from dataclasses import dataclass, field

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from support.quantized import integers

from rocfuse.types.datatypes import TensorType


class Fixed:
    """An input that is a constant of the module."""

    def __init__(self, values, dtype=np.int64):
        self.array = np.array(values, dtype)


@dataclass
class Case:
    op: str
    inputs: list
    expected: list
    attributes: dict = field(default_factory=dict)
    clause: str = ""
    """The keyword of a clause that holds the last input."""
    tolerance: float = 0

    @property
    def arguments(self):
        return [np.asarray(x) for x in self.inputs if not isinstance(x, Fixed)]

    def text(self):
        arrays = [x.array if isinstance(x, Fixed) else np.asarray(x) for x in self.inputs]
        ins = {f"%x{n}": TensorType.of(x) for n, x in enumerate(arrays)}
        outs = {f"%e{n}": TensorType.of(np.asarray(y)) for n, y in enumerate(self.expected)}
        lines, arguments = [f"{e} = tensor.empty() : {t}" for e, t in outs.items()], ""
        for (name, t), x in zip(ins.items(), self.inputs):
            if isinstance(x, Fixed):
                lines.append(f"{name} = arith.constant dense<{x.array.tolist()}> : {t}")
            else:
                arguments += f", {name}: {t}"
        clause = _group(self.clause, dict([ins.popitem()])) if self.clause else ""
        types, results = _listed(outs.values()), _listed(f"%y{n}" for n in range(len(outs)))
        attributes = _listed(f"{k} = {_spelled(v)}" for k, v in self.attributes.items())
        op = f"hip.{self.op}(%c) {_group('ins', ins)} {clause} {_group('outs', outs)}"
        lines += [f"{results} = {op} {{{attributes}}} : {types}", f"return {results} : {types}"]
        body = "\n  ".join(lines)
        return f"func.func @main_graph(%c: !hip.context{arguments}) -> ({types}) {{\n  {body}\n}}"


def _listed(items):
    return ", ".join(map(str, items))


def _group(keyword, typed):
    return f"{keyword}({_listed(typed)} : {_listed(typed.values())})"


def _spelled(value):
    if isinstance(value, float):
        return f"{value:e} : f32"
    return f'"{value}"' if isinstance(value, str) else str(value).lower()


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def by_onnxruntime(op_type, *inputs, outputs=1, domain="", **attributes):
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    given = [numpy_helper.from_array(np.asarray(x), n) for n, x in zip(names, inputs) if n]
    results = [f"y{n}" for n in range(outputs)]
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    graph = helper.make_graph([node], "g", [], map(helper.make_empty_tensor_value_info, results))
    graph.initializer.extend(given)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {})


def _resize(shape, mode, transform, rounding):
    words = {
        "mode": ("nearest", "linear")[mode],
        "coordinate_transformation_mode": ("half_pixel", "asymmetric", "align_corners")[transform],
        "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")[rounding],
    }
    expected = by_onnxruntime("Resize", IMAGE, None, None, np.int64(shape), **words)
    numbers = {"mode": mode, "coord_transform": transform, "nearest_mode": rounding}
    return Case("resize", [IMAGE], expected, numbers, tolerance=1e-5 * mode)


def _like_onnx(op, op_type, inputs, outputs=1, tolerance=0, domain="", **attributes):
    arrays = [x.array if isinstance(x, Fixed) else x for x in inputs]
    expected = by_onnxruntime(op_type, *arrays, outputs=outputs, domain=domain, **attributes)
    return Case(op, inputs, expected, attributes, tolerance=tolerance)


def _causal_conv(bias, past, clause="", **attributes):
    x, w = normal(2, 3, 5), normal(3, 1, 4)
    history = np.concatenate([np.zeros((2, 3, 3), np.float32) if past is None else past, x], 2)
    y = sum(history[..., n : n + 5] * w[:, :, n] for n in range(4))
    y = y if bias is None else y + bias[:, None]
    y = y / (1 + np.exp(-y)) if "activation" in attributes else y
    x, y = (z.swapaxes(1, 2) if "channels_last" in attributes else z for z in (x, y))
    inputs = [z for z in (x, w, bias, past) if z is not None]
    return Case("causal_conv_with_state", inputs, [y, history[..., 5:]], attributes, clause, 1e-5)


def _stored(y):
    return [np.clip(np.rint(y) + 100, 0, 255).astype(np.uint8)]


def _factors(*prefixes):
    """Inputs have a scale of 1/8, and the last prefix is the result's."""
    *inputs, result = prefixes
    zero = f"{result}_zero_point" if result.isupper() else f"{result}_zp"
    return {f"{x}_scale": 0.125 for x in inputs} | {f"{result}_scale": 1 / 16, zero: 100}


IMAGE, ROWS, GRID = normal(1, 2, 4, 6), normal(3, 20), normal(1, 3, 5, 2)
MASK = (ROWS > 0.3).astype(np.uint8)
FOUND = np.pad(np.argwhere(MASK).T, [(0, 0), (0, MASK.size - int(MASK.sum()))])
PLACES = np.int64([[0, -1, 5], [7, 7, 2]])
A, B = integers(np.uint8, 6, 16), integers(np.int8, 16, 4)
P, Q = integers(np.int8, 4, 4) // 16, integers(np.int8, 16).reshape(4, 4) // 16
EIGHTH, ZERO, MIDDLE = np.float32(0.125), np.int8(0), np.uint8(100)
LINEAR = [P, EIGHTH, ZERO, Q, EIGHTH, ZERO, np.float32(1 / 16), MIDDLE]
PRODUCT = P.astype(float) @ Q / 4
WINDOW = {"kernel_shape": [1], "strides": [1], "dilations": [1], "pads": [1, 0], "group": 1}
SUMS = (A.astype(np.int32) - 128) @ B
NIBBLES = np.stack([A & 15, A >> 4], -1).reshape(6, 2, 16)
QKV = [normal(1, 3, 16), normal(3, 16)[None], normal(3, 1, 16).swapaxes(0, 1)]
LENGTHS = [np.int32([2]), Fixed(3, np.int32)]
HEADS = {"num_heads": 2, "kv_num_heads": 2}
BNB4 = {"K": 16, "N": 6, "block_size": 16, "quant_type": 1}
PACKED, EYE = [A.ravel()[:48], normal(6)], np.eye(16, dtype=np.float32)

CASES = [
    _resize((1, 2, 8, 12), 0, 1, 2),
    _resize((1, 2, 7, 4), 0, 0, 0),
    _resize((1, 2, 3, 11), 1, 2, 0),
    Case(
        "grid_sample",
        [IMAGE, GRID],
        by_onnxruntime("GridSample", IMAGE, GRID, padding_mode="border"),
        {"mode": 1, "padding_mode": 1, "align_corners": 0},
        tolerance=1e-5,
    ),
    _like_onnx("cumsum", "CumSum", [ROWS, Fixed(-1)], tolerance=1e-5, exclusive=1, reverse=1),
    _like_onnx("cumsum", "CumSum", [PLACES, np.int64(0)]),
    _like_onnx("range", "Range", [np.int32(10), np.int32(-3), np.int32(-4)]),
    _like_onnx("range", "Range", [Fixed(x, np.float32) for x in (0.5, 2.0, 0.25)]),
    _like_onnx("top_k", "TopK", [ROWS, Fixed([4])], outputs=2, largest=False),
    _like_onnx(
        "scatter_elements", "ScatterElements", [ROWS, PLACES, normal(2, 3)], axis=1, reduction="max"
    ),
    _like_onnx("scatter_nd", "ScatterND", [ROWS, np.int64([[2], [-3]]), normal(2, 20)]),
    _like_onnx("one_hot", "OneHot", [PLACES, np.int64(6), np.float32([2, 5])], axis=1),
    Case("nonzero", [MASK], [FOUND, np.int32(MASK.sum())], {"input_data_type": 2}),
    Case("compress", [ROWS, MASK[0, :15]], [ROWS.compress(MASK[0, :15], 1)], {"axis": 1}),
    Case(
        "compress",
        [PLACES, MASK[1, :6] == 0],
        [PLACES.compress(1 - MASK[1, :6])],
        {"flatten": True},
    ),
    Case("size", [ROWS], [np.int64(60)]),
    Case("trilu", [IMAGE], [np.tril(IMAGE, -1)], {"k": -1, "upper": 0}),
    # With no spread, only the mean is left. test_hip_ops.py looks at the distribution.
    Case("random_normal_like", [ROWS], [0 * ROWS + 2], {"mean": 2.0, "scale": 0.0, "seed": 1.0}),
    _causal_conv(normal(3), normal(2, 3, 3), activation="silu"),
    _causal_conv(None, normal(2, 3, 3), "past_state", channels_last=True),
    _causal_conv(None, None),
    Case("quant_matmul", [A, B], [SUMS]),
    Case(
        "quant_conv", [A.T[None], B.T[..., None]], [np.pad(SUMS.T, [(0, 0), (1, 0)])[None]], WINDOW
    ),
    Case("quantize_linear", [ROWS, EIGHTH, MIDDLE], _stored(ROWS * 8), clause="zero_point"),
    Case("dequantize_linear", [B, EIGHTH], [B * EIGHTH]),
    Case("qadd", [P, Q], _stored((P + Q) * 2.0), _factors("lhs", "rhs", "output")),
    Case("qmul", [P, Q], _stored(P * Q / 4), _factors("lhs", "rhs", "output")),
    Case("qsigmoid", [P], _stored(16 / (1 + np.exp(-P / 8))), _factors("input", "output")),
    Case(
        "qlpnormalization",
        [P],
        _stored(16.0 * P / np.linalg.norm(P, axis=1)[:, None]),
        _factors("input", "output"),
    ),
    Case("qmatmul", [P, Q], _stored(PRODUCT), _factors("A", "B", "Y")),
    Case("qgemm", [P, Q], _stored(PRODUCT), _factors("A", "B", "Y")),
    Case("qlinear_matmul", LINEAR, _stored(PRODUCT)),
    Case(
        "qlinear_conv",
        [P.T[None], *LINEAR[1:3], Q.T[..., None], *LINEAR[4:]],
        _stored(np.pad(PRODUCT.T, [(0, 0), (1, 0)])[None]),
        WINDOW,
    ),
    Case(
        "qconv",
        [P.T[None], Q.T[..., None], *LINEAR[4:6]],
        _stored(np.pad(PRODUCT.T, [(0, 0), (1, 0)])[None]),
        WINDOW
        | {
            "input_scale": float(LINEAR[1]),
            "input_zp": int(LINEAR[2]),
            "output_scale": float(LINEAR[6]),
            "output_zp": int(LINEAR[7]),
        },
    ),
    Case(
        "gather_block_quantized",
        [A, np.int64([4, 0]), normal(6, 2)],
        [((NIBBLES - np.float32(8)) * normal(6, 2)[..., None]).reshape(6, 32)[[4, 0]]],
        {"bits": 4, "block_size": 16, "gather_axis": 0, "quantize_axis": 1},
    ),
    Case(
        "dequant_bnb4",
        PACKED,
        [by_onnxruntime("MatMulBnb4", EYE, *PACKED, domain="com.microsoft", **BNB4)[0].T],
        BNB4,
        tolerance=1e-6,
    ),
    _like_onnx(
        "multi_head_attention", "MultiHeadAttention", QKV, 1, 1e-5, "com.microsoft", num_heads=2
    ),
    _like_onnx(
        "rope",
        "RotaryEmbedding",
        [QKV[0], np.int64([[2, 0, 4]]), np.cos(normal(5, 4)), np.sin(normal(5, 4))],
        tolerance=1e-6,
        domain="com.microsoft",
        interleaved=1,
        num_heads=2,
        rotary_embedding_dim=8,
    ),
    Case(
        "gqa",
        [*QKV, *LENGTHS],
        by_onnxruntime(
            "GroupQueryAttention",
            *(*QKV, None, None, LENGTHS[0], np.int32(3)),
            outputs=3,
            domain="com.microsoft",
            **HEADS,
        ),
        HEADS,
        tolerance=1e-5,
    ),
]
