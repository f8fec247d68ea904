"""`rocfuse explain`."""

import json
import re
import subprocess
import sys

import onnx
import pytest
from support import control_flow
from support.named_models import NAMES, chain, hostile_model
from support.recurrences import layer

import rocfuse
from rocfuse.support import files
from rocfuse.tools.arguments import Parser
from rocfuse.tools.commands import explain


@files.guarding()
def run(*argv):
    explain.add_arguments(parser := Parser())
    assert explain.run(parser.parse_args(list(map(str, argv)))) == 0


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("explain") / "model.onnx"
    onnx.save(hostile_model(), path)
    return path


@pytest.fixture(scope="module")
def program(model):
    rocfuse.compile(model).save(path := model.with_suffix(".rocfuse"))
    return path


def printed_rows(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_a_recurrences_steps_share_a_row_and_the_reason_is_given(tmp_path, capsys):
    onnx.save(layer(steps=40, hidden=4, peepholes=True, name="speech")[0], tmp_path / "lstm.onnx")
    run(tmp_path / "lstm.onnx")
    rows = printed_rows(capsys)
    assert "in 43 launches of 3 kernels" in rows[0]
    assert sum(row.startswith("1-41 lstm") for row in rows) == 1
    assert "lstm.0 at speech runs per step, since it has peepholes" in rows


def test_the_tables_have_every_launch_kernel_and_reason(program, capsys):
    run(program)
    text, report = capsys.readouterr().out, rocfuse.load(program).report()
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert rows[0].startswith("gfx942: 4 ops in 2 launches of 2 kernels")
    assert "us modelled on Instinct MI300X" in rows[0]
    for number, launch in enumerate(report["launches"]):
        name, kernel = launch["kernel"], report["kernels"][launch["kernel"]]
        [row] = [row for row in rows if row.startswith(f"{number} {name} ")]
        assert f"{launch['modelled_us']:.1f} {' '.join(launch['source_ops'])} at " in row
        [row] = [row for row in rows if row.startswith(f"{name} 1 {kernel['vgprs']} ")]
        assert f"{kernel['occupancy']}/8 default {kernel['perf_config'].split(',')[0]}" in row
    [edge] = report["unfused"]
    assert f"{edge['reason']} (1): {edge['explanation']}" in rows
    assert f"{edge['producer']} -> {edge['consumer']}" in rows[-1]


def test_repeated_layers_share_a_row_with_their_weights(tmp_path, capsys):
    names = [f"/encoder/layer.{n}/{x}/MatMul" for n in range(6) for x in ("up", "down")]
    onnx.save(chain(*names, "/head/MatMul"), tmp_path / "layers.onnx")
    run(tmp_path / "layers.onnx")
    rows = printed_rows(capsys)
    assert "3.2 KiB of weights" in rows[0]
    [row] = [row for row in rows if row.startswith("encoder/layer.* x6 12 ")]
    assert row.endswith("92% 3.0 KiB")


@pytest.mark.slow
def test_stages_branches_and_loops_are_shown(tmp_path, capsys):
    rocfuse.compile(control_flow.growing()[0]).save(path := tmp_path / "loop.rocfuse")
    run(path)
    rows = printed_rows(capsys)
    assert rows[1] == "Totals count every branch, and one trip of every loop."
    table = "\n".join(rows[5 : rows.index("", 5)])
    expected = [
        r"0 0 \S+ read back \S+, the number of trips at Loop:y",
        r"loop of at most \S+ trips at Loop:y: stages 1-4",
        r"1 each trip 1 \S+ read back \S+, the condition at If:w",
        r"if \S+ at If:w: stage 2, else stage 3",
        r"2 then 2 \S+\n3 else 3 \S+\n4 each trip 4 \S+\n5 5 \S+",
    ]
    assert re.fullmatch("\n".join(expected), table)

    for flags in ([], ["--at=Loop:y=3"]):
        run(path, "--json", *flags)
        launches = json.loads(capsys.readouterr().out)["launches"]
        assert [launch["stage"] for launch in launches] == list(range(6))
        outside, loop, then, otherwise, again, after = (launch["body"] for launch in launches)
        assert (outside, after, again) == (None, None, loop)
        assert len({None, loop, then, otherwise}) == 4


def test_names_are_neither_markup_nor_escapes(program, capsys):
    run(program)
    text = capsys.readouterr().out
    assert r"[bold red]markup[/] :smile: \x1b[2J\x07\u202e" in text
    assert text.replace("\n", "").isprintable()


def test_json_is_the_report(model, program, capsys):
    run(model, "--json")
    report = json.loads(capsys.readouterr().out)
    assert report == rocfuse.load(program).report()
    assert tuple(op["place"] for op in report["graph"]["ops"]) == NAMES


def test_a_programs_plan_can_be_edited_and_replayed(model, program, tmp_path, capsys):
    run(program, "--save-plan", plan := tmp_path / "plan.json")
    assert plan.read_text().replace("\n", "").isprintable()
    plan.write_text(plan.read_text().replace('"forbid": []', '"forbid": [["softmax.0", "neg.0"]]'))
    run(model, "--plan", plan)
    text = capsys.readouterr().out
    assert "3 launches" in text
    assert "forbidden (1): the plan file forbids this fusion" in text
    with pytest.raises(rocfuse.Error, match="--plan is for a model"):
        run(program, "--plan", plan)


@pytest.mark.parametrize("flag", ["--html", "--save-plan"])
def test_the_model_is_not_overwritten(program, flag):
    with pytest.raises(rocfuse.Error, match="would overwrite the program"):
        run(program, flag, program)


WITHOUT_MLIR = """
import argparse, sys
sys.modules["flydsl"] = sys.modules["onnx"] = None
from rocfuse.tools.commands import explain
explain.add_arguments(parser := argparse.ArgumentParser())
explain.run(parser.parse_args(sys.argv[1:2]))
explain.run(parser.parse_args())
"""


def test_a_program_is_explained_without_mlir(program, tmp_path):
    page, plan = tmp_path / "page.html", tmp_path / "plan.json"
    command = [sys.executable, "-c", WITHOUT_MLIR, program, "--html", page, "--save-plan", plan]
    assert "1 unfused edge" in subprocess.check_output(command, text=True)
    assert json.loads(plan.read_text())["version"] == 1
    # Of the page's own two scripts; the names add none.
    assert page.read_text().count("<script") == page.read_text().count("</script") == 2
