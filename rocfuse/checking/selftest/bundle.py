"""The selftest's bundle: a zip of Programs, inputs and right answers. It holds no pickle.

`selftest.json` lists the cases. Every other member is a .rocfuse file or an array's bytes, and is
named by its digest, so that what several cases share is stored once. An array has the first
byte of every element, then the second, and so on, which compresses far better.
"""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rocfuse.checking.compare import Expectation
from rocfuse.runtime.format import schema
from rocfuse.runtime.format.packing import raw_bytes
from rocfuse.runtime.program import Program, load
from rocfuse.support import zips
from rocfuse.support.version import VERSION
from rocfuse.types.datatypes import Array, TensorType

FORMAT = zips.ZipFormat(
    "rocfuse-selftest",
    noun="selftest bundle",
    kind="bundle",
    index="selftest.json",
    versions=(1,),
    remedy="rocfuse selftest --prepare makes one",
    damage=(LookupError, TypeError),
)


@dataclass(frozen=True)
class Trial:
    """A compiled case. Its outputs must be as `expected`, or else equal those of `unfused`."""

    program: Program
    inputs: Sequence[Array]
    expected: Sequence[Expectation]
    labels: Sequence[str]
    unfused: Program | None = None


@dataclass(frozen=True)
class _Stored:
    member: str
    type: TensorType


@dataclass(frozen=True)
class BundledCase:
    name: str
    failure: str | None = None
    """Why the case could not be compiled. It then has nothing else."""
    program: str = ""
    unfused: str | None = None
    inputs: tuple[_Stored, ...] = ()
    expected: tuple[tuple[_Stored, _Stored, _Stored], ...] = ()
    labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class BundleIndex:
    format: str
    version: int
    compiler: str
    """The version of rocfuse that compiled the cases."""
    arch: str
    cases: tuple[BundledCase, ...]


def write(path: Path, arch: str, trials: Iterable[tuple[str, Trial | str]]) -> BundleIndex:
    """Write the bundle. A case that did not compile has its reason instead of a Trial."""
    with FORMAT.writing(path) as archive:
        writer = _Writer(archive)
        entries = tuple(writer.entry(name, trial) for name, trial in trials)
        index = BundleIndex(FORMAT.name, FORMAT.versions[-1], VERSION, arch, entries)
        archive.write(FORMAT.index, json.dumps(index, default=schema.encode))
    return index


class _Writer:
    def __init__(self, archive: zips.ZipWriter) -> None:
        self._zip = archive

    def entry(self, name: str, trial: Trial | str) -> BundledCase:
        if isinstance(trial, str):
            return BundledCase(name, failure=trial)
        return BundledCase(
            name,
            program=self._program(trial.program),
            unfused=None if trial.unfused is None else self._program(trial.unfused),
            inputs=tuple(map(self._array, trial.inputs)),
            expected=tuple(map(self._expectation, trial.expected)),
            labels=tuple(trial.labels),
        )

    def _array(self, array: Array) -> _Stored:
        planes = raw_bytes(array).reshape(array.size, array.itemsize).T
        return _Stored(self._member(planes.tobytes()), TensorType.of(array))

    def _expectation(self, x: Expectation) -> tuple[_Stored, _Stored, _Stored]:
        low, high = (_narrowed(bound, x.value.dtype) for bound in (x.low, x.high))
        return self._array(x.value), self._array(low), self._array(high)

    def _program(self, program: Program) -> str:
        with _scratch_file() as path:
            program.save(path)
            return self._member(path.read_bytes())

    def _member(self, data: bytes) -> str:
        name = hashlib.sha256(data).hexdigest()[:24]
        if name not in self._zip.archive.NameToInfo:
            self._zip.write(name, data)
        return name


@np.errstate(all="ignore")
def _narrowed(bound: Array, dtype: np.dtype[Any]) -> Array:
    """The reference gives bounds in f64, though most fit the result's own type."""
    narrow = bound.astype(dtype)
    return narrow if np.array_equal(narrow.astype(bound.dtype), bound, equal_nan=True) else bound


class Bundle:
    def __init__(self, path: Path) -> None:
        self.path = path
        with FORMAT.reading(path) as archive:
            self.index: BundleIndex = schema.decode(BundleIndex, archive.index(), FORMAT.index)

    def trial(self, entry: BundledCase) -> Trial:
        with FORMAT.reading(self.path) as archive:
            return Trial(
                _program(archive, entry.program),
                [_array(archive, stored) for stored in entry.inputs],
                [Expectation(*(_array(archive, x) for x in three)) for three in entry.expected],
                entry.labels,
                None if entry.unfused is None else _program(archive, entry.unfused),
            )


def _array(archive: zips.ZipReader, stored: _Stored) -> Array:
    dtype = stored.type.dtype
    planes = np.frombuffer(archive.read(stored.member), np.uint8)
    data = planes.reshape(dtype.bytes, stored.type.size).T.flatten()
    return data.view(dtype.numpy).reshape(stored.type.shape)


def _program(archive: zips.ZipReader, member: str) -> Program:
    with _scratch_file() as path:
        path.write_bytes(archive.read(member))
        return load(path)


@contextmanager
def _scratch_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "case.rocfuse"
