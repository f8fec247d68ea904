"""Symbolic extents in the IR: building, printing, refusing, and giving them values."""

import numpy as np
import pytest
from support.graphs import main_graph
from support.symbolic import pinned, symbol, symbolic_graph

import rocfuse
from rocfuse import mlir
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.checking.selftest.graphs import conv
from rocfuse.checking.selftest.op_cases import strided_slice
from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.ops.rules import Unequal
from rocfuse.dialects.ops.views import sliced
from rocfuse.dialects.symbols import substitute_in, symbols_of
from rocfuse.dialects.syntax.printer import print_module
from rocfuse.dialects.syntax.reader import parse
from rocfuse.dialects.verifier import verify
from rocfuse.types.extents.assumptions import so_that
from rocfuse.types.extents.symbolic import Undecided
from rocfuse.types.extents.values import substitute

M, N, K = symbol("m"), symbol("n"), symbol("k")


def built(body, *inputs):
    return symbolic_graph(body, *inputs, m=M, n=N)


def counting():
    def body(b, x):
        counts = b.op("hip.add", b.reshape(x, [M * N]), b.iota(M * N, start=K))
        return b.concat([b.slice(counts, 0, N, 2**62), b.integers([N, 7])], 0)

    return built(body, "m, n: i64")


@pytest.mark.parametrize("generic", [False, True])
def test_the_text_parses_again(generic):
    module = counting()
    again = parse(print_module(module, generic=generic), "again.mlir", mlir.new_context())
    assert print_module(again) == print_module(module)


def test_symbols_are_found_in_types_and_in_attributes():
    module = counting()
    assert [s.name for s in symbols_of(main_graph(module))] == ["k", "m", "n"]


def test_values_give_static_ir_that_the_reference_evaluates():
    module = pinned(counting(), {"m": 2, "n": 3, "k": 10})
    verify(module)
    assert symbols_of(module.operation) == []
    [result] = evaluate(main_graph(module), [np.ones((2, 3), np.int64)])
    assert result.tolist() == [14, 15, 16, 3, 7]


def test_expressions_can_take_a_symbol_s_place():
    module = counting()
    substitute_in(module.operation, {"m": 1, "k": N + 1})
    verify(module)
    assert [s.name for s in symbols_of(module.operation)] == ["n"]
    with pytest.raises(rocfuse.Error, match="until its symbol n has a value"):
        evaluate(main_graph(module), [np.ones((1, 3), np.int64)])


@pytest.mark.parametrize("step", [1, 2, 3, -1, -2])
def test_a_slice_selects_what_python_s_does_at_every_extent(step):
    bounds = (0, 1, 3, -1, -3, 2**63 - 1, -(2**63), N, N // 2, -N - 1, N - M)
    for start in bounds:
        for end in bounds:
            first, count = sliced(N, start, end, step)
            for n in range(6):
                at = [substitute(x, {"n": n, "m": 2}) for x in (start, end, first, count)]
                wanted = list(range(n)[max(at[0], -n) : at[1] : step])
                assert [at[2] + i * step for i in range(at[3])] == wanted, (start, end, n)


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        (lambda b, x, y: b.op("hip.add", x, y), ("m: f32", "n: f32")),
        (lambda b, x, y: b.op("hip.matmul", x, y), ("4, m: f32", "n, 4: f32")),
        (lambda b, x, y: b.concat([x, y], 0), ("4, m: f32", "1, n: f32")),
        (lambda b, x: b.reshape(x, [N]), ("m: f32",)),
        (lambda b, x: b.expand(x, [3, M]), ("n: f32",)),
    ],
)
def test_extents_that_must_be_equal_are_named(body, inputs):
    with pytest.raises(Unequal, match="unless m equals n") as caught:
        built(body, *inputs)
    assert (caught.value.a, caught.value.b) == (M, N)


def test_extents_that_cannot_be_equal_are_a_plain_error():
    with pytest.raises(rocfuse.Error, match="cannot broadcast") as caught:
        built(lambda b, x, y: b.op("hip.add", x, y), "n + 2: f32", "n + 3: f32")
    assert not isinstance(caught.value, Unequal)


@pytest.mark.parametrize(
    ("body", "inputs", "condition"),
    [
        (conv, ("m, 2, n: f32", "3, 2, 5: f32"), "n >= 5"),
        (lambda b, x, i: b.op("hip.gather", x, i), ("n: f32", "2: i64"), "n >= 1"),
        (lambda b, x: b.op("rocfuse.argmax", x), ("n: f32",), "n >= 1"),
        (lambda b, x: b.slice(x, 0, 0, N - 2), ("n: f32",), "n >= 2"),
        (lambda b, x: b.op("hip.pad", x, b.integers([-3, 0])), ("n: f32",), "n >= 3"),
    ],
)
def test_an_open_condition_is_named(body, inputs, condition):
    with pytest.raises(Undecided) as caught:
        built(body, *inputs)
    assert str(caught.value.condition) == condition
    assert caught.value.message.startswith(("'hip.", "'rocfuse."))


@pytest.mark.parametrize(
    ("body", "inputs", "what"),
    [
        (lambda b, x: b.slice(x, 0, 0, 9, N + 1), ("m: f32",), "a step"),
        (lambda b, x: b.op("hip.reduce_sum", x, b.integers([N])), ("m: f32",), "an axis"),
        (lambda b, x: b.op("hip.lrn", x, size=N), ("1, m: f32",), "'size'"),
        (lambda b, x, i: b.op("hip.gather_nd", x, i), ("4, 4: f32", "n: i64"), "coordinates"),
        (
            lambda b, x: b.op("rocfuse.attention", x, x, x, scale=1.0),
            ("1, 1, m, n: f32",),
            "a head size",
        ),
    ],
)
def test_what_must_be_fixed_is_refused_by_name(body, inputs, what):
    with pytest.raises(Unsupported, match=f"{what}.* n$"):
        built(body, *inputs)


def test_the_verifier_checks_what_mlir_cannot():
    outside = built(
        lambda b, x: strided_slice("tensor.extract_slice", [x], [0], (4,), [1]), "n: f32"
    )
    with pytest.raises(rocfuse.Error, match="runs out of bounds, unless n >= 4"):
        verify(outside)
    text = print_module(built(lambda b, x: b.concat([x, x], 0), "n: f32"))
    with pytest.raises(rocfuse.Error, match="but its inputs give"):
        parse(text.replace("2*n", "3*n"), "concat.mlir", mlir.new_context())


@pytest.mark.parametrize(
    ("op", "complaint"),
    [
        ("rocfuse.empty : tensor<?xf32>", "names its dynamic extents"),
        ("rocfuse.extents {values = [1, 2]} : tensor<3xi64>", "has 2 values for"),
        ('rocfuse.extents {values = ["n"]} : tensor<1xi64>', "there is no symbol 'n'"),
        ("rocfuse.extents {values = [1.5]} : tensor<1xi64>", "an integer or an expression"),
        ("rocfuse.iota : tensor<2x2xi64>", "rank 1"),
        ("rocfuse.iota : tensor<2xf32>", "does not take f32"),
    ],
)
def test_bad_forms_of_the_ops_without_operands(op, complaint):
    with pytest.raises(rocfuse.Error, match=complaint):
        parse(f"func.func @f() {{\n%0 = {op}\nreturn\n}}", "bad.mlir", mlir.new_context())


def test_a_condition_on_a_product_narrows_each_of_its_factors():
    values = so_that(3 * M * N >= 1)
    assert values == {"m": symbol("m", least=1), "n": symbol("n", least=1)}
