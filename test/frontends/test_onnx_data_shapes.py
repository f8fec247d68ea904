"""Shapes and bounds that come from an input's values, on the reference against onnxruntime."""

import itertools

import numpy as np
import pytest
from support.onnx_models import (
    function_of,
    imported,
    model_of,
    node,
    normal,
    onnxruntime_session,
    op_names,
)

import rocfuse
from rocfuse import mlir
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.dialects.symbols import substitute_in, symbols_of
from rocfuse.driver.options import ranges_of
from rocfuse.frontends.onnx.importer import InputsMustBeConstant, import_model

LOWEST, HIGHEST = -(2**63), 2**63 - 1


def ints(*numbers):
    return np.int64(numbers)


class Case:
    """A model of `x` and some integer inputs, imported once. With `is_open`, `x` has symbols."""

    def __init__(self, nodes, shape, example, outputs="y", is_open=False, **initializers):
        names = [f"n{axis}" for axis in range(len(shape))]
        inputs = {"x": names if is_open else shape, **example}
        model = model_of(nodes, inputs, outputs, initializers)
        self.names, self.x = list(inputs), normal(*shape)
        self.module, self.session = imported(model), onnxruntime_session(model)
        substitute_in(function_of(self.module), dict(zip(names, shape)))

    def run(self, *given):
        return evaluate(function_of(self.module), [self.x, *map(np.asarray, given)])

    def check(self, *given):
        feeds = dict(zip(self.names, (self.x, *map(np.asarray, given))))
        for ours, theirs in zip(self.run(*given), self.session.run(None, feeds), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=str(given))

    def refuses(self, complaint, *given):
        with pytest.raises(rocfuse.Error, match=complaint):
            self.run(*given)


either_way = pytest.mark.parametrize("is_open", [False, True])


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_range(dtype):
    case = Case([node("Range", "a b c")], (1,), dict.fromkeys("abc", dtype(1)))
    for given in [(0, 5, 1), (3, 3, 1), (7, 2, 1), (7, -2, -3), (-4, 9, 4), (1, 5, -1), (0, 1, 9)]:
        case.check(*map(dtype, given))
    if dtype is np.float32:
        case.check(*np.float32([0.5, 2.6, 0.25]))
        for limit, step in (np.inf, 1), (np.nan, 1), (1, 0), (1e30, 1):
            case.refuses("the length of the range is", *np.float32([0, limit, step]))


def test_a_step_of_0_is_an_error_whichever_way_it_would_go():
    inputs = dict.fromkeys("abc", np.int64(1))
    program = rocfuse.compile(model_of([node("Range", "a b c")], inputs), "gfx942")
    for limit in -5, 0, 5:
        with pytest.raises(rocfuse.Error, match="divided by zero"):
            program.run([np.array(n) for n in (0, limit, 0)], "sim")


@either_way
def test_reshape(is_open):
    case = Case([node("Reshape", "x s")], (4, 6), {"s": ints(1, 1, 1)}, is_open=is_open)
    for shape in [(2, 3, 4), (0, -1, 2), (-1, 1, 1), (2, 0, -1)]:
        case.check(ints(*shape))
    case.refuses("elements in the shape is 20, but the model needs .*24", ints(2, 2, 5))
    case.refuses("elements in the shape is 20", ints(-1, 1, 5))
    case.refuses("extent 0 of the shape is -1", ints(-1, -1, 2))


def test_only_the_part_of_a_shape_that_is_data_is_read_back():
    nodes = [node("Concat", "rest k four", "s", axis=0), node("Reshape", "x s")]
    case = Case(nodes, (4, 6), {"k": ints(1)}, rest=ints(-1), four=ints(4))
    assert (
        mlir.type_of(mlir.ops_in(mlir.body_of(function_of(case.module)))[-1].operands[0]).shape[2]
        == 4
    )
    for k in 1, 2, 6, 0:
        case.check(ints(k))
    implied = Case(nodes, (4, 6), {"k": ints(1)}, rest=ints(2), four=ints(4))
    assert not symbols_of(function_of(implied.module))
    implied.check(ints(3))
    implied.refuses("extent 1 of the shape is 4, but the model needs 3", ints(4))


@either_way
def test_expand(is_open):
    nodes = [node("Unsqueeze", "x one", "u"), node("Expand", "u s")]
    case = Case(nodes, (3,), {"s": ints(1, 1, 1)}, is_open=is_open, one=ints(1))
    for shape in [(2, 3, 4), (1, 1, 1), (0, 1, 5), (2, 1, 0)]:
        case.check(ints(*shape))
    case.refuses("1 of (the )?shape is 2|is 2, but", ints(1, 2, 1))


@either_way
def test_tile_and_constant_of_shape(is_open):
    nodes = [node("Tile", "x s"), node("ConstantOfShape", "s", "z")]
    case = Case(nodes, (2, 3), {"s": ints(1, 1)}, "y z", is_open)
    assert op_names(case.module).count("rocfuse.read_back") == 2
    for repeats in [(2, 3), (1, 1), (0, 2)]:
        case.check(ints(*repeats))
    case.refuses("element 1 of 'repeats' is -1, but symbol 'Tile:y.1' must be from 0", ints(1, -1))


@either_way
@pytest.mark.parametrize("extent", [5, 0])
def test_slice(is_open, extent):
    example = dict.fromkeys(("start", "end", "step"), ints(1))
    nodes = [node("Slice", "x start end axis step")]
    case = Case(nodes, (2, extent), example, is_open=is_open, axis=ints(-1))
    bounds = (LOWEST, -2, 1, 9, HIGHEST) if extent else (-1, 1)
    for given in itertools.product(bounds, bounds, (2, -1)):
        case.check(*map(ints, given))
    case.check(ints(1), ints(4), ints(HIGHEST))


@either_way
def test_a_slice_agrees_with_a_range_of_the_same_length(is_open):
    nodes = [
        node("Slice", "x zero n", "head"),
        node("Squeeze", "n zero", "count"),
        node("Range", "start count step", "places"),
        node("Cast", "places", "scale", to=1),
        node("Mul", "head scale", "product"),
        *(node("Unsqueeze", f"{x} zero", f"{x}1") for x in ("head", "scale", "product")),
        node("Concat", "head1 scale1 product1", axis=0),
    ]
    known = {"zero": ints(0), "start": np.int64(0), "step": np.int64(1)}
    case = Case(nodes, (6,), {"n": ints(1)}, is_open=is_open, **known)
    assert "hip.gather" not in op_names(case.module)
    for n in 0, 4, 6:
        case.check(ints(n))
    case.refuses("is (7|6), but", ints(7))


@either_way
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode, is_open):
    nodes = [node("Pad", "x pads fill", mode=mode)]
    case = Case(nodes, (3, 5), {"pads": ints(0, 0, 0, 0)}, is_open=is_open, fill=np.float32(7))
    for pads in [(0, 0, 0, 0), (1, 2, 2, 3), (0, -1, -1, 2), (1, 2, 0, -2)]:
        case.check(ints(*pads))
    case.refuses("the padded extent of axis 0 is -1", ints(-2, 0, -2, 0))
    if mode != "constant":
        case.refuses("nothing is left of axis 0", ints(-3, 0, 1, 0))


@either_way
def test_split(is_open):
    case = Case([node("Split", "x s", "y z")], (5, 2), {"s": ints(1, 1)}, "y z", is_open)
    for sizes in [(2, 3), (0, 5), (5, 0)]:
        case.check(ints(*sizes))
    case.refuses("the sum of the split is 4", ints(2, 2))


def test_one_hot():
    nodes = [node("OneHot", "places depth values")]
    case = Case(
        nodes, (1,), {"depth": np.float32(1)}, places=ints(0, 2, -1), values=np.float32([3, 5])
    )
    for depth in 1, 3, 4.5:
        case.check(np.float32(depth))
    case.refuses("the depth is 0, but", np.float32(0))


def test_an_input_never_takes_its_extent_from_data():
    nodes = [
        node("ConstantOfShape", "s", "zeros"),
        node("Concat", "zeros one", "longer", axis=0),
        node("Concat", "x x", "twice", axis=0),
        node("Einsum", "longer twice", equation="i,i->i"),
    ]
    case = Case(nodes, (3,), {"s": ints(1)}, is_open=True, one=np.float32([1]))
    case.check(ints(5))
    case.refuses("is 4, but the model needs 5", ints(4))


def test_a_range_can_be_given_for_a_symbol_that_is_read_back():
    model = model_of([node("ConstantOfShape", "s", name="zeros")], {"s": ints(1)})
    module = import_model(model, mlir.new_context(), None, ranges_of({"zeros": (1, 4, 9)}))
    assert [x.key for x in symbols_of(function_of(module))] == ["zeros[1:4:9]"]
    with pytest.raises(rocfuse.Error, match="have no symbol 'ones'; they have 'zeros'"):
        import_model(model, mlir.new_context(), None, ranges_of({"ones": (1, 4, 9)}))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_to_sizes_from_data(mode):
    nodes = [node("Concat", "lead s", "sizes", axis=0), node("Resize", "x _ _ sizes", mode=mode)]
    case = Case(nodes, (1, 2, 4, 6), {"s": ints(1, 1)}, lead=ints(1, 2))
    for sizes in (4, 6), (8, 12), (3, 7), (1, 1), (9, 2):
        [expected] = case.session.run(None, {"x": case.x, "s": ints(*sizes)})
        np.testing.assert_allclose(case.run(ints(*sizes))[0], expected, atol=1e-6, strict=True)
    case.refuses("element 2 of 'sizes' is -1", ints(-1, 2))


def test_a_resize_that_needs_fixed_extents_asks_for_its_sizes():
    with pytest.raises(InputsMustBeConstant, match="'s'"):
        Case([node("Resize", "x _ _ s", mode="cubic")], (1, 2, 4, 6), {"s": ints(1, 2, 8, 8)})


ROWS = [node("Slice", "x zero a", "p"), node("Slice", "x b end", "q")]


def test_extents_from_data_broadcast_if_they_turn_out_to_be_1():
    nodes = [*ROWS, node("Less", "p q", "c"), node("Where", "c p q")]
    case = Case(nodes, (5, 3), {"a": ints(1), "b": ints(1)}, zero=ints(0), end=ints(5))
    for a, b in (3, 2), (1, 1), (4, 4), (1, 4), (0, 4), (1, 5), (0, 5):
        case.check(ints(a), ints(b))
    for a, b in (2, 2), (0, 3):
        case.refuses("whether the extents .* broadcast is 0", ints(a), ints(b))


@either_way
def test_an_extent_from_data_broadcasts_to_an_inputs(is_open):
    nodes = [ROWS[0], node("Sub", "x p")]
    case = Case(nodes, (5, 3), {"a": ints(1)}, is_open=is_open, zero=ints(0))
    case.check(ints(1))
    case.check(ints(5))
    case.refuses("whether the extents .* broadcast is 0", ints(2))


def test_a_program_broadcasts_what_it_has_selected():
    inputs = {"x": normal(4, 3), "keep": np.zeros(4, bool), "z": ["n", 3]}
    model = model_of([node("Compress", "x keep", "p", axis=0), node("Mul", "p z")], inputs)
    program, session = rocfuse.compile(model), onnxruntime_session(model)
    for keep, rows in ([0, 1, 0, 0], 6), ([1, 0, 1, 1], 1), ([1, 0, 0, 1], 2), ([0] * 4, 1):
        inputs |= {"keep": np.array(keep, bool), "z": normal(rows, 3)}
        [actual], [expected] = program.run(inputs, "sim"), session.run(None, inputs)
        np.testing.assert_array_equal(actual, expected, strict=True)


@either_way
@pytest.mark.parametrize("masked", [(4,), (4, 5)])
def test_a_masked_assignment_sorts_nothing(masked, is_open):
    nodes = [
        node("Greater" if len(masked) == 2 else "Less", "x limit", "above"),
        node("Identity", "above", "mask")
        if len(masked) == 2
        else node("Gather", "above c0", "mask", axis=1),
        node("NonZero", "mask", "found"),
        node("Transpose", "found", "places"),
        node("GatherND", "x places", "old"),
        node("CumSum", "old c0", "new"),
        node("ScatterND", "x places new"),
    ]
    case = Case(nodes, (4, 5), {"limit": np.float32(0)}, is_open=is_open, c0=np.int64(0))
    assert "rocfuse.sort" not in op_names(case.module)
    case.x = np.round(4 * case.x)  # so that its sums are exact
    for limit in -99, 0, 99:
        case.check(np.float32(limit))


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize("start", [0, 1])
def test_an_assignment_to_columns_sorts_nothing_unless_its_rows_move_too(start, reduction):
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape c0", "rows"),
        node("Range", "start rows c1", "each"),
        node("Unsqueeze", "each one", "column"),
        node("Add", "column i", "both"),
        node("Shape", "both", "grid"),
        *(node("Expand", f"{x} grid", f"{x}s") for x in ("column", "i")),
        *(node("Unsqueeze", f"{x}s two", f"{x}1") for x in ("column", "i")),
        node("Concat", "column1 i1", "places", axis=-1),
        node("Cast", "both", "updates", to=1),
        node("ScatterND", "x places updates", reduction=reduction),
    ]
    numbers = {"c0": 0, "c1": 1, "start": start, "one": ints(1), "two": ints(2)}
    case = Case(nodes, (6, 5), {"i": ints(0, 0)}, is_open=True, **numbers)
    assert ("rocfuse.sort" in op_names(case.module)) == bool(start)
    assert "rocfuse.in_range" in op_names(case.module)
    case.x = np.round(4 * case.x)
    for columns in (0, 4), (-1, 2), (3, -2):
        case.check(ints(*columns))
