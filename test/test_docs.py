"""The manual: its examples run, its links lead somewhere, and its generated parts are current.

A page's `python` blocks run in one namespace, and the lines of its `sh` and `console` blocks that
call rocfuse or an example must succeed. They start in a folder with `examples/`, `model.mlir` and
`model.onnx`. A word after a block's language sets it apart: `slow` runs only as a large test,
`gpu` needs a GPU, and `sketch` is a signature or a fragment.
"""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from rocfuse.tools import main, opt

pytestmark = pytest.mark.sweep

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*) ?(.*)\n((?:.*\n)*?)```$", re.MULTILINE)
TOOLS = {"rocfuse": main.main, "rocfuse-opt": opt.main}


def examples(page, *marks):
    blocks = BLOCK.findall(page.read_text())
    return [b for b in blocks if b[0] in ("python", "sh", "console") and b[1] in marks]


def pages(paths):
    return pytest.mark.parametrize(
        "page", list(paths), ids=lambda page: str(page.relative_to(ROOT))
    )


@pytest.fixture
def folder(tmp_path, monkeypatch, cache_folder):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "examples" / "residual_block.mlir", tmp_path / "model.mlir")
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        dense (float[batch, 16] x) => (float[batch, 8] y) {
            product = MatMul(x, w)
            y = Relu(product)
        }""")
    weights = np.linspace(-1, 1, 128, dtype=np.float32).reshape(16, 8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)


def run_examples(page, *marks):
    namespace = {"__name__": "__main__"}
    for language, _, text in examples(page, *marks):
        if language == "python":
            exec(compile(text, page.name, "exec"), namespace)
            continue
        for line in text.replace("\\\n", " ").splitlines():
            if language == "sh" or line.startswith("$ "):
                run_command(line.removeprefix("$ "))


def run_command(line):
    command, *words = shlex.split(line, comments=True) or [""]
    if command in TOOLS:
        assert TOOLS[command](words) == 0, line
    elif line.startswith("python examples/"):
        subprocess.run([sys.executable, *words], check=True)


@pages(page for page in PAGES if examples(page, ""))
def test_the_examples_run(page, folder):
    run_examples(page, "")


@pytest.mark.large
@pages(page for page in PAGES if examples(page, "slow"))
def test_the_slow_examples_run(page, folder):
    run_examples(page, "", "slow")


def test_the_other_examples_are_marked_and_are_python():
    for page in PAGES:
        assert {mark for _, mark, _ in BLOCK.findall(page.read_text())} <= {
            "",
            "slow",
            "gpu",
            "sketch",
        }
        for language, _, text in examples(page, "gpu"):
            if language == "python":
                compile(text, page.name, "exec")


def test_the_generated_parts_are_current():
    updated = runpy.run_path(str(ROOT / "scripts" / "update_docs.py"))["updated"]
    stale = [page.name for page in PAGES if updated(page.read_text()) != page.read_text()]
    assert not stale, "run python scripts/update_docs.py"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
