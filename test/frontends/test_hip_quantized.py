"""hip-ep's quantised ops, against the same arithmetic in NumPy."""

import numpy as np
import pytest
from support.onnx_models import function_of, op_names
from support.quantized import assert_within_one_step, integers, scales

import rocfuse
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.embedding import ExpandQuantized, Simplify, parse
from rocfuse.types.datatypes import TensorType

A, B, WIDE = integers(np.uint8, 6, 40), integers(np.int8, 40, 4), integers(np.uint16, 6, 40)
S, Z, BIAS = scales(4, around=1e-3), np.int8([1, -2, 0, 3]), np.int32([900, -700, 0, 5000])
HALF, TENTH, MIDDLE = np.float32(0.5), np.float32(0.1), np.uint8(120)
PER_COLUMN = (A - 120.0) * 0.5 @ ((B - Z.astype(float)) * S)
LEFT = {"A_scale": 0.5, "A_zero_point": 120, "Y_scale": 0.1, "Y_zero_point": 120}
UNARY = {"input_scale": 1e-4, "input_zp": 30000, "output_scale": 2e-5, "output_zp": 100}
BINARY = {"lhs_scale": 0.5, "lhs_zp": 120, "rhs_scale": 0.1, "rhs_zp": 3, "output_scale": 2.0}
IMAGE = {"input_scale": 0.5, "input_zp": 120, "output_scale": 0.1, "output_zp": 120}
REAL = (WIDE - 30000.0) * 1e-4


def text(name, inputs, result, attributes, clause=None):
    """A clause is its keyword, and how many of the last inputs it holds."""
    keyword, count = clause or ("", 0)
    names = [f"%x{n}" for n in range(len(inputs))]
    types = [str(TensorType.of(np.asarray(x))) for x in inputs]
    cut, y = len(inputs) - count, TensorType.of(result)
    lists = [
        f"{', '.join(names[s])} : {', '.join(types[s])}" for s in (slice(cut), slice(cut, None))
    ]
    spelled = (
        k if v is True else f"{k} = {v:e} : f32" if isinstance(v, float) else f"{k} = {v}"
        for k, v in attributes.items()
    )
    arguments = ", ".join(map("{}: {}".format, names, types))
    return f"""func.func @main_graph(%c: !hip.context, {arguments}) -> {y} {{
      %e = tensor.empty() : {y}
      %y = hip.{name}(%c) ins({lists[0]}) {f"{keyword}({lists[1]})" if clause else ""}
           outs(%e : {y}) {{{", ".join(spelled)}}} : {y}
      return %y : {y} }}"""


def stored(y, zero, dtype=np.uint8):
    return np.clip(np.rint(y) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


WINDOW = {"kernel_shape": [1], "strides": [1], "dilations": [1], "pads": [1, 0], "group": 1}
PADDED = np.pad(PER_COLUMN, [(1, 0), (0, 0)]) + BIAS * 0.5 * S
CASES = {
    "quantize_linear": (
        [REAL.astype(np.float32), TENTH, MIDDLE],
        stored(REAL * 10, 120),
        {},
        ("zero_point", 1),
    ),
    "qadd": ([A, A[0]], stored(((A - 120.0) * 0.5 + (A[0] - 3.0) * 0.1) / 2, 0), BINARY),
    "qmul": ([A, A[0]], stored((A - 120.0) * 0.5 * (A[0] - 3.0) * 0.1 / 2, 0), BINARY),
    "qsigmoid": ([WIDE], stored(5e4 / (1 + np.exp(-REAL)), 100, np.uint16), UNARY),
    "qlpnormalization": (
        [WIDE],
        stored(5e4 * REAL / np.linalg.norm(REAL, axis=0), 100, np.uint16),
        {**UNARY, "axis": 0},
    ),
    "qmatmul": ([A, B, S, Z], stored(PER_COLUMN * 10, 120), {**LEFT, "B_quant_axis": 1}),
    "qgemm": (
        [A, B.T, BIAS],
        stored(((A - 120.0) @ (B + 2.0) * 1e-3 + BIAS * 1e-3) * 10, 120),
        {**LEFT, "B_scale": 1e-3, "B_zero_point": -2, "C_scale": 1e-3, "alpha": 2.0, "transB": 1},
    ),
    "qlinear_matmul": ([A, HALF, MIDDLE, B, S, Z, TENTH, MIDDLE], stored(PER_COLUMN * 10, 120), {}),
    "qlinear_conv": (
        [A.T[None], HALF, MIDDLE, B.T[..., None], S, Z, TENTH, MIDDLE, BIAS],
        stored(PADDED.T[None] * 10, 120),
        WINDOW,
    ),
    "qconv": (
        [A.T[None], B.T[..., None], S, Z, np.float32(BIAS * 0.5 * S)],
        stored(PADDED.T[None] * 10, 120),
        WINDOW | IMAGE,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_op_gives_what_it_defines_and_multiplies_integers(name):
    inputs, expected, *_ = CASES[name]
    module = parse(text(name, *CASES[name]))
    assert_within_one_step(evaluate(function_of(module), inputs)[0], expected)
    ExpandQuantized().run(module)
    Simplify().run(module)
    assert_within_one_step(evaluate(function_of(module), inputs)[0], expected)
    assert not {"hip.matmul", "hip.gemm", "hip.conv"} & set(op_names(module))


def in_pairs(x):
    """The rest of the tensor is noise, which no op may read."""
    nibbles = np.append(x.ravel(), [0] * (x.size % 2)).astype(int) & 15
    held = np.full(x.size, 0x5A, np.uint8)
    held[: len(nibbles) // 2] = nibbles[::2] | nibbles[1::2] << 4
    return held.view(x.dtype).reshape(x.shape)


def packed_case(name, dtype, x=A):
    """Both the weights and their zero points end in half a byte."""
    w, zeros = integers(dtype, 39, 5) >> 4, integers(dtype, 5) >> 4
    s, x = scales(5, around=0.02), x[:, :39]
    real = (w - zeros.astype(np.float32)) * s
    y, marked = stored((x - 120.0) * 0.5 @ real * 10, 120, x.dtype), {"packed_int4": True}
    factors, turned = [s, in_pairs(zeros)], in_pairs(w.T)
    return {
        "dequantize_linear": ([in_pairs(w), *factors], real, marked, ("zero_point", 1)),
        "qmatmul": ([x, in_pairs(w), *factors], y, LEFT | marked),
        "qgemm": (
            [x, turned, *factors],
            y,
            LEFT | {"transB": 1, "B_bits": 4},
            ("b_per_channel", 2),
        ),
        "qconv": (
            [x.T[None], turned[..., None], *factors],
            y.T[None],
            {**WINDOW, "pads": [0, 0], **IMAGE, **marked},
        ),
    }[name]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("name", ["dequantize_linear", "qmatmul", "qgemm", "qconv"])
def test_weights_of_four_bits_fill_the_first_half_of_their_bytes(name, dtype):
    inputs, expected, *_ = case = packed_case(name, dtype)
    ExpandQuantized().run(module := parse(text(name, *case)))
    Simplify().run(module)
    [actual] = evaluate(function_of(module), inputs)
    compare = (
        np.testing.assert_array_equal if name == "dequantize_linear" else assert_within_one_step
    )
    compare(actual, expected)


@pytest.mark.parametrize(("dtype", "least"), [(np.int8, -8), (np.uint8, 0)])
def test_quantising_to_four_bits(dtype, least):
    x = np.linspace(-2, 2, 21, dtype=np.float32).reshape(3, 7)
    expected = in_pairs(np.clip(np.rint(x / TENTH) + 3, least, least + 15).astype(dtype))
    inputs = [x, TENTH, in_pairs(np.array(3, dtype))]
    source = text("quantize_linear", inputs, expected, {"packed_int4": True}, ("zero_point", 1))
    module = parse(source)
    [actual] = evaluate(function_of(module), inputs)
    np.testing.assert_array_equal(actual.ravel(), [*expected.flat[:11], *[0] * 10])


def test_a_constant_of_four_bits_has_half_of_its_bytes_in_the_file_and_on_the_gpu(tmp_path):
    (x, w, *factors), expected, _ = case = packed_case("qmatmul", np.int8, A.astype(np.uint16))
    (tmp_path / "w.bin").write_bytes(w.tobytes()[:98])
    constant = '%x1 = hip.constant {location = "w.bin", offset = 0, size = 98} : tensor<39x5xi8>'
    source = text("qmatmul", *case).replace(" %x1: tensor<39x5xi8>,", "")
    source = source.replace("%e =", f"{constant}\n%e =")
    (path := tmp_path / "model.mlir").write_text(source)
    program = rocfuse.compile(path, "gfx1151")
    assert_within_one_step(program.run([x, *factors], device="sim")[0], expected)
    assert [x["bytes"] for x in program.report()["buffers"].values() if x["role"] == "weight"] == [
        98
    ]
    ExpandQuantized().run(module := parse(source))
    assert "size = 98 : i64} : () -> tensor<98xi8>" in str(module)

    path.write_text(source.replace(", packed_int4", ""))
    with pytest.raises(rocfuse.Error, match="whole bytes for input 1, but that constant has half"):
        rocfuse.compile(path, "gfx1151")


def test_dequantising_in_blocks_with_an_open_batch():
    inputs = [B, scales(40, 2)]
    expected = B * inputs[1].repeat(3, 1)[:, :4]
    source = text("dequantize_linear", inputs, expected, {"block_size": 3})
    source = source.replace("40x", "?x").replace(
        "%e = tensor.empty()",
        "%i = arith.constant 0 : index\n%n = tensor.dim %x0, %i : tensor<?x4xi8>\n"
        "%e = tensor.empty(%n)",
    )
    [y] = rocfuse.compile(source).run(inputs, device="sim")
    np.testing.assert_array_equal(y, expected, strict=True)


@pytest.mark.parametrize(
    ("inputs", "changes", "complaint"),
    [
        ([A, B, S[:3], Z], {}, "needs one scale, or 4 for axis -1"),
        ([A, B], {"A_zero_point": 300}, "has A_zero_point = 300, which is no ui8"),
        ([A, B], {"B_bits": 4}, "has the unknown attribute 'B_bits'"),
        ([A, B.astype(np.int16)], {"packed_int4": True}, "needs bytes to hold its 4-bit integers"),
        ([A, B, S], {}, "has 3 input"),
    ],
)
def test_what_does_not_fit_is_refused(inputs, changes, complaint):
    with pytest.raises(rocfuse.Error, match=f"'hip.qmatmul' op {complaint}"):
        rocfuse.compile(text("qmatmul", inputs, CASES["qmatmul"][1], LEFT | changes))
