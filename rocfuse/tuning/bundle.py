"""A bundle of candidates, to be measured on another machine. It is a zip, and holds no pickle.

`tuning.json` lists the kernels. Each has two members: `N.json` describes it and its candidates,
and `N.bin` holds all their code, which is so alike that it compresses well together. No tensor is
stored: the inputs come from a seed, and the right answers from the reference.
"""

import dataclasses
import json
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocfuse.checking import zips
from rocfuse.checking.reference.rules import RULES
from rocfuse.runtime.format import schema
from rocfuse.runtime.format.validation import validate_plan, validate_stored
from rocfuse.support import files
from rocfuse.support.errors import Error
from rocfuse.tuning.candidates import Candidate, Subject, plan_at

FORMAT, FORMAT_VERSION = "rocfuse-tuning", 1
_INDEX = "tuning.json"
_MOST_BYTES = 2 << 30
"""The limit on one kernel's code. An exhaustive space has thousands of candidates."""
_WHAT = "tuning bundle"


@dataclass(frozen=True)
class BundleIndex:
    format: str
    version: int
    arch: str
    generator: str
    candidates: tuple[int, ...]
    """How many each kernel has."""


@dataclass(frozen=True)
class _Stored:
    subject: Subject
    candidates: tuple[Candidate, ...]


def write(
    path: Path, arch: str, generator: str, searches: Iterable[tuple[Subject, Iterable[Candidate]]]
) -> BundleIndex:
    counts = []
    with (
        files.replacing(path, "bundle") as stream,
        zipfile.ZipFile(stream, "w", zipfile.ZIP_LZMA) as archive,
    ):
        for number, (subject, candidates) in enumerate(searches):
            stored = _Stored(subject, tuple(candidates))
            for suffix, data in zip(("json", "bin"), _encoded(stored)):
                archive.writestr(f"{number}.{suffix}", data)
            counts.append(len(stored.candidates))
        index = BundleIndex(FORMAT, FORMAT_VERSION, arch, generator, tuple(counts))
        archive.writestr(_INDEX, json.dumps(index, default=schema.encode))
    return index


def _encoded(stored: _Stored) -> tuple[bytes, bytes]:
    code = bytearray()

    def encode(value: object) -> Any:
        if isinstance(value, bytes):
            code.extend(value)
            return {"$span": [len(code) - len(value), len(code)]}
        return vars(value) if dataclasses.is_dataclass(value) else schema.encode(value)

    return json.dumps(stored, default=encode).encode(), bytes(code)


def is_bundle(path: Path) -> bool:
    try:
        if not path.is_file():
            return False  # what is read from a pipe is gone
        with zips.opened(path, _WHAT) as archive:
            return _INDEX in archive.namelist()
    except (OSError, Error):
        return False


class Bundle:
    def __init__(self, path: Path) -> None:
        self.path = path
        files.protect(path, "bundle")
        with zips.opened(self.path, _WHAT) as archive:
            data = json.loads(zips.read(archive, _INDEX))
            if data["format"] != FORMAT or data["version"] != FORMAT_VERSION:
                raise Error(
                    f"the bundle has format version {data['version']!r}, not {FORMAT_VERSION}; "
                    "prepare it with the version of rocfuse that is to measure it"
                )
            self.index: BundleIndex = schema.decode(BundleIndex, data, _INDEX)

    def read(self, number: int) -> tuple[Subject, tuple[Candidate, ...]]:
        with zips.opened(self.path, _WHAT) as archive:
            code = zips.read(archive, f"{number}.bin", _MOST_BYTES)
            data = json.loads(
                zips.read(archive, f"{number}.json"),
                object_hook=lambda x: code[slice(*x["$span"])] if "$span" in x else x,
            )
            stored: _Stored = schema.decode(_Stored, data, f"{number}.json")
            _validate(stored)
        return stored.subject, stored.candidates


def _validate(stored: _Stored) -> None:
    if not (samples := stored.subject.samples):
        raise Error("the bundle is damaged: a kernel has no shapes to be tried at")
    for name in sorted({step.op.name for x in samples for step in x.listing.steps} - RULES.keys()):
        raise Error(f"this rocfuse has no reference for '{name}'")
    for candidate in stored.candidates:
        if len(candidate.manifests) != (candidate.status == "passed"):
            raise Error(f"the bundle is damaged: candidate {candidate.config} has no code")
        for manifest in candidate.manifests:
            validate_stored(manifest, {})
            for sample in samples:
                plan, listing = plan_at(manifest, sample.values), sample.listing
                validate_plan(plan.manifest)
                tensors = [*listing.arguments, *listing.result_types()]
                if [*plan.inputs.values(), *plan.outputs.values()] != tensors:
                    raise Error(
                        f"the bundle is damaged: candidate {candidate.config} has other tensors"
                    )
