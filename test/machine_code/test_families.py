"""Every family of kernels, with default configs, as machine code against onnxruntime."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper
from support.emulator.driver import EmulatedGpu

import rocfuse

TOLERANCES = {None: 2e-5, "f16": 3e-3, "bf16": 2.5e-2}
"""As shares of the largest result."""
all_types = pytest.mark.parametrize("dtype", TOLERANCES)
both_widths = pytest.mark.parametrize("dtype", [None, "f16"])


def weight(*shape, scale=1.0):
    return scale * np.random.default_rng(shape).standard_normal(shape, np.float32)


def random_input(rng, declared, symbols):
    shape = [symbols.get(extent, extent) for extent in declared.shape]
    if declared.type == "tensor(float)":
        return rng.standard_normal(shape, np.float32)
    return rng.integers(1, 50, shape).astype(declared.type.removeprefix("tensor(")[:-1])


def agree(arch, text, weights=None, dtype=None, sizes=({},), **options):
    """Runs the graph at each of `sizes`, which give its symbols values. Returns the GPU."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> graph {text}')
    for name, value in (weights or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    gpu, rng = EmulatedGpu(arch), np.random.default_rng(0)
    with rocfuse.compile(model, arch=arch, dtype=dtype, **options) as program:
        for symbols in sizes:
            inputs = {x.name: random_input(rng, x, symbols) for x in peer.get_inputs()}
            for got, wanted in zip(gpu.run(program, inputs), peer.run(None, inputs), strict=True):
                share = TOLERANCES[dtype] if wanted.dtype.kind == "f" else 0
                limit = share * np.abs(wanted).max()
                np.testing.assert_allclose(got, wanted, 0, limit, equal_nan=False, strict=True)
    return gpu


@all_types
def test_elementwise_functions(arch, dtype):
    text = """(float[29, 61] x, float[61] b) => (float[29, 61] y) {
        sum = Add(x, b)  gate = Sigmoid(sum)  gated = Mul(gate, x)  bent = Tanh(gated)
        error = Erf(x)  power = Exp(b)  ratio = Div(error, power)  y = Add(bent, ratio) }"""
    agree(arch, text, dtype=dtype)


def test_integer_division(arch):
    text = """(int32[333] a, int32[333] b, int64[333] c) => (int32[333] y, int64[333] z) {
        square = Mul(a, a)  y = Div(square, b)
        wide = Cast<to = 7>(b)  large = Mul(c, c)  z = Mod(large, wide) }"""
    agree(arch, text)


def test_gather_and_concat(arch):
    text = """(float[50, 20] table, int64[11] rows) => (float[11, 40] y) {
        found = Gather(table, rows)  negated = Neg(found)  y = Concat<axis = 1>(found, negated) }"""
    agree(arch, text)


def test_a_stray_index_is_recorded(arch):
    text = "(float[50, 20] table, int64[11] rows) => (float[11, 20] y) { y = Gather(table, rows) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> graph {text}')
    inputs = {"table": weight(50, 20), "rows": np.int64([*range(10), -(2**40)])}
    with pytest.raises(rocfuse.Error, match=f"index {-(2**40)} "):
        EmulatedGpu(arch).run(rocfuse.compile(model, arch), inputs)


@both_widths
def test_transpose(arch, dtype):
    text = """(float[2, 136, 72] x) => (float[2, 72, 136] y) {
        turned = Transpose<perm = [0, 2, 1]>(x)  y = Relu(turned) }"""
    agree(arch, text, dtype=dtype)


@both_widths
def test_reductions_of_rows_and_of_columns(arch, dtype):
    text = """(float[21, 290] x) => (float[21, 1] y, float[1, 290] z) {
        y = ReduceSum(x, across)  z = ReduceMax(x, down) }"""
    agree(arch, text, {"across": [1], "down": [0]}, dtype)


def test_a_norm_of_channels_that_lie_side_by_side(arch):
    """Its waves' totals are combined in two steps."""
    text = """(float[1, 600, 32] x) => (float[1, 600, 32] y) {
        turned = Transpose<perm = [0, 2, 1]>(x)
        normal = InstanceNormalization(turned, scale, bias)
        y = Transpose<perm = [0, 2, 1]>(normal) }"""
    agree(arch, text, {"scale": weight(32), "bias": weight(32, scale=0.5)})


def test_a_long_reduction(arch):
    text = "(float[1, 70001] x) => (float[1, 1] y) { s = Mul(x, x)  y = ReduceMean(s, across) }"
    agree(arch, text, {"across": [1]})


@all_types
def test_softmax(arch, dtype):
    agree(arch, "(float[9, 301] x) => (float[9, 301] y) { y = Softmax(x) }", dtype=dtype)


@both_widths
@pytest.mark.parametrize("width", [24, 384, 4096])
def test_layer_norm(arch, dtype, width):
    text = f"(float[5, {width}] x) => (float[5, {width}] y) {{ y = LayerNormalization(x, s, b) }}"
    agree(arch, text, {"s": weight(width), "b": weight(width)[::-1]}, dtype)


@all_types
def test_a_vector_times_a_matrix(arch, dtype):
    text = "(float[1, 520] x) => (float[1, 44] y) { y = MatMul(x, w) }"
    agree(arch, text, {"w": weight(520, 44)}, dtype)


@all_types
def test_a_product_with_an_epilogue(arch, dtype):
    text = """(float[47, 100] x, float[47, 66] residual) => (float[47, 66] y) {
        product = Gemm(x, w, b)  bent = Gelu(product)  y = Add(bent, residual) }"""
    agree(arch, text, {"w": weight(100, 66, scale=0.1), "b": weight(66)}, dtype)


def test_a_deep_product(arch):
    text = """(float[16, 2048] a, float[2048, 32] b) => (float[16, 32] y) {
        product = MatMul(a, b)  y = Relu(product) }"""
    agree(arch, text, dtype="f16")


@all_types
def test_padded_convolutions(arch, dtype):
    text = """(float[1, 16, 11, 9] x) => (float[1, 24, 6, 5] y) {
        first = Conv<pads = [1, 1, 1, 1]>(x, w, b)  bent = Relu(first)
        y = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(bent, v) }"""
    filters = {"w": weight(32, 16, 3, 3, scale=0.1), "v": weight(24, 32, 3, 3, scale=0.1)}
    agree(arch, text, filters | {"b": weight(32)}, dtype)


def test_a_transposed_convolution_whose_phases_differ_in_taps(arch):
    text = """(float[1, 64, 4, 3] x) => (float[1, 16, 7, 5] y) {
        y = ConvTranspose<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w) }"""
    agree(arch, text, {"w": weight(64, 16, 3, 3, scale=0.1)}, "f16")


def test_a_depthwise_convolution_and_a_pool(arch):
    text = """(float[1, 16, 10, 12] x) => (float[1, 16, 5, 6] y) {
        blurred = Conv<pads = [1, 1, 1, 1], group = 16>(x, w)
        y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(blurred) }"""
    agree(arch, text, {"w": weight(16, 1, 3, 3)}, "f16")


def test_a_depthwise_convolution_with_its_norm(arch):
    text = """(float[1, 3, 5, 24] x) => (float[1, 3, 5, 24] y) {
        image = Transpose<perm = [0, 3, 1, 2]>(x)
        blurred = Conv<pads = [1, 1, 1, 1], group = 24>(image, w)
        pixels = Transpose<perm = [0, 2, 3, 1]>(blurred)
        y = LayerNormalization(pixels, scale) }"""
    agree(arch, text, {"w": weight(24, 1, 3, 3), "scale": weight(24)}, "f16")


def attention(queries, keys, causal):
    """Each shape is heads, positions and head size."""
    q, kv = (f"float[1, {', '.join(map(str, shape))}]" for shape in (queries, keys))
    return (
        f"({q} q, {kv} k, {kv} v) => ({q} y) {{ y = Attention<is_causal = {causal:d}>(q, k, v) }}"
    )


@all_types
def test_causal_attention(arch, dtype):
    agree(arch, attention((2, 75, 64), (2, 75, 64), causal=True), dtype=dtype)


@pytest.mark.parametrize("size", [128, 192])
def test_attention_with_large_heads(arch, size):
    agree(arch, attention((1, 130, size), (1, 200, size), causal=False), dtype="f16")


def test_one_query_against_many_keys(arch):
    agree(arch, attention((4, 1, 128), (1, 1100, 128), causal=False), dtype="f16")


@pytest.mark.parametrize(
    ("hidden", "path", "dtype"),
    [(32, "fused", None), (32, "fused", "f16"), (256, "fused", None), (32, "per-step", None)],
)
def test_lstm(arch, hidden, path, dtype):
    text = f"""(float[3, 2, 16] x) => (float[3, 2, 2, {hidden}] y) {{
        y = LSTM<hidden_size = {hidden}, direction = "bidirectional">(x, w, r, b) }}"""
    weights = {
        "w": weight(2, 4 * hidden, 16, scale=0.2),
        "r": weight(2, 4 * hidden, hidden, scale=hidden**-0.5),
        "b": weight(2, 8 * hidden, scale=0.2),
    }
    gpu = agree(arch, text, weights, dtype, recurrence=path)
    assert any(launch.cooperative for launch in gpu.launches) == (hidden == 256)


def test_a_layer_with_open_extents(arch):
    text = """(float[b, s, 64] x) => (float[b, s, 48] y) {
        normal = LayerNormalization(x, scale)  scores = MatMul(normal, w)  y = Softmax(scores) }"""
    weights = {"scale": weight(64), "w": weight(64, 48, scale=0.1)}
    agree(arch, text, weights, "f16", [{"b": 1, "s": 1}, {"b": 3, "s": 25}])


def test_a_product_of_open_depth(arch):
    text = "(float[33, k] a, float[k, 40] b) => (float[33, 40] y) { y = MatMul(a, b) }"
    agree(arch, text, dtype="f16", sizes=[{"k": 1}, {"k": 141}])


def test_attention_of_open_length(arch):
    text = attention((2, "s", 32), (2, "s", 32), causal=True)
    agree(arch, text, dtype="f16", sizes=[{"s": 5}, {"s": 83}])


def test_a_convolution_of_open_extents(arch):
    text = "(float[n, 8, h, w] x) => (float[n, 16, h, w] y) { y = Conv<pads = [1, 1, 1, 1]>(x, f) }"
    agree(arch, text, {"f": weight(16, 8, 3, 3, scale=0.1)}, "f16", [{"n": 2, "h": 7, "w": 6}])


def test_a_sort_a_scan_and_a_scatter(arch):
    text = """(float[2, 2500] x, int64[40, 1] at, float[40] new, float[50] old)
        => (float[2, 5] top, int64[2, 5] places, float[2, 2500] sums, float[50] y) {
        top, places = TopK(x, k)  sums = CumSum(x, axis)
        y = ScatterND<reduction = "add">(old, at, new) }"""
    agree(arch, text, {"k": [5], "axis": 1})


def test_non_maximum_suppression(arch):
    text = """(float[1, 300, 4] boxes, float[1, 1, 300] scores) => (int64[n, 3] y) {
        y = NonMaxSuppression(boxes, scores, most, overlap) }"""
    agree(arch, text, {"most": [300], "overlap": np.float32([0.02])})
