"""`?` in `hip` IR, written as hip-ep writes it."""

import re

import numpy as np
import pytest

import rocfuse
from rocfuse import mlir
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.dialects import verifier
from rocfuse.dialects.interface import graph_inputs
from rocfuse.dialects.symbols import substitute_in, symbols_of
from rocfuse.embedding import Fuse, NameExtents, parse, to_text
from rocfuse.runtime.shapes.solving import Solver

TYPES = {"V": "tensor<?xf32>", "M": "tensor<?x?xf32>", "R": "tensor<?x4xf32>", "S": "tensor<2xi64>"}


def source(arguments, result, body):
    constants = "\n".join(f"%c{n} = arith.constant {n} : index" for n in range(5))
    aliases = "\n".join(f"!{name} = {spelled}" for name, spelled in TYPES.items())
    return f"""{aliases}
      func.func @main_graph(%ctx: !hip.context, {arguments}) -> {result} {{
        {constants}
        {body}
        return %y : {result}
      }}"""


def data(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


ADD = source(
    '%a: !R {onnx.name = "a"}, %b: !R',
    "!R",
    """%m = tensor.dim %a, %c0 : !R
    %n = tensor.dim %b, %c0 : !R
    %one = arith.cmpi eq, %m, %c1 : index
    %rows = arith.select %one, %n, %m : index
    %e = tensor.empty(%rows) : !R
    %y = hip.add(%ctx) ins(%a, %b : !R, !R) outs(%e : !R) -> !R""",
)
PAIRS = source(
    "%x: !M",
    "!V",
    """%m = tensor.dim %x, %c0 : !M
    %n = tensor.dim %x, %c1 : !M
    %half = arith.divsi %n, %c2 : index
    %p = tensor.expand_shape %x [[0], [1, 2]] output_shape [%m, %half, 2]
       : !M into tensor<?x?x2xf32>
    %odd = tensor.extract_slice %p[0, 0, 1] [%m, %half, 1] [1, 1, 1] : tensor<?x?x2xf32> to !M
    %y = tensor.collapse_shape %odd [[0, 1]] : !M into !V""",
)
LAST_ROW = source(
    "%x: !R",
    "tensor<4xf32>",
    """%n = tensor.dim %x, %c0 : !R
    %last = arith.subi %n, %c1 : index
    %y = tensor.extract_slice %x[%last, 0] [1, 4] [1, 1] : !R to tensor<4xf32>""",
)
JOINED = source(
    "%a: !M, %b: !M",
    "!M",
    """%m = tensor.dim %a, %c0 : !M
    %k = tensor.dim %b, %c0 : !M
    %p = tensor.dim %a, %c1 : !M
    %q = tensor.dim %b, %c1 : !M
    %n = arith.addi %p, %q : index
    %e = tensor.empty(%m, %n) : !M
    %first = tensor.insert_slice %a into %e[0, 0] [%m, %p] [1, 1] : !M into !M
    %y = tensor.insert_slice %b into %first[0, %p] [%k, %q] [1, 1] : !M into !M""",
)
PATCHED = source(
    "%x: !R, %patch: tensor<1x2xf32>",
    "!R",
    """%n = tensor.dim %x, %c0 : !R
    %last = arith.subi %n, %c1 : index
    %y = tensor.insert_slice %patch into %x[%last, 1] [1, 2] [1, 1] : tensor<1x2xf32> into !R""",
)
SHAPE_SUBGRAPH = source(
    "%x: !M, %fill: tensor<1xf32>",
    "!M",
    """%m = tensor.dim %x, %c0 : !M
    %n = tensor.dim %x, %c1 : !M
    %i = arith.index_cast %m : index to i64
    %j = arith.index_cast %n : index to i64
    %shape = tensor.from_elements %i, %j : !S
    %by = hip.constant {value = dense<[2, 1]> : !S} : !S
    %s = tensor.empty() : !S
    %grown = hip.mul(%ctx) ins(%shape, %by : !S, !S) outs(%s : !S) -> !S
    %r = tensor.extract %grown[%c0] : !S
    %rows = arith.index_cast %r : i64 to index
    %e = tensor.empty(%rows, %n) : !M
    %wide = hip.expand(%ctx) ins(%fill, %grown : tensor<1xf32>, !S) outs(%e : !M) : !M
    %turned = tensor.from_elements %n, %rows : tensor<2xindex>
    %y = tensor.reshape %wide(%turned) : (!M, tensor<2xindex>) -> !M""",
)
READ_BACK = source(
    "%x: tensor<1xf32>, %n: tensor<i32>, %other: !V",
    "!V",
    """%count = hip.readback_dim(%ctx, %n : tensor<i32>) -> index
    %y = tensor.extract_slice %other[0] [%count] [1] : !V to !V""",
)


EXTRACTED = """%number = tensor.extract %n[] : tensor<i32>
    %count = arith.index_cast %number : i32 to index"""


def patched(x, patch):
    return np.concatenate([x[:-1], [[x[-1, 0], *patch[0], x[-1, 3]]]])


@pytest.mark.parametrize(
    ("text", "shapes", "expected"),
    [
        (ADD, [(3, 4), (3, 4)], np.add),
        (ADD, [(0, 4), (0, 4)], np.add),
        (PAIRS, [(3, 10)], lambda x: x[:, 1::2].ravel()),
        (LAST_ROW, [(5, 4)], lambda x: x[-1]),
        (JOINED, [(2, 3), (2, 5)], lambda a, b: np.hstack([a, b])),
        (JOINED, [(700, 0), (700, 1)], lambda a, b: b),
        (PATCHED, [(3, 4), (1, 2)], patched),
        (SHAPE_SUBGRAPH, [(3, 5), (1,)], lambda x, fill: np.full((5, 6), fill)),
    ],
    ids=range(8),
)
def test_named_extents_have_the_values_that_the_arithmetic_gives(text, shapes, expected):
    module, arrays = parse(text), [data(*shape) for shape in shapes]
    NameExtents(strict=True).run(module)
    verifier.verify(module)
    assert not re.search(r"tensor\.(dim|insert_slice|empty\(%)|: index", to_text(module))
    function = module.body.operations[0].operation
    types = {name: mlir.type_of(x) for name, x in graph_inputs(function).items()}
    substitute_in(function, Solver(symbols_of(function), types).solve(dict(zip(types, shapes))))
    np.testing.assert_array_equal(evaluate(function, arrays)[0], expected(*arrays), strict=True)


def test_one_program_runs_at_every_size():
    program = rocfuse.compile(ADD, symbols={"a.0": (1, 8, 64)})
    assert program.symbols == {"a.0": (1, 8, 64)}
    for rows in (1, 7):
        x = data(rows, 4)
        np.testing.assert_array_equal(program.run([x, 2 * x], device="sim")[0], 3 * x)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "input2.0 is 5 and readback is 6"),
        ({"shapes": {"input2": (5,)}}, "the extent is 6"),
        ({"symbols": {"readback": (0, 2, 5)}}, "the extent is 6"),
    ],
    ids=range(3),
)
def test_an_extent_is_read_back(options, complaint):
    program, x = rocfuse.compile(READ_BACK, **options), data(5)
    for count in (0, 2, 5):
        [y] = program.run([data(1), np.array(count, np.int32), x], device="sim")
        np.testing.assert_array_equal(y, x[:count], strict=True)
    with pytest.raises(rocfuse.Error, match=complaint):
        program.run([data(1), np.array(6, np.int32), x], device="sim")


def test_non_zero_is_cut_to_its_count_as_hip_ep_writes_it():
    body = """%n = tensor.dim %x, %c0 : !V
    %room = tensor.empty(%n) : tensor<1x?xi64>
    %e = tensor.empty() : tensor<i32>
    %all, %found = "hip.nonzero"(%ctx, %x, %room, %e) {input_data_type = 1}
      : (!hip.context, !V, tensor<1x?xi64>, tensor<i32>) -> (tensor<1x?xi64>, tensor<i32>)
    %count = hip.readback_dim(%ctx, %found : tensor<i32>) -> index
    %y = tensor.extract_slice %all[0, 0] [1, %count] [1, 1] : tensor<1x?xi64> to tensor<1x?xi64>"""
    program = rocfuse.compile(source("%x: !V", "tensor<1x?xi64>", body))
    for x in map(np.float32, ([0, 2, 0, 3], [0, 0], [1])):
        np.testing.assert_array_equal(program.run([x], "sim")[0], np.argwhere(x).T, strict=True)


def test_compress_is_sized_by_a_count_as_hip_ep_writes_it():
    body = """%n = tensor.dim %mask, %c0 : tensor<?xi1>
    %room = tensor.empty(%n) : tensor<1x?xi64>
    %e = tensor.empty() : tensor<i32>
    %all, %found = hip.nonzero(%ctx) ins(%mask : tensor<?xi1>)
      outs(%room, %e : tensor<1x?xi64>, tensor<i32>) {input_data_type = 5}
      : tensor<1x?xi64>, tensor<i32>
    %count = hip.readback_dim(%ctx, %found : tensor<i32>) -> index
    %kept = tensor.empty(%count) : !R
    %y = hip.compress(%ctx) ins(%x, %mask : !R, tensor<?xi1>) outs(%kept : !R) : !R"""
    program, x = rocfuse.compile(source("%x: !R, %mask: tensor<?xi1>", "!R", body)), data(5, 4)
    for mask in map(np.bool_, ([0, 1, 1, 0, 1], [0, 0, 0], [1])):
        [y] = program.run([x, mask], "sim")
        np.testing.assert_array_equal(y, x.compress(mask, 0), strict=True)


def test_the_pass_reads_back_if_asked():
    module = parse(READ_BACK)
    NameExtents(strict=True, read_back=True).run(module)
    verifier.verify(module)
    assert "rocfuse.read_back" in to_text(module) and "hip.readback_dim" not in to_text(module)


def test_a_shape_pins_its_input_and_those_that_must_match():
    program = rocfuse.compile(ADD, shapes={"a": (3, 4)})
    assert not program.symbols
    assert [x.shape for x in program.inputs.values()] == [(3, 4), (3, 4)]


def test_extents_that_have_names_already_can_be_narrowed_or_pinned():
    module = parse(ADD)
    NameExtents().run(module)
    assert rocfuse.compile(module, symbols={"a.0": (2, 2, 3)}).symbols == {"a.0": (2, 2, 3)}
    assert not rocfuse.compile(module, shapes={"input1": (3, 4)}).symbols


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (
            re.sub("%count = .*", EXTRACTED, READ_BACK),
            {},
            "'tensor.extract' op gives an extent that depends on the values",
        ),
        (
            ADD.replace("hip.add(%ctx) ins(%a, %b : !R, !R) outs(%e : !R)", '"a.b"(%a) : (!R)'),
            {},
            "'a.b' op is not supported",
        ),
        (ADD, {"symbols": {"n": (1, 1, 2)}}, "no symbol 'n'; they have 'a.0', 'input1.0'"),
        (ADD, {"shapes": {"a": (3, 5)}}, "cannot be [3, 5]"),
        (LAST_ROW, {"symbols": {"input0.0": (0, 1, 9)}}, "'input0.0' would have to be from 1 to 9"),
    ],
    ids=range(5),
)
def test_refusals(text, options, cause):
    with pytest.raises(rocfuse.Error, match=re.escape(cause)):
        rocfuse.compile(text, **options)


CALLED = (
    ADD
    + """
  func.func @caller(%ctx: !hip.context, %a: !R) -> !R {
    %y = call @main_graph(%ctx, %a, %a) : (!hip.context, !R, !R) -> !R
    return %y : !R
  }"""
)


@pytest.mark.parametrize("text", [READ_BACK, CALLED], ids=["read back", "called"])
def test_fuse_leaves_a_function_that_cannot_be_named(text):
    module = parse(text)
    Fuse().run(module)
    assert not re.search("extents:|dispatch", to_text(module))
    assert re.search(r"hip\.(readback_dim|add)", to_text(module))
