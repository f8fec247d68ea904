"""Every FileCheck input that describes a computation is also compiled and run."""

import re
from pathlib import Path

import pytest
from support.graphs import ARCHITECTURES

import rocfuse
from rocfuse import mlir
from rocfuse.checking.compare import compare
from rocfuse.checking.inputs import random_inputs
from rocfuse.checking.reference.evaluator import data_arguments, expect
from rocfuse.dialects import dispatch
from rocfuse.dialects.syntax.reader import parse
from rocfuse.mlir import ir
from rocfuse.passes.simplify import Simplify

pytestmark = pytest.mark.sweep

LIT = Path(__file__).parents[1] / "lit"
FILES = sorted(path for path in LIT.rglob("*.mlir") if "@main_graph" in path.read_text())
MOST_ELEMENTS = 2**22
"""Inputs that are there for their size alone would take minutes to simulate."""


def is_reassociated(source):
    def simplified(reassociate):
        with mlir.new_context() as context, ir.Location.unknown():
            module = parse(source, "chunk", context)
            Simplify(reassociate=reassociate).run(module)
            return str(module)

    return simplified(True) != simplified(False)


def computations(path):
    """The chunks whose main_graph the reference can evaluate, with inputs and results."""
    text, line = path.read_text(), 0
    for chunk in re.split(r"^// -----$", text, flags=re.MULTILINE):
        source, line = "\n" * line + chunk, line + chunk.count("\n")
        try:
            module = parse(source, str(path), mlir.new_context())
            functions = {dispatch.symbol(f): f for f in dispatch.functions_in(module.operation)}
            if "main_graph" not in functions or not functions["main_graph"].regions[0].blocks:
                continue
            types = [mlir.type_of(x) for x in data_arguments(functions["main_graph"])]
            if not all(t.is_static and t.size <= MOST_ELEMENTS for t in types):
                continue
            inputs = list(random_inputs(dict(enumerate(types))).values())
            # The rewrites that reassociate skip roundings, as fast numerics may.
            numerics = "fast" if is_reassociated(source) else "exact"
            expected = expect(functions["main_graph"], inputs, path.parent, numerics)
        except rocfuse.Error:
            continue  # The chunk is there for its error, or has an op that is only passed through.
        yield chunk, module, inputs, expected


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(LIT)))
def test_the_inputs_of_a_lit_test_run(path):
    wrong, ran = [], 0
    for chunk, module, inputs, expected in computations(path):
        arch = ARCHITECTURES[(ran + 1) % len(ARCHITECTURES)]
        try:
            program = rocfuse.compile(module, arch=arch)
        except rocfuse.Error:
            if "expected-error" in chunk:
                continue
            raise
        outputs, ran = program.run(inputs, device="sim"), ran + 1
        assert len(outputs) == len(expected)
        where = mlir.place(mlir.ops_in(module.body)[-1].location)
        wrong += [f"{where} on {arch}: {m}" for m in map(compare, outputs, expected) if m]
    assert not wrong, "\n".join(wrong)
    if not ran:
        pytest.skip("no chunk describes a computation")


@pytest.mark.slow
def test_most_lit_files_describe_a_computation():
    assert sum(next(computations(path), None) is not None for path in FILES) > len(FILES) / 2
