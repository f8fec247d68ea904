"""ONNX models with open extents, against onnxruntime."""

import numpy as np
import pytest
from support.onnx_models import (
    constant,
    function_of,
    graph_of,
    imported,
    model_of,
    node,
    on_onnxruntime,
    on_reference_with_symbols,
    op_names,
)

import rocfuse
from rocfuse import mlir
from rocfuse.dialects.symbols import symbols_of
from rocfuse.driver.options import ranges_of
from rocfuse.frontends.onnx.importer import import_model
from rocfuse.tools.arguments import parse_symbols
from rocfuse.types.extents.atoms import LARGEST

pytestmark = pytest.mark.sweep

NUMBERS = [constant(f"c{n}", n) for n in range(5)] + [
    constant(f"l{n}".replace("-", "m"), [n]) for n in range(-2, 5)
]
EXTENTS = [
    node("Shape", "x", "shape"),
    node("Gather", "shape c0", "m"),
    node("Gather", "shape c1", "n"),
]


def data(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def model(*nodes, inputs=None, outputs="y", **stored):
    """It has the scalars `c0`.., the lists `lm2`..`l4`, and two extents of `x`, `m` and `n`."""
    return model_of([*NUMBERS, *EXTENTS, *nodes], inputs or {"x": ("m", "n")}, outputs, stored)


def listed(name, *parts):
    wrapped = [node("Reshape", f"{x} l1", f"{name}{n}") for n, x in enumerate(parts)]
    return [*wrapped, node("Concat", " ".join(x.output[0] for x in wrapped), name, axis=0)]


def symbols(proto):
    module = imported(proto)
    return symbols_of(function_of(module))


def ranges(proto):
    return {s.name: (s.least, s.most) for s in symbols(proto)}


def assert_agrees(proto, **inputs):
    for ours, theirs in zip(
        on_reference_with_symbols(proto, inputs), on_onnxruntime(proto, inputs)
    ):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5, strict=True)


def scaled(op_type, factor, rounding):
    return [
        node("Cast", "n", "real", to=1),
        constant("by", np.float32(factor)),
        node(op_type, "real by", "scaled"),
        node(rounding, "scaled", "whole"),
        node("Cast", "whole", "count", to=7),
        *listed("s", "count"),
        node("ConstantOfShape", "s"),
    ]


AT_ANY_SIZE = {
    "shape": [node("Identity", "shape")],
    "size": [node("Size", "x")],
    "reshape": [node("Mul", "m n", "all"), *listed("s", "c1", "all"), node("Reshape", "x s")],
    "copy and infer": [*listed("s", "c0", "c1", "lm1"), node("Reshape", "x s")],
    "product": [node("ReduceProd", "shape", "s"), node("Reshape", "x s")],
    "expand as torch writes it": [
        *listed("s", "c2", "lm1", "n"),
        node("Equal", "s lm1", "kept"),
        node("Where", "kept l1 s", "target"),
        node("Expand", "x target"),
    ],
    "range": [node("Range", "m n c2")],
    "falling range": [constant("minus", -3), node("Range", "n c1 minus")],
    "short range": [node("Add", "n c3", "end"), node("Range", "n end c1")],
    "range of floats": [
        node("Cast", "n", "end", to=1),
        constant("half", np.float32(0.5)),
        node("Range", "half end half"),
    ],
    "division toward zero": [node("Sub", "n c4", "d"), node("Div", "d c3")],
    "remainders": [
        node("Sub", "n c4", "d"),
        node("Mod", "d c3", "a"),
        node("Mod", "d c3", "b", fmod=1),
        *listed("y", "a", "b"),
    ],
    "larger": [
        node("Less", "m n", "c"),
        node("Where", "c n m", "k"),
        *listed("s", "k"),
        node("ConstantOfShape", "s"),
    ],
    "extent as data": [
        node("Cast", "n", "real", to=1),
        node("Sqrt", "real", "r"),
        node("Div", "x r"),
    ],
    "drop the first": [constant("end", [2**63 - 1]), node("Slice", "x l1 end l1")],
    "keep the last": [constant("end", [2**31 - 1]), node("Slice", "x lm2 end l1")],
    "reverse": [constant("end", [-(2**63)]), node("Slice", "x lm1 end l1 lm1")],
    "tile": [*listed("r", "c2", "m"), node("Tile", "x r")],
    "pad to a multiple": [
        node("Neg", "n", "minus"),
        node("Mod", "minus c4", "more"),
        *listed("pads", "c0", "c0", "c0", "more"),
        node("Pad", "x pads"),
    ],
    "split": [
        node("Div", "n c3", "a"),
        node("Sub", "n a", "b"),
        *listed("s", "a", "b"),
        node("Split", "x s", "z y", axis=1),
    ],
    "triangle": [node("Sub", "n m", "k"), node("Trilu", "x k")],
    "running sum": [node("CumSum", "x c1")],
    "mean": [node("ReduceMean", "x l1")],
}


@pytest.mark.parametrize("name", AT_ANY_SIZE)
def test_shape_subgraphs_hold_over_the_whole_range(name):
    proto = model(*AT_ANY_SIZE[name])
    assert ranges(proto) == {"m": (0, LARGEST), "n": (0, 2**24 if "floats" in name else LARGEST)}
    for shape in [(1, 1), (5, 2), (2, 131)]:
        assert_agrees(proto, x=data(*shape))


@pytest.mark.large
@pytest.mark.parametrize("name", AT_ANY_SIZE)
def test_shape_subgraphs_on_the_simulator(name):
    proto = model(*AT_ANY_SIZE[name])
    program = rocfuse.compile(proto)
    for x in (data(1, 1), data(5, 2), data(2, 131)):
        [ours], [theirs] = program.run([x], device="sim"), on_onnxruntime(proto, {"x": x})
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5, strict=True)


def test_a_shape_subgraph_leaves_no_op_behind():
    names = op_names(imported(model(*AT_ANY_SIZE["expand as torch writes it"])))
    assert names == ["rocfuse.extents", "hip.expand"]


@pytest.mark.parametrize("how", [("Mul", 1.5, "Floor"), ("Div", 3, "Ceil"), ("Div", 7, "Identity")])
def test_shapes_computed_in_floats_hold_while_those_are_exact(how):
    proto = model(*scaled(*how))
    assert 2**22 < ranges(proto)["n"][1] <= 2**24
    for n in (1, 6, 7, 23):
        assert_agrees(proto, x=data(1, n))


IMAGE = {"x": ("m", 2, "h", "w")}


def resize(scale=None, **attributes):
    if scale:
        return [
            constant("by", np.float32([1, 1, scale, 2])),
            node("Resize", "x _ by", **attributes),
        ]
    return [*listed("s", "m", "c2", "c4", "c3"), node("Resize", "x _ _ s", **attributes)]


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Conv", "x w", auto_pad="SAME_UPPER", strides=[2, 3])],
        [node("MaxPool", "x", auto_pad="SAME_LOWER", strides=[2, 2], kernel_shape=[3, 2])],
        [node("ConvTranspose", "x w", auto_pad="SAME_UPPER", strides=[2, 2])],
        *(
            resize(scale, coordinate_transformation_mode=transform, **mode)
            for scale in (None, 1.5)
            for transform in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
            for mode in ({"mode": "linear"}, {}, {"nearest_mode": "floor"})
        ),
    ],
)
def test_images_of_any_size(nodes):
    proto = model(*nodes, inputs=IMAGE, w=data(2, 2, 3, 3))
    for shape in [(1, 2, 1, 2), (2, 2, 7, 4)]:
        assert_agrees(proto, x=data(*shape))


def test_unnamed_extents_are_named_after_their_input_and_merged_where_they_must_match():
    proto = model(node("Add", "x z"), inputs={"x": (None, None), "z": (None, "k")})
    found = symbols(proto)
    assert [(s.name, s.least, s.typical, s.most) for s in found] == [
        ("x.0", 0, 1, LARGEST),
        ("x.1", 0, 128, LARGEST),
    ]


POSITIONS = model(node("Range", "c0 n c1", "at"), node("Gather", "table at"), table=data(40, 2))


def test_a_table_of_positions_bounds_the_length():
    assert ranges(POSITIONS)["n"] == (0, 40)
    assert_agrees(POSITIONS, x=data(1, 40))


@pytest.mark.parametrize(("given", "most"), [({}, [1024, 1024]), ({"n": (1, 1, 24)}, [1023, 24])])
def test_a_bound_on_a_sum_is_not_divided_among_its_symbols(given, most):
    places = [node("Add", "m n", "end"), node("Range", "m end c1", "at")]
    proto = model(*places, node("Gather", "table at"), table=data(1024, 2))
    module = import_model(proto, mlir.new_context(), None, ranges_of(given))
    assert [symbol.most for symbol in symbols_of(function_of(module))] == most


def test_an_image_that_is_halved_and_doubled_is_a_multiple():
    halved = [
        node("MaxPool", f"{a}", b, kernel_shape=[2, 2], strides=[2, 2]) for a, b in ("xa", "ab")
    ]
    doubled = [constant("by", np.float32([1, 1, 2, 2])), node("Resize", "b _ by", "c")]
    joined = [node("Add", "a c", "d"), node("Resize", "d _ by", "e"), node("Concat", "x e", axis=1)]
    proto = model(*halved, *doubled, *joined, inputs=IMAGE)
    assert set(ranges(proto)) == {"m", "h/4", "w/4"}
    assert_agrees(proto, x=data(1, 2, 4, 12))


def decoder():
    """One head's step, with a cache that grows and a mask over all of it."""
    nodes = [
        node("Concat", "past x", "present", axis=1),
        node("Shape", "past", "cached", start=1, end=2),
        node("Squeeze", "cached", "first"),
        node("Add", "first n", "total"),
        node("Range", "first total c1", "places"),
        node("Range", "c0 total c1", "keys"),
        node("Unsqueeze", "places l1", "column"),
        node("LessOrEqual", "keys column", "seen"),
        node("Transpose", "present", "turned", perm=[0, 2, 1]),
        node("MatMul", "x turned", "scores"),
        node("Add", "scores bias", "biased"),
        constant("hidden", np.float32(-np.inf)),
        node("Where", "seen biased hidden", "masked"),
        node("Softmax", "masked", "weights"),
        node("MatMul", "weights present"),
    ]
    inputs = {"x": ("batch", "new", 8), "past": ("batch", "old", 8), "bias": ("batch", 1, "all")}
    return model(*nodes, inputs=inputs, outputs="y present")


def test_a_decoder_takes_a_prompt_and_then_one_token_at_a_time(tmp_path):
    proto = decoder()
    assert ranges(proto) == dict.fromkeys(("batch", "new", "old"), (0, LARGEST))
    given = {"batch": (2, 2, 2), "new": (1, 1, 8), "old": (0, 8, 16)}
    rocfuse.compile(proto, symbols=given).save(tmp_path / "step.rocfuse")
    program, past = rocfuse.load(tmp_path / "step.rocfuse"), data(2, 0, 8)
    for new in (5, 1, 1):
        inputs = {"x": data(2, new, 8), "past": past, "bias": data(2, 1, past.shape[1] + new)}
        y, past = program.run(inputs, device="sim")
        np.testing.assert_allclose(y, on_onnxruntime(proto, inputs)[0], 1e-5, 1e-5)
    assert past.shape == (2, 7, 8)


def test_ranges_are_part_of_what_is_cached():
    proto = model_of([node("Neg", "x")], {"x": ("n",)})
    for given in [(1, 2, 3), (1, 2, 4)]:
        assert rocfuse.compile(proto, symbols={"n": given}).symbols == {"n": given}
    assert not rocfuse.compile(proto, shapes={"x": (3,)}, symbols={"n": (1, 2, 4)}).symbols


BRANCH = graph_of([node("Identity", "x", "b")], outputs="b")
SIZE = graph_of([node("ReduceSum", "x", "b", keepdims=0)], outputs="b")


@pytest.mark.parametrize(
    ("proto", "options", "cause"),
    [
        (
            POSITIONS,
            {"symbols": {"n": (1, 8, 41)}},
            r"Gather .*'n' would have to be from 1 to 40, not the given 1 to 41 \(node",
        ),
        (POSITIONS, {"symbols": {"k": (1, 1, 2)}}, "no symbol 'k'; they have 'm', 'n'"),
        (POSITIONS, {"symbols": {"n": (3, 2, 4)}}, "'n' needs 0 <= least <= typical <= most"),
        (POSITIONS, {"symbols": {"n": (1, 2)}}, "'n' needs three integers"),
        (
            POSITIONS,
            {"symbols": {"n": (1, 2, 4)}, "shapes": {"x": (1, 5)}},
            "makes the symbol 'n' 5",
        ),
        (model(node("Unique", "x", axis=0)), {}, "Unique needs a size of the slices that does not"),
        (model(node("Squeeze", "x")), {}, "its rank depends on whether m is 1"),
        (model(node("Reshape", "x l4")), {}, r"unless m\*n equals 4; pin"),
        (
            model(node("Less", "m n", "c"), node("If", "c", then_branch=BRANCH, else_branch=SIZE)),
            {},
            r"If has branches that give .*, so it needs a constant .* pin it with --shape x=",
        ),
        (model(*resize(2, mode="cubic"), inputs=IMAGE), {}, "open extent h with mode = 'cubic'"),
    ],
    ids=range(10),
)
def test_refusals(proto, options, cause):
    with pytest.raises(rocfuse.Error, match=cause):
        rocfuse.compile(proto, **options)


def test_a_shape_that_floats_round_is_read_back():
    proto = model(*scaled("Mul", 0.7, "Floor"))
    assert "rocfuse.read_back" in op_names(imported(proto))
    for n in 0, 9, 10, 90:
        assert_agrees(proto, x=np.ones((1, n), np.float32))


def test_the_flag():
    given = ranges_of(parse_symbols(["a=b=0:1:2", "seq=1:128:512"]))
    assert [s.key for s in given.values()] == ['"a=b"[0:1:2]', "seq[1:128:512]"]
    for flags in (["seq=1:2"], ["=1:2:3"], ["seq=-1:2:3"], ["n=1:1:1", "n=1:1:1"]):
        with pytest.raises(rocfuse.Error, match="--symbol"):
            parse_symbols(flags)


@pytest.mark.parametrize(
    "nodes",
    [
        [
            *listed("s", "n"),
            constant("large", [2**32 + 1]),
            node("Concat", "s large", "both", axis=0),
            node("Cast", "both", "narrow", to=6),
            node("Cast", "narrow", to=7),
        ],
        [constant("large", 2**62), node("Mul", "n large", "wrapped"), node("Less", "wrapped c0")],
    ],
    ids=["a number beside an extent", "a multiple of an extent"],
)
def test_integers_wrap_around_as_in_a_kernel(nodes):
    assert_agrees(model(*nodes), x=data(2, 3))
