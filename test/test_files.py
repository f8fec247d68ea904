"""An output reaches the disk before it gets its name."""

import errno
import os

import pytest

import rocfuse
from rocfuse.support import files


@pytest.fixture
def output(tmp_path):
    (path := tmp_path / "output").write_bytes(b"old")
    return path


def write(path):
    with files.replacing(path, "results") as stream:
        stream.write(b"newer")


def failing(number):
    def sync(_descriptor):
        raise OSError(number, os.strerror(number))

    return sync


def test_the_whole_file_is_synced_before_the_rename(output, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda n: seen.append((os.fstat(n), output.read_bytes())))
    write(output)
    assert [(new.st_size, old) for new, old in seen] == [(5, b"old")]
    assert output.read_bytes() == b"newer"


def test_a_failure_to_sync_keeps_the_old_file(output, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(rocfuse.Error, match="No space left"):
        write(output)
    assert [path.read_bytes() for path in output.parent.iterdir()] == [b"old"]


def test_a_file_system_need_not_be_able_to_sync(output, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    write(output)
    assert output.read_bytes() == b"newer"
