"""The folder of entries: damage, the size limit, and folders that cannot be written."""

import ast
import errno
import os
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from rocfuse.storage import encoding
from rocfuse.storage.cache import Cache, key_of
from rocfuse.storage.cache import cache_folder as chosen_folder
from rocfuse.support import version
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.usefixtures("cache_folder")

A, B = key_of("a"), key_of("b")


def put(cache, key, data):
    cache.write(key, [memoryview(data)])


def test_the_folder_follows_the_environment(cache_folder, monkeypatch, tmp_path):
    assert chosen_folder() == cache_folder
    monkeypatch.setenv("ROCFUSE_CACHE_DIR", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert chosen_folder() == tmp_path / ".cache" / "rocfuse"


def test_the_version_names_the_pinned_package():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert version.BINDINGS in project["dependencies"]
    assert project.get("version", version.VERSION) == version.VERSION


def test_the_generators_version_covers_all_that_it_imports():
    """But for these, which move code and data about and decide none of it."""
    plumbing = {f"support/{x}" for x in ("errors", "imports", "isolation", "processes", "progress")}
    plumbing |= {"runtime", "storage"}
    imported = set()
    for name in version._modules():
        if name.startswith(version._GENERATOR):
            for node in ast.walk(ast.parse((version._PACKAGE / name).read_text())):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("rocfuse"):
                    for path in (f"{node.module}.{x.name}".split(".")[1:] for x in node.names):
                        imported.add("/".join(path[: 2 if path[0] == "support" else 1]))
    assert imported - plumbing == {x.removesuffix(".py").rstrip("/") for x in version._GENERATOR}


def test_an_entry_is_its_parts_joined():
    Cache().write(A, [memoryview(b"one"), memoryview(b""), memoryview(b"two")])
    assert Cache().read(A) == b"onetwo"
    assert Cache().read(B) is None


def test_every_truncation_and_every_changed_byte_is_a_miss():
    put(cache := Cache(), A, b"contents")
    whole = (cache.folder / A).read_bytes()
    cut = (whole[:size] for size in range(len(whole)))
    changed = (whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole)))
    for damaged in (*cut, *changed, whole + b"\0"):
        (cache.folder / A).write_bytes(damaged)
        assert cache.read(A) is None
    put(cache, A, b"contents")
    assert cache.read(A) == b"contents"


def test_an_entry_under_another_name_is_a_miss():
    put(cache := Cache(), A, b"contents")
    (cache.folder / A).rename(cache.folder / B)
    assert cache.read(B) is None


def test_a_link_or_a_pipe_in_the_folder_is_replaced_and_not_followed(tmp_path):
    (cache := Cache()).folder.mkdir(parents=True)
    (precious := tmp_path / "precious").write_text("kept")
    (cache.folder / A).symlink_to(precious)
    os.mkfifo(cache.folder / B)
    for key in (A, B):
        assert cache.read(key) is None
        put(cache, key, b"new")
        assert cache.read(key) == b"new"
    assert precious.read_text() == "kept"


def test_the_entries_unused_for_longest_make_room():
    keys = [key_of(number) for number in range(6)]
    with Cache(limit=4500) as cache:
        for age, key in enumerate(reversed(keys)):
            put(cache, key, bytes(1000))
            os.utime(cache.folder / key, (0, time.time() - 10 - age))
        cache.read(keys[0])
    assert [n for n, key in enumerate(keys) if cache.read(key)] == [0, 3, 4, 5]
    assert cache.usage() == (4, 4 * (cache.folder / keys[0]).stat().st_size, 4500)


def test_an_entry_too_large_for_the_limit_is_not_kept():
    put(cache := Cache(limit=4000), A, bytes(1001))
    assert cache.usage().entries == 0


def test_only_its_own_abandoned_files_are_removed():
    with Cache(limit=100) as cache:
        put(cache, A, b"")
        for name in (".rocfuse-01.partial", "notes.txt"):
            (cache.folder / name).write_bytes(bytes(1000))
            os.utime(cache.folder / name, (0, 0))
        (cache.folder / ".rocfuse-02.partial").touch()
    assert {x.name for x in cache.folder.iterdir()} == {A, "notes.txt", ".rocfuse-02.partial"}


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES, errno.ENOSPC])
def test_a_folder_that_cannot_be_written_warns_once_and_is_still_read(number, monkeypatch):
    put(Cache(), A, b"old")

    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "open", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    with pytest.warns(UserWarning, match=os.strerror(number)) as caught, Cache() as cache:
        put(cache, A, b"new")
        put(cache, B, b"new")
    assert len(caught) == 1
    assert cache.read(A) == b"old"


@dataclass(frozen=True)
class Record:
    name: str
    data: Any


def test_arrays_and_unusual_values_survive_encoding():
    arrays = [
        np.arange(6, dtype=np.float32).reshape(2, 3).T,
        np.broadcast_to(np.int64(7), (2, 2)),
        np.array(True),
        np.empty((0, 3), np.float16),
        np.ones(3, DType.BF16.numpy),
    ]
    entry = b"".join(encoding.encode(Record("\udcff", [2**80, b"\0", *arrays])))
    record = encoding.decode(Record, memoryview(entry))
    assert (record.name, record.data[:2]) == ("\udcff", [2**80, b"\0"])
    for found, array in zip(record.data[2:], arrays, strict=True):
        assert found.dtype == array.dtype and np.array_equal(found, array)
    assert encoding.decode(Record, memoryview(entry[:-1])) is None
