"""What long work writes to a log."""

import logging
from pathlib import Path

import rocfuse
from rocfuse.support import progress
from rocfuse.tools.main import main

MODEL = Path(__file__).parents[2] / "examples" / "residual_block.mlir"


def test_a_line_is_written_only_after_a_quiet_while():
    lines, times = [], iter([100, 101, 114, 116, 120, 131])
    report = progress.logged(lines.append, times.__next__)
    for done in range(4):
        report("Generating code", done, 4)
    report("Saving", 0, 0)
    assert lines == ["Generating code: 2 of 4 (16 s so far)", "Saving (31 s so far)"]


def test_a_long_compile_reports_to_a_pipe_and_to_the_logger(monkeypatch, capsys, caplog, tmp_path):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    assert main(["compile", str(MODEL), "--arch=gfx942", "-o", str(tmp_path / "out.rocfuse")]) == 0
    shown = capsys.readouterr()
    assert "rocfuse: Fusing (" in shown.err and "Fusing" not in shown.out
    with caplog.at_level(logging.INFO, "rocfuse"):
        rocfuse.compile(MODEL, fusion="graph", cache=False)
    assert "Generating code: 2 of 2" in caplog.text
