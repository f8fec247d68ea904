"""Damaged plan files: each is refused, or gives a valid module."""

import json
import random

import pytest
from support.fuzzing import SEEDS, damaged_bytes, damaged_data
from support.random_graphs import random_graph

import rocfuse
from rocfuse import mlir
from rocfuse.dialects import verifier
from rocfuse.passes.fuse import Fuse


@pytest.mark.slow
@SEEDS
def test_plan_files(seed, tmp_path):
    chance, path, outcomes = random.Random(seed), tmp_path / "plan.json", set()
    text = str(random_graph(seed)[0])

    def fused(**options):
        module = mlir.ir.Module.parse(text, mlir.new_context())
        Fuse("gfx942", **options).run(module)
        verifier.verify(module)

    fused(save_plan=path)
    plan = json.loads(path.read_text())
    del plan["help"]
    ops = [line for group in plan["groups"] for line in group]
    for _ in range(100):
        first = chance.randrange(len(ops))
        edited = plan | {chance.choice(["force", "forbid"]): [ops[first : first + 2]]}
        data = json.dumps(damaged_data(chance.choice([plan, edited]), chance)).encode()
        path.write_bytes(damaged_bytes(data, chance) if chance.random() < 0.2 else data)
        try:
            fused(plan=path)
            outcomes.add(True)
        except rocfuse.Error as error:
            assert error.where.startswith(str(path))
            outcomes.add(False)
    assert outcomes == {False, True}
