"""A compiled Program with symbols: its file, the caches, its report and the commands."""

import json

import numpy as np
import pytest
from support.archives import REMOVE, compiled_layers, edited, members_of, write_members
from support.symbolic import symbol, symbolic_graph

import rocfuse
from rocfuse import Error
from rocfuse.checking.check import check
from rocfuse.dialects.syntax.printer import print_module
from rocfuse.driver import pipeline
from rocfuse.lowering.codegen import pool
from rocfuse.passes.fuse import Fuse
from rocfuse.tools.main import main

DISPATCH = ["program", "template", "dispatches", 0]
LAST_VARIANT = [*DISPATCH, "variants", -1]


def module():
    def body(b, x, y):
        return b.op("hip.reduce_sum", b.op("hip.add", x, y), b.integers([1]), keepdims=0)

    symbols = {"rows": symbol("rows", 2, most=64), "n": symbol("n", 5, most=50)}
    return symbolic_graph(body, "rows, n: f32", "n: f32", **symbols)


@pytest.fixture(scope="module")
def program():
    return rocfuse.compile(module(), fusion="none")


@pytest.fixture
def path(program, tmp_path):
    program.save(tmp_path / "sums.rocfuse")
    return tmp_path / "sums.rocfuse"


def inputs_at(rows, n):
    return [np.arange(rows * n, dtype=np.float32).reshape(rows, n), np.ones(n, np.float32)]


def test_a_saved_program_runs_at_any_shape(program, path):
    loaded = rocfuse.load(path)
    assert loaded.symbols == {"n": (0, 5, 50), "rows": (0, 2, 64)}
    assert (loaded.manifest, loaded.inputs) == (program.manifest, program.inputs)
    assert [str(x) for x in loaded.outputs.values()] == ["tensor<(rows)xf32>"]
    for shape in ((2, 5), (64, 50), (1, 1), (0, 3), (3, 0)):
        x, y = inputs_at(*shape)
        np.testing.assert_array_equal(loaded.run([x, y], "sim")[0], (x + y).sum(1), strict=True)


def test_a_static_file_has_no_template(tmp_path):
    compiled_layers("gfx942").save(tmp_path / "static.rocfuse")
    assert b"template" not in members_of(tmp_path / "static.rocfuse")["manifest.json"]
    assert "template" not in compiled_layers("gfx942").report()


@pytest.mark.parametrize(
    ("keys", "value", "complaint"),
    [
        ([*LAST_VARIANT, "guard"], ["__import__('os')"], "bad expression"),
        ([*LAST_VARIANT, "guard"], ["m"], "there is no symbol 'm'"),
        ([*LAST_VARIANT, "guard"], ["n[0:1:2]"], "not one of its symbols"),
        ([*LAST_VARIANT, "guard"], [1.5], "cannot be 1.5"),
        ([*LAST_VARIANT, "launches", 0, "kernel"], "other", "unknown kernel 'other'"),
        ([*LAST_VARIANT, "launches", 0, "inputs"], ["other"], "unknown buffer 'other'"),
        ([*LAST_VARIANT, "launches", 0, "scalars"], [], "arguments, but its kernel needs"),
        ([*DISPATCH, "variants"], [], "no variant of dispatch 0 applies"),
        ([*DISPATCH, "results"], ["other"], "no type for 'other'"),
        (["program", "template", "types", "input0"], REMOVE, "no type for 'input0'"),
        (["program", "template", "symbols", 0, "least"], -1, "needs 0 <= least"),
        (["program", "template", "symbols", 0, "typical"], 6, "not its template's typical"),
        (["program", "template", "symbols"], [], "no symbols"),
    ],
)
def test_a_damaged_template_is_refused(path, keys, value, complaint):
    write_members(path, edited(members_of(path), keys, value))
    with pytest.raises(Error, match=complaint):
        rocfuse.load(path)


def test_kernels_and_programs_with_symbols_are_cached(cache_folder, monkeypatch):
    text = print_module(symbolic_graph(lambda b, x: b.op("hip.neg", x), "n: f32", n=symbol("n")))
    first = rocfuse.compile(text).manifest
    monkeypatch.setattr(pool, "run_jobs", None)
    assert rocfuse.compile(text + "\n").manifest.template == first.template
    monkeypatch.setattr(pipeline, "build", None)
    assert rocfuse.compile(text).manifest == first


def test_the_report_is_at_the_typical_values_and_lists_the_variants(program):
    report = json.loads(json.dumps(program.report()))
    assert report["buffers"]["input0"]["shape"] == [2, 5]
    assert [x["bytes_written"] for x in report["launches"]] == [40, 8]
    variants = report["template"]["dispatches"][1]["variants"]
    assert variants[0]["guard"] and not variants[-1]["guard"]
    assert {x["launches"][0]["kernel"] for x in variants} < report["kernels"].keys()


@pytest.mark.parametrize("inputs", [None, inputs_at(3, 9), inputs_at(3, 0)])
def test_every_launch_is_checked_at_the_inputs_shapes(program, inputs):
    results = check(program, inputs)
    assert results and all(result.passed for result in results)


def test_the_commands_take_values_for_symbols(path, capsys):
    np.save(y := path.with_name("y.npy"), np.ones(7, np.float32))

    def printed(command, *flags, status=0):
        assert main([command, str(path), *flags]) == status
        return "".join(capsys.readouterr())

    run = "run", "--device=sim", "--random"
    assert "tensor<2xf32>" in printed(*run)
    assert "tensor<9xf32>" in printed(*run, "--at=rows=9", f"--input=input1={y}")
    assert "1 launch for gfx942: all match" in printed("check", "--at=n=0")
    explained = printed("explain", f"--html={path.with_name('page.html')}") + printed("explain")
    assert "gfx942 with n = 5, rows = 2: " in explained and "n <= 0" in explained
    elsewhere = json.loads(printed("explain", "--json", "--at=rows=9", "--at=n=0"))
    assert elsewhere["buffers"]["input0"]["shape"] == [9, 0]
    assert elsewhere["launches"][0]["kernel"] in printed("explain", "--at=n=0")
    assert elsewhere["launches"][0]["kernel"] not in printed("explain", "--at=n=7")
    assert "take no --at" in printed("explain", "--at=n=0", "--html=page.html", status=1)
    assert "must be from 0 to 50, not 51" in printed(*run, "--at=n=51", status=1)
    assert "no symbol 'm'" in printed(*run, "--at=m=1", status=1)
    assert "disagree on 'n'" in printed(*run, "--at=n=3", f"--input=input1={y}", status=1)
    assert " at n = " in printed("tune", "--device=sim")


def test_a_symbol_that_kernels_take_cannot_be_pinned():
    module = symbolic_graph(lambda b, x: b.op("hip.neg", x), "n: f32", n=symbol("n"))
    Fuse().run(module)
    with pytest.raises(Error, match=r"cannot pin 'n', which kernel '\w+' takes: pin the model"):
        rocfuse.compile(module, shapes={"input0": (5,)})
