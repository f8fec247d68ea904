"""Damaged models: each gives a result or an Error, in the reader and in what follows it."""

import io
import random
import re
from pathlib import Path

import numpy as np
import pytest
from support.fuzzing import SEEDS, damaged_bytes, damaged_text
from support.onnx_models import imported, model_of, node

import rocfuse
from rocfuse import mlir
from rocfuse.dialects.syntax.printer import print_module
from rocfuse.dialects.syntax.reader import parse
from rocfuse.lowering.codegen import pool

LIT = Path(__file__).parents[1] / "lit"
CHUNKS = [
    re.sub(r"(?m)^\s*//.*\n", "", chunk)
    for path in sorted(LIT.rglob("*.mlir"))
    for chunk in path.read_text().split("// -----\n")
    if "func.func" in chunk and "expected-error" not in chunk
]
EVERY_FORM = re.sub(r"//.*", "", (LIT / "dialects/round-trip.mlir").read_text())


def read(source):
    return parse(source, "model", mlir.new_context())


def is_read(source):
    """What is read prints, and reads back the same."""
    try:
        text = print_module(read(source))
    except rocfuse.Error as error:
        assert error.where
        return False
    assert print_module(read(text)) == text
    return True


@pytest.mark.slow
@SEEDS
@pytest.mark.parametrize("generic", [False, True])
def test_text(seed, generic):
    chance = random.Random(seed)
    text = print_module(read(EVERY_FORM), generic=True) if generic else EVERY_FORM
    assert {is_read(damaged_text(text, chance)) for _ in range(100)} == {False, True}


@pytest.mark.slow
@SEEDS
def test_bytecode(seed):
    chance, stream = random.Random(seed), io.BytesIO()
    read(EVERY_FORM).operation.write_bytecode(stream)
    assert {is_read(damaged_bytes(stream.getvalue(), chance)) for _ in range(60)} == {False, True}


class ReachedCodeGeneration(Exception):
    pass


@pytest.mark.slow
@SEEDS
def test_text_through_the_passes(seed, monkeypatch):
    def stop(*_, **__):
        raise ReachedCodeGeneration

    monkeypatch.setattr(pool, "run_jobs", stop)
    chance, outcomes = random.Random(seed), set()
    for _ in range(150):
        text = damaged_text(chance.choice(CHUNKS), chance) + "\n"
        try:
            rocfuse.compile(text, fusion=chance.choice(["graph", "chains"]), cache=False)
        except (rocfuse.Error, ReachedCodeGeneration) as outcome:
            outcomes.add(type(outcome) is ReachedCodeGeneration)
        except Exception as problem:
            problem.add_note(text)
            raise
    assert outcomes == {False, True}


@pytest.mark.slow
@SEEDS
def test_onnx_files(seed, tmp_path):
    nodes = [node("Conv", "x w", "c", pads=[1] * 4), node("Reshape", "c s", "r"), node("Erf", "r")]
    weights = {"w": np.ones((2, 2, 3, 3), np.float32), "s": [2, -1]}
    intact = model_of(nodes, {"x": (1, 2, 4, 4)}, initializers=weights).SerializeToString()
    chance, path, refusals = random.Random(seed), tmp_path / "model.onnx", 0
    for _ in range(300):
        path.write_bytes(damaged_bytes(intact, chance))
        try:
            imported(path)
        except rocfuse.Error as error:
            assert error.where == str(path)
            refusals += 1
    assert 0 < refusals < 300
