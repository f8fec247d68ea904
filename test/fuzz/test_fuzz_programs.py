"""Damaged .rocfuse files: each gives an Error, or a Program that can be used in every way."""

import json
import random

import numpy as np
import pytest
from support.archives import compiled_layers, members_of, write_members
from support.fuzzing import SEEDS, damaged_bytes, damaged_data

import rocfuse
from rocfuse.tools.main import main


@pytest.fixture(params=["gfx942", "sm_90"])
def path(request, tmp_path):
    compiled_layers(request.param).save(tmp_path / "model.rocfuse")
    return tmp_path / "model.rocfuse"


def loaded(path):
    try:
        return rocfuse.load(path)
    except rocfuse.Error as error:
        assert error.where == str(path)
        return None


@pytest.mark.slow
@SEEDS
def test_damage_to_the_file_never_changes_the_program(seed, path):
    chance, intact, refusals = random.Random(seed), path.read_bytes(), 0
    for _ in range(300):
        path.write_bytes(damaged_bytes(intact, chance))
        if program := loaded(path):
            program.save(path)
            assert path.read_bytes() == intact
        refusals += program is None
    assert refusals > 150


@SEEDS
def test_damaged_members_with_the_right_checksums(seed, path):
    chance, members, outcomes = random.Random(seed), members_of(path), set()
    names = [name for name, data in members.items() if data]
    for _ in range(200):
        name = chance.choice(names)
        write_members(path, members | {name: damaged_bytes(members[name], chance)})
        outcomes.add(loaded(path) is None)
    assert outcomes == {False, True}


@pytest.mark.slow
@SEEDS
def test_damaged_manifests_with_the_right_checksums(seed, path, capfd):
    chance, members, accepted = random.Random(seed), members_of(path), 0
    header = json.loads(members["manifest.json"])
    explanation = header["program"].pop("explanation")
    for _ in range(200):
        damaged = damaged_data(header, chance)
        if isinstance(damaged.get("program"), dict):
            damaged["program"]["explanation"] = explanation
        write_members(path, members | {"manifest.json": json.dumps(damaged)})
        if program := loaded(path):
            accepted += 1
            json.dumps(program.report())
            for name, tensor in program.manifest.types("weight").items():
                assert program.weight(name).shape == tensor.shape
            if accepted % 4 == 0:
                flags = ["--random", "--device", "sim", "-o", f"{path}.npz"]
                assert main(["run", str(path), *flags]) == 0, capfd.readouterr().err
                assert all(np.isfinite(y).all() for y in np.load(f"{path}.npz").values())
    assert 4 <= accepted < 100


@pytest.mark.slow
@SEEDS
def test_damaged_explanations(seed, tmp_path):
    compiled_layers("gfx942").save(path := tmp_path / "model.rocfuse")
    chance, members, statuses = random.Random(seed), members_of(path), set()
    header = json.loads(members["manifest.json"])
    explanation = header["program"]["explanation"]
    outputs = ["--html", f"{path}.html", "--save-plan", f"{path}.json"]
    for _ in range(80):
        header["program"]["explanation"] = damaged_data(explanation, chance)
        write_members(path, members | {"manifest.json": json.dumps(header)})
        statuses.add(main(["explain", str(path), *chance.choice([[], outputs])]))
    assert statuses == {0, 1}
