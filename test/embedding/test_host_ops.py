"""A host's own pointwise ops, from the row to the kernel."""

import ml_dtypes
import numpy as np
import pytest
from support.checked import checked

import rocfuse
from rocfuse.checking.check import check
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.dialects import dispatch
from rocfuse.embedding import ConvertPointwise, Fuse, HipFuseRocmlir, Pointwise, parse, to_text
from rocfuse.types.datatypes import TensorType

pytestmark = pytest.mark.sweep

X = np.array([-3, -0.5, 0, 0.25, 2, 7], np.float32)
MISH = Pointwise("acme.op", "x", "x * tanh(softplus(x))")
OPEN = "tensor<?x3xf32>"


def text(inputs, result, attributes=""):
    types = [str(TensorType.of(x)) if isinstance(x, np.ndarray) else x for x in (*inputs, result)]
    names = [f"%x{n}" for n in range(len(inputs))]
    return f"""func.func @f({", ".join(map("{}: {}".format, names, types))}) -> {types[-1]} {{
      %y = "acme.op"({", ".join(names)}) {attributes} : ({", ".join(types[:-1])}) -> {types[-1]}
      return %y : {types[-1]}
    }}"""


def converted(row, source):
    module = parse(source, filename="host.mlir")
    ConvertPointwise([row]).run(module)
    return module


def reference(row, inputs, result, attributes=""):
    module = parse(to_text(converted(row, text(inputs, result, attributes))))
    return evaluate(dispatch.functions_in(module.operation)[0], inputs)[0]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("2 - x / 4 + -x", 2 - X / 4 - X),
        ("x ** 2 + 2 ** x", X**2 + 2**X),
        ("x * sqrt(2 / pi) * (1 / 2)", X * np.sqrt(2 / np.pi) / 2),
        ("1 if x > 0 else -inf", np.where(X > 0, 1, -np.inf)),
        ("(x >= 0) & (x != 2) | ~(x <= 2)", (X >= 0) & (X != 2) | (X > 2)),
        ("x == 2", X == 2),
        ("\n    y = min(max(x + 3, 0), 6)\n    x = x * y\n    x / 6\n", X * (X + 3).clip(0, 6) / 6),
        ("leaky_relu(x, alpha=1 / 4)", np.where(X < 0, X / 4, X)),
        ("mod(x, 2, fmod=1)", np.fmod(X, 2)),
        ("x + 1 / 0", X + np.inf),
        ("x", X),
    ],
)
def test_what_a_formula_means(formula, expected):
    expected = expected if expected.dtype == bool else expected.astype(np.float32)
    found = reference(Pointwise("acme.op", "x", formula), [X], expected)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("attributes", "a", "b"),
    [
        ("{a = 2.5 : f32}", 2.5, 1),
        ("<{a = -3 : i32, b = true}>", -3, 1),
        ('{a = 0x7F800000 : f32, b = 0x7FC00000 : f32, acme.note = "kept or not"}', np.inf, np.nan),
    ],
)
def test_attributes_and_their_defaults(attributes, a, b):
    row = Pointwise("acme.op", "inf", "inf + a if inf < 0 else b", {"a": None, "b": 1})
    np.testing.assert_array_equal(reference(row, [X], X, attributes), np.where(X < 0, X + a, b))


def test_integers_stay_exact_and_wrap():
    x = np.array([2**62 + 1, -7], np.int64)
    row = Pointwise("acme.op", "x", f"bit_xor(x * 3, {2**60 + 1}) / 2")
    wrapped = x * 3 ^ 2**60 + 1
    assert reference(row, [x], x).tolist() == (np.sign(wrapped) * (abs(wrapped) // 2)).tolist()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_kernel_broadcasts_and_rounds_once(dtype):
    row = Pointwise("acme.op", "keep x y", "x + y - x if keep else 0")
    keep, x, y = np.array([True, False]), np.full((3, 1), 4096, dtype), np.ones((), dtype)
    expected = np.array([[1, 0]] * 3, dtype)
    program = checked(text([keep, x, y], expected), "gfx1151", ops=[row])
    np.testing.assert_array_equal(program.run([keep, x, y], device="sim")[0], expected)


def test_a_saved_program_can_be_checked_without_the_row(tmp_path):
    rocfuse.compile(text([X], X), ops=[MISH]).save(tmp_path / "mish.rocfuse")
    program = rocfuse.load(tmp_path / "mish.rocfuse")
    assert [(result.passed, result.unconstrained) for result in check(program)] == [(True, 0)]
    expected = X * np.tanh(np.log1p(np.exp(X)))
    np.testing.assert_allclose(program.run([X], device="sim")[0], expected, rtol=1e-5)


def test_the_cache_tells_rows_of_one_name_apart(cache_folder):
    for factor in (2, 3, 2):
        program = rocfuse.compile(text([X], X), ops=[Pointwise("acme.op", "x", f"x * {factor}")])
        np.testing.assert_array_equal(program.run([X], device="sim")[0], X * factor)
    with pytest.raises(rocfuse.Error, match=r"'acme\.op' op is not supported"):
        rocfuse.compile(text([X], X))


def test_an_op_in_destination_style_joins_a_chain_and_keeps_its_location():
    module = converted(
        MISH,
        """func.func @main_graph(%c: !hip.context, %x: tensor<8xf16>) -> tensor<8xf16> {
          %e = tensor.empty() : tensor<8xf16>
          %a = hip.neg(%c) ins(%x : tensor<8xf16>) outs(%e : tensor<8xf16>) : tensor<8xf16>
          %y = "acme.op"(%c, %a, %e)
              : (!hip.context, tensor<8xf16>, tensor<8xf16>) -> tensor<8xf16> loc("here")
          return %y : tensor<8xf16>
        }""",
    )
    HipFuseRocmlir().run(module)
    [kernel] = dispatch.kernels_in(module.operation)
    *_, formula, _ = kernel.regions[0].blocks[0].operations
    assert "hip.neg" in str(kernel)
    assert (formula.attributes["origin"].value, str(formula.location)) == ("acme.op", 'loc("here")')


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (text(["tensor<*xf32>"], "tensor<*xf32>"), r"works on tensor<\*xf32>"),
        (text([OPEN], OPEN, "{fast}"), "has the attribute 'fast', which its row does not"),
        (text(["f32"], "f32"), "works on f32"),
        (text([X], X, "{fast}"), "has the attribute 'fast', which its row does not"),
    ],
)
def test_what_the_row_does_not_cover_is_left_by_the_pass_and_refused_by_compile(source, reason):
    assert str(converted(MISH, source)) == str(parse(source))
    with pytest.raises(rocfuse.Error, match=rf"'acme\.op' op {reason}"):
        rocfuse.compile(source, ops=[MISH])


SHIFT = Pointwise("acme.op", "a b", "a + 2 * b")
AMONG_OTHERS = """
func.func @f(%a: tensor<?x3xf32>, %b: tensor<?x1xf32>) -> tensor<?x3xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %b, %c0 : tensor<?x1xf32>
  %out = tensor.empty(%n) : tensor<?x3xf32>
  %y = "acme.op"(%a, %b, %out)
      : (tensor<?x3xf32>, tensor<?x1xf32>, tensor<?x3xf32>) -> tensor<?x3xf32>
  %z = tosa.abs %y : (tensor<?x3xf32>) -> tensor<?x3xf32>
  return %z : tensor<?x3xf32>
}
"""


def test_open_extents_become_symbols():
    program = rocfuse.compile(AMONG_OTHERS, ops=[SHIFT], symbols={"input0.0": (1, 2, 9)})
    assert list(program.symbols) == ["input0.0"]
    for rows in (1, 2):
        a, b = X.reshape(2, 3)[:rows], X[:rows, None]
        np.testing.assert_array_equal(program.run([a, b], device="sim")[0], abs(a + 2 * b))


def test_only_the_destination_may_have_an_open_extent():
    source = text(["tensor<1x3xf32>", OPEN], OPEN)
    assert "input1.0" in str(converted(MISH, source)).split("rocfuse.formula")[1].split("->")[1]


def test_the_pass_names_extents_unless_it_is_told_not_to():
    module = converted(SHIFT, AMONG_OTHERS)
    Fuse().run(module)
    assert len(dispatch.kernels_in(module.operation)) == 1 and "tosa." not in str(module)
    ConvertPointwise([SHIFT], name_extents=False).run(kept := parse(AMONG_OTHERS))
    assert str(kept) == str(parse(AMONG_OTHERS))


def test_an_open_op_stays_if_another_extent_cannot_be_named():
    source = AMONG_OTHERS.replace("tosa.abs %y", '"acme.filter"(%y)')
    assert str(converted(SHIFT, source)) == str(parse(source))
    with pytest.raises(rocfuse.Error, match=r"'acme\.filter' op is not supported"):
        rocfuse.compile(source, ops=[SHIFT])


INTEGERS = X.astype(np.int8)
HALVES = X.astype(np.float16)


@pytest.mark.parametrize(
    ("formula", "a", "b", "expected"),
    [
        ("i8(round(a * 50) + f32(b))", X, INTEGERS, np.int8([-128, -25, 0, 12, 102, 127])),
        ("f16(f32(i32(b) - 1000) * 0.5) + a", HALVES, INTEGERS, HALVES + INTEGERS / 2 - 500),
        ("a + b", HALVES, X, 2 * X),
        ("f32(a) + f32(f16(b + 4096))", HALVES, X, X + (X + 4096).astype(np.float16)),
        ("ui8(b + 1) if a > 0.1 else 200", X, INTEGERS, np.uint8([200, 200, 200, 1, 3, 8])),
        ("i64(2**40) + i64(b) + i64(a < 0)", X, INTEGERS, INTEGERS + (X < 0) + np.int64(2**40)),
    ],
)
def test_a_formula_casts_and_mixes_types(formula, a, b, expected):
    expected = expected.astype(np.float16) if formula.startswith("f16") else expected
    found = reference(Pointwise("acme.op", "a b", formula), [a, b], expected)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_a_host_s_quantisation_keeps_its_scale_in_f32():
    row, scale = Pointwise("acme.op", "x s", "i8(round(x / s))"), np.float32([3e-9])
    source = text([X, scale], INTEGERS).replace(
        '%y = "acme.op"(%x0,',
        '%t = tosa.abs %x0 : (tensor<6xf32>) -> tensor<6xf32>\n%y = "acme.op"(%t,',
    )
    program = rocfuse.compile(source, ops=[row], dtype="f16")
    [y] = program.run([X * 4 * scale, scale], device="sim")
    np.testing.assert_array_equal(y, abs(X * 4).astype(np.int8), strict=True)


@pytest.mark.parametrize(
    ("formula", "source", "complaint"),
    [
        ("x", text([X, X, X], X), "has 3 operand"),
        ("x", text([X, X[:1]], X), "has a destination of tensor<1xf32>"),
        ("x", text([X], X[:2]), "broadcast"),
        ("x < 0", text([X], X), "its formula gives tensor<6xi1>"),
        ("x + k", text([X], X), "needs the attribute 'k'"),
        ("x + k", text([X], X, '{k = "one"}'), "needs a number for 'k'"),
        ("exp(x)", text([INTEGERS], INTEGERS), "calls 'exp', which does not take i8"),
        ("x * 0.5", text([INTEGERS], INTEGERS), "has the number 0.5, which is no i8"),
        ("x + 128", text([INTEGERS], INTEGERS), "has the number 128"),
        ("x + (x < 0)", text([X], X), "calls 'add', which"),
        ("x + i8(x)", text([X], X), "calls 'add', which"),
        ("i8(x, to=1)", text([X], X), "calls 'i8', which takes no attributes"),
        ("exp(x, x)", text([X], X), "gives 'exp' 2 input"),
        ("exp(x, base=2)", text([X], X), "has no attribute 'base'"),
        ("gelu(x, approximate='no')", text([X], X), "approximate"),
        ("swish(x, alpha=x)", text([X], X), "needs a known number for 'alpha'"),
        ("x ** 'two'", text([X], X), "needs a known number"),
        ("x + 'one'", text([X], X), "has the text 'one'"),
        ("1 + 1", text([X], X), "does not depend on its inputs"),
    ],
)
def test_an_op_that_does_not_fit_its_row(formula, source, complaint):
    row = Pointwise("acme.op", "x", formula, {"k": None} if "+ k" in formula else {})
    with pytest.raises(rocfuse.Error, match=complaint) as raised:
        converted(row, source)
    assert raised.value.where == "host.mlir:2:12"
    assert raised.value.message.startswith("'acme.op' op ")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        (("hip.exp", "x", "x"), "a dialect of the host's"),
        (("mish", "x", "x"), "a dialect of the host's"),
        (("a.b", "", "1"), "1 to 8 inputs"),
        (("a.b", "x x", "x"), "'x' cannot name"),
        (("a.b", "if", "1"), "'if' cannot name"),
        (("a.b", "x", lambda x: x), "must be strings"),
        (("a.b", "x", "x", {"k": "1"}), "numbers or None"),
        (("a.b", "x", "x +"), "cannot be read"),
        (("a.b", "x", "x\0"), "cannot be read"),
        (("a.b", "x", "y"), "unknown name 'y'"),
        (("a.b", "x", "y = x"), "must end with an expression"),
        (("a.b", "x", "import math; x"), "only 'name = expression'"),
        (("a.b", "x", "print(x)"), "unknown function 'print'"),
        (("a.b", "x", "x.real"), "cannot have 'x.real'"),
        (("a.b", "x", "0 < x < 1"), "cannot have"),
        (("a.b", "x", "x" + "+x" * 200), "nests deeper"),
        (("a.b", "x", "x" + "+x" * 4000), "nests deeper"),
        (("a.b", "x", "[x" + "+x" * 900 + "]"), "cannot have"),
        (("a.b", "x", "-" * 9000 + "x"), "nests deeper"),
        (("a.b", "x", "x" + " " * 10_000), "longer than"),
        (("a.b", "x", "n = 99;" + "n = n * n;" * 99 + "x"), "too large"),
        (("a.b", "x", "x * t", {"t": 10**5000}), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row(fields, complaint):
    with pytest.raises(rocfuse.Error, match=complaint):
        Pointwise(*fields)


def test_a_bad_list_of_rows():
    with pytest.raises(rocfuse.Error, match="two different rows"):
        ConvertPointwise([MISH, Pointwise("acme.op", "x", "x")])
    with pytest.raises(rocfuse.Error, match="ops must be"):
        rocfuse.compile(text([X], X), ops=MISH)


def test_the_verifier_reads_formulas():
    source = to_text(converted(MISH, text([X], X))).replace("softplus", "softminus")
    with pytest.raises(rocfuse.Error, match="calls the unknown function 'softminus'"):
        parse(source)
