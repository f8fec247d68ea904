"""Tuning outlives an upgrade. The samples were written by the release that names their folder."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import astuple

import pytest
from support.stored_models import RELEASE

import rocfuse
from rocfuse.storage.database import Database, default_path
from rocfuse.tuning.bundle import Bundle


@pytest.fixture
def released_database():
    default_path().parent.mkdir(parents=True)
    return shutil.copy(RELEASE / "tuning.db", default_path())


def test_a_released_database_opens_whole(released_database, tmp_path):
    with closing(sqlite3.connect(released_database)) as connection:
        kernels, trials, entries = (
            set(connection.execute(f"SELECT * FROM {table}"))
            for table in ("kernels", "trials", "entries")
        )
    with Database() as old, Database(tmp_path / "new.db", writable=True) as new:
        assert new.merge(old) == len(entries) > 0
        for database in (old, new):
            assert set(map(astuple, database.kernels().values())) == kernels
            assert {(*astuple(x.key), *astuple(x)[1:]) for x in database.trials()} == trials
            assert {(*astuple(x.key), *astuple(x)[1:]) for x in database.entries()} == entries


def test_a_released_bundle_is_measured(script):
    _, candidates = Bundle(RELEASE / "candidates.zip").read(0)
    script(100, 90, 50, 90, 90, 90, 90, 90)
    [kernel] = rocfuse.tune(RELEASE / "candidates.zip")["kernels"].values()
    assert kernel["tried"] == {"passed": 8} and kernel["perf_config"] == candidates[2].config
