"""Variants: each is launched only where it is right, and IR that lists them can be read again."""

import re

import numpy as np
import pytest
from support.onnx_models import model_of, node
from support.symbolic import symbol, symbolic_graph

import rocfuse
from rocfuse import Error, mlir
from rocfuse.dialects.syntax.printer import print_module
from rocfuse.dialects.syntax.reader import parse
from rocfuse.dialects.verifier import verify
from rocfuse.passes.assign_perf_config import AssignPerfConfig
from rocfuse.passes.compile_kernels import CompileKernels
from rocfuse.passes.convert_to_rocdl import ConvertToRocdl
from rocfuse.passes.fuse import Fuse


def read(text):
    module = parse(text, "variants.mlir", mlir.new_context())
    verify(module)
    return module


def after(step, text):
    step.run(module := read(text))
    return print_module(module)


@pytest.fixture(scope="module")
def with_variants():
    def body(b, x):
        return b.op("hip.reduce_sum", x, b.integers([1]), keepdims=0)

    module = symbolic_graph(body, "3, n: f32", n=symbol("n", 16, most=24))
    return after(AssignPerfConfig(), after(Fuse(), print_module(module)))


@pytest.mark.parametrize("step", [AssignPerfConfig(), ConvertToRocdl(), CompileKernels()], ids=str)
def test_printed_variants_go_through_the_later_passes(with_variants, step):
    text = after(step, with_variants)
    assert "variants = [{" in text
    assert print_module(read(text)) == text


def test_printed_variants_compile_to_a_program(with_variants):
    program = rocfuse.compile(with_variants)
    for n in (0, 1, 8, 23):
        x = np.arange(3 * n, dtype=np.float32).reshape(3, n)
        np.testing.assert_array_equal(program.run([x], "sim")[0], x.sum(1))


@pytest.mark.parametrize(
    ("pattern", "replacement", "complaint"),
    [
        (r"variants = \[", "variants = 1, others = [", "needs a list for 'variants'"),
        (r"variants = \[", "variants = [1, ", "'kernel' of each variant"),
        (r"variants = \[", "variants = [{}, ", "'kernel' of each variant"),
        (r"variants = \[", "variants = [{kernel = @other}, ", "no kernel 'other'"),
        (r"variants = \[", "variants = [{kernel = @main_graph}, ", "but @main_graph takes"),
        (r'guard = "[^"]*"', "guard = 1", "a string for the 'guard'"),
        (r'guard = "[^"]*"', 'guard = "1 +"', "bad expression"),
        (r"3x0xf32", "3x0xf16", "f16"),
    ],
)
def test_damaged_variants_are_refused(with_variants, pattern, replacement, complaint):
    with pytest.raises(Error, match=complaint):
        rocfuse.compile(re.sub(pattern, replacement, with_variants))


def test_a_symbol_has_one_range():
    def body(b, x):
        wide = b.expand(b.op("hip.reduce_sum", x, b.integers([0])), (symbol("n", 3, 1, 4),))
        return b.op("hip.reduce_sum", wide, b.integers([0]))

    with pytest.raises(Error, match="symbol 'n' has two ranges"):
        rocfuse.compile(symbolic_graph(body, "n: f32", n=symbol("n", 3, 1, 50)))


def test_an_extent_that_can_be_negative_is_refused():
    def body(b, x):
        return b.op("hip.reduce_sum", x, b.integers([0]))

    with pytest.raises(Error, match="has a negative extent"):
        rocfuse.compile(symbolic_graph(body, "n - 3: f32", n=symbol("n", 8, most=50)))


def test_either_result_of_a_kernel_may_be_the_larger():
    def body(b, x, y, bias):
        return b.op("hip.add", x, bias), b.op("hip.add", y, bias)

    symbols = {name: symbol(name, 0, most=5000) for name in "mn"}
    program = rocfuse.compile(symbolic_graph(body, "m: f32", "n: f32", "1: f32", **symbols))
    assert len(program.planner.at({"m": 1, "n": 1}).manifest.launches) == 1
    for sizes in (3, 2100), (2100, 3), (0, 5), (5, 0):
        x, y = (np.arange(n, dtype=np.float32) for n in sizes)
        results = program.run([x, y, np.float32([1])], "sim")
        np.testing.assert_array_equal(np.concatenate(results), np.concatenate([x, y]) + 1)


@pytest.mark.slow
def test_a_split_product_is_zeros_when_it_sums_nothing():
    nodes = [node("MatMul", "p q", "m"), node("Split", "m", "a b c", num_outputs=3)]
    program = rocfuse.compile(model_of(nodes, {"p": (7, 2, "k"), "q": ("k", 6)}, "m a c"))
    for k in (0, 3):
        p = np.arange(14 * k, dtype=np.float32).reshape(7, 2, k)
        product = p @ (q := np.ones((k, 6), np.float32))
        results = program.run([p, q], device="sim")
        for actual, expected in zip(results, (product, product[:3], product[6:]), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
