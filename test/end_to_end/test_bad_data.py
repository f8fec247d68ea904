"""What the source framework treats as an error in data is one here, and nothing else is."""

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import numpy_helper
from support.onnx_models import on_onnxruntime

import rocfuse
from rocfuse import Error
from rocfuse.tools.main import main

pytestmark = pytest.mark.sweep


def model(text, **initializers):
    header = '<ir_version: 10, opset_import: ["" : 24, "com.microsoft" : 1]> g '
    proto = onnx.parser.parse_model(header + text)
    arrays = (numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items())
    proto.graph.initializer.extend(arrays)
    return proto


def feed(program, **given):
    """Floats count up, and integers are 1 unless they are given."""

    def array(name, type):
        if name in given:
            return np.array(given[name], type.dtype.numpy)
        values = np.arange(type.size) % 7 / 4 if type.dtype.is_float else np.ones(type.size)
        return values.reshape(type.shape).astype(type.dtype.numpy)

    return {name: array(name, type) for name, type in program.inputs.items()}


def assert_like_onnxruntime(proto, program, inputs):
    for got, wanted in zip(program.run(inputs, "sim"), on_onnxruntime(proto, inputs)):
        assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


# The graph, values of `i` at the ends of its range, and bad ones with their complaints.
# fmt: off
CASES = {
    "Gather": (
        "(float[3] x, int64[2] i) => (float[] y) {[n] y = Gather(x, i)}",
        [2, -3], {(0, 3): "index 3 is out of range for an axis of 3", (-4, 0): "index -4 ",
                  (0, -2**63): f"index {-2**63} "}),
    "Gather from one row": (
        "(float[1,3] x, int64[9] i) => (float[] y) {[n] y = Gather(x, i)}",
        [0, -1, 0] * 3, {(0,) * 8 + (1,): "index 1 "}),
    "GatherElements": (
        "(float[1,3] x, int32[1,2] i) => (float[] y) {[n] y = GatherElements<axis=1>(x, i)}",
        [[2, -3]], {((0, 3),): "index 3 "}),
    "GatherND": (
        "(float[2,3] x, int64[1,2] i) => (float[] y) {[n] y = GatherND(x, i)}",
        [[-2, 2]], {((2, 0),): "index 2 is out of range for axes of 2x3", ((0, 3),): "index 3 "}),
    "ScatterND": (
        "(float[2,3] x, int64[1,2] i, float[1] u) => (float[] y) {[n] y = ScatterND(x, i, u)}",
        [[-2, 2]], {((0, 4),): "index 4 is outside -3 to 2", ((2, -1),): "index 2 "}),
    "ScatterElements": (
        """(float[3,2] x, int64[2,1] i, float[2,1] u) => (float[] y)
        {[n] y = ScatterElements<reduction="add">(x, i, u)}""",
        [[2], [-3]], {((0,), (-4,)): "index -4 "}),
    "TensorScatter": (
        "(float[1,5,2] x, float[1,2,2] u, int64[1] i) => (float[] y) {[n] y=TensorScatter(x,u,i)}",
        [3], {(4,): "write index 4 is outside 0 to 3", (-1,): "write index -1 "}),
    "ReverseSequence": (
        "(float[1,2] x, int64[2] i) => (float[] y) {[n] y = ReverseSequence(x, i)}",
        [1, 1], {(1, 2): "sequence length 2 is outside 0 to 1", (-1, 1): "length -1 "}),
    "GRU": (
        """(float[2,3,2] x, float[1,6,2] w, int32[3] i) => (float[] y)
        {[n] y = GRU<hidden_size=2>(x, w, w, , i)}""",
        [2, 0, 1], {(1, 1, 3): "sequence length 3 is outside 0 to 2", (-1, 1, 1): "length -1 "}),
    "loss": (
        """(float[2,3] x, int64[2] i) => (float[] y)
        {[n] y = SoftmaxCrossEntropyLoss<ignore_index=-100>(x, i)}""",
        [2, -100], {(0, -1): "index -1 ", (3, -100): "index 3 "}),
    "Attention": (
        """(float[1,1,2,8] q, float[1,1,4,8] k, int64[1] i) => (float[] y)
        {[n] y = Attention(q, k, k, , , , i)}""",
        [4], {(5,): "nonpad_kv_seqlen 5 is outside 0 to 4"}),
    "GroupQueryAttention": (
        """(float[1,1,8] q, float[1,1,5,8] p, int32[1] i) => (float[] y) {
          t = Constant<value=int32 {5}>()
          [n] y, k, v = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(
            q, q, q, p, p, i, t)}""",
        [4], {(5,): "seqlens_k 5 is outside -1 to 4"}),
    "Div": (
        "(int32[5] a, int32[5] i) => (int32[] y) {[n] y = Div(a, i)}",
        [1, -1, 2, 3, 4], {(1, 1, 1, 1, 0): "an integer is divided by zero"}),
    "Mod": (
        "(uint8[2,3] a, uint8 i) => (uint8[] y) {[n] y = Mod(a, i)}",
        255, {0: "divided by zero"}),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_bad_data_is_an_error_that_names_its_node(name):
    text, good, bad = CASES[name]
    program = rocfuse.compile(proto := model(text), "gfx942")
    for values, complaint in bad.items():
        with pytest.raises(Error, match=f"^n: error: .*{complaint}"):
            program.run(feed(program, i=values), "sim")
    assert_like_onnxruntime(proto, program, feed(program, i=good))


FUSED = {
    "a pad": "q = Div(a, i) p = Constant<value_ints=[2, 1, 1, 3]>() y = Pad(q, p)",
    "a concat": "q = Div(a, i) y = Concat<axis=1>(a, q, a)",
    "a transpose": "q = Div(a, i) y = Transpose(q)",
    "a reduction": "q = Div(a, i) r = Constant<value_ints=[1]>() y = ReduceMax(q, r)",
    "a prologue": "q = Div(a, i) f = Cast<to=1>(q) m = MatMul(f, w) y = Cast<to=6>(m)",
    "an epilogue": "f = Cast<to=1>(i) m = MatMul(f, w) d = Cast<to=6>(m) y = Div(a, d)",
}


@pytest.mark.parametrize("name", FUSED)
def test_lanes_past_a_ragged_edge_record_nothing(name):
    """They load zeros, by which they then divide."""
    text = f"(int32[37,45] a, int32[37,45] i) => (int32[] y) {{{FUSED[name]}}}"
    proto = model(text, w=np.eye(45, dtype=np.float32))
    program = rocfuse.compile(proto, "gfx942")
    assert len(program.manifest.launches) == 1
    assert_like_onnxruntime(proto, program, inputs := feed(program))
    inputs["i"][-1, -1] = 0
    with pytest.raises(Error, match=r"Div:.: error: an integer is divided by zero"):
        program.run(inputs, "sim")


def test_only_the_taken_branch_of_an_if_is_checked():
    proto = model(
        """(bool c, float[3] x, int64[2] i, int64[2] d) => (float[] y) {
          y = If(c) <
            then_branch = t () => (float[] a) {[first] g = Gather(x, i) a = Softmax(g)},
            else_branch = e () => (float[] b) {
              [second] q = Div(i, d) k = Constant<value_ints=[0, 7]>()
              [constant] s = Gather(x, k) f = Cast<to=1>(q) b = Add(f, s)}>}"""
    )
    program = rocfuse.compile(proto, "gfx942")
    assert_like_onnxruntime(proto, program, feed(program, c=True, d=[0, 0]))
    for taken, node in ((True, "first"), (False, "constant")):
        with pytest.raises(Error, match=f"^{node}: error"):
            program.run(feed(program, c=taken, i=[3, 0]), "sim")


def test_what_a_select_discards_is_not_checked():
    """The condition comes last, so it has to be moved ahead of the gather."""
    program = rocfuse.compile(
        model(
            """(float[3,4] x, int64[2] i) => (float[] y) {
              [n] g = Gather(x, i) r = Neg(g) z = Constant<value_int=-9>() p = Equal(i, z)
              a = Constant<value_ints=[1]>() c = Unsqueeze(p, a) o = Constant<value_float=5.0>()
              y = Where(c, o, r)}"""
        ),
        "gfx942",
    )
    inputs = feed(program, i=[-9, 2])
    assert_array_equal(program.run(inputs, "sim")[0], [[5] * 4, -inputs["x"][2]])
    with pytest.raises(Error, match="n: error: index -8 "):
        program.run(feed(program, i=[-9, -8]), "sim")


@pytest.mark.parametrize(
    ("node", "constant", "complaint"),
    [
        ("GatherND(x, k)", [[7], [0]], "n: error: index 7 is out of range"),
        ("Div(x, k)", [1, 0, 1], "n: error: an integer is divided by zero"),
        ("Mod(k, k)", [0], "n: error: an integer is divided by zero"),
        ("ScatterND(x, k, u)", [[3]], "outside an axis of 3"),
    ],
)
def test_a_bad_constant_is_an_error_when_compiling(node, constant, complaint):
    text = f"(int64[3] x, int64[1] u) => (int64[] y) {{[n] y = {node}}}"
    with pytest.raises(Error, match=complaint):
        rocfuse.compile(model(text, k=constant), "gfx942")


def test_a_model_whose_indices_and_divisors_are_known_pays_nothing():
    text = """(int64[3] x) => (int64[] y) {
      g = Gather(x, k) q = Div(g, k) o = Constant<value_ints=[1]>() y, at = TopK(q, o)}"""
    manifest = rocfuse.compile(model(text, k=[2, -3, 1]), "gfx942").manifest
    assert manifest.checks is None
    assert not any(launch.scratch for launch in manifest.launches)


def test_equal_kernels_keep_their_own_names_at_any_extent_and_in_a_file(tmp_path):
    text = """(float[n] x, int64[n] i, int64[n] j) => (float[] y) {
      [first] a = Gather(x, i) s = Softmax(a) [second] b = Gather(s, j) y = Softmax(b)}"""
    rocfuse.compile(model(text), "gfx942", symbols={"n": (9, 16, 64)}).save(tmp_path / "p.rocfuse")
    program = rocfuse.load(tmp_path / "p.rocfuse")
    one, other = program.manifest.launches
    assert one.kernel == other.kernel
    x, good = np.zeros(11, np.float32), np.full(11, 10)
    assert_allclose(program.run([x, good, good], "sim")[0], 1 / 11, rtol=1e-6)
    for indices, node in (([good + 1, good + 1], "first"), ([good, good + 1], "second")):
        with pytest.raises(Error, match=f"^{node}: error: index 11 .* an axis of n elements"):
            program.run([x, *indices], "sim")


def test_the_command_makes_up_integers_that_suit_but_reports_given_ones(tmp_path, capfd):
    onnx.save(model(CASES["Gather"][0]), path := tmp_path / "m.onnx")
    np.save(tmp_path / "i.npy", [0, 3])
    command = ["run", str(path), "--device", "sim", "--random"]
    assert main(command) == 0
    assert "random integers do not suit n, so they are all 1" in capfd.readouterr().err
    assert main([*command, "--input", f"i={tmp_path / 'i.npy'}"]) == 1
    assert "n: error: index 3 " in capfd.readouterr().err
