"""A bundle of candidates, to be measured on another machine. It is a zip, and holds no pickle.

`tuning.json` lists the kernels. Each has two members: `N.json` describes it and its candidates,
and `N.bin` holds all their code, which is so alike that it compresses well together. No tensor is
stored: the inputs come from a seed, and the right answers from the reference.
"""

import dataclasses
import json
import lzma
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocfuse.checking.reference.rules import RULES
from rocfuse.runtime.format import schema
from rocfuse.runtime.format.migration import upgraded
from rocfuse.runtime.format.validation import validate_plan, validate_stored
from rocfuse.support import zips
from rocfuse.support.errors import Error
from rocfuse.tuning.candidates import Candidate, Subject, plan_at

FORMAT = zips.ZipFormat(
    "rocfuse-tuning",
    noun="tuning bundle",
    kind="bundle",
    index="tuning.json",
    versions=(1,),
    remedy="rocfuse tune --prepare makes one",
    compression=zipfile.ZIP_LZMA,
    damage=(lzma.LZMAError, LookupError, TypeError),
)
_MOST_BYTES = 2 << 30
"""The limit on one kernel's code. An exhaustive space has thousands of candidates."""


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
    with FORMAT.writing(path) as archive:
        for number, (subject, candidates) in enumerate(searches):
            stored = _Stored(subject, tuple(candidates))
            for suffix, data in zip(("json", "bin"), _encoded(stored)):
                archive.write(f"{number}.{suffix}", data)
            counts.append(len(stored.candidates))
        index = BundleIndex(FORMAT.name, FORMAT.versions[-1], arch, generator, tuple(counts))
        archive.write(FORMAT.index, json.dumps(index, default=schema.encode))
    return index


def _encoded(stored: _Stored) -> tuple[bytes, bytes]:
    code = bytearray()

    def encode(value: object) -> Any:
        if isinstance(value, bytes):
            code.extend(value)
            return {"$span": [len(code) - len(value), len(code)]}
        if dataclasses.is_dataclass(value):
            return {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
        return schema.encode(value)

    return json.dumps(stored, default=encode).encode(), bytes(code)


class Bundle:
    def __init__(self, path: Path) -> None:
        self.path = path
        with FORMAT.reading(path) as archive:
            self.index: BundleIndex = schema.decode(BundleIndex, archive.index(), FORMAT.index)

    def read(self, number: int) -> tuple[Subject, tuple[Candidate, ...]]:
        with FORMAT.reading(self.path) as archive:
            code = archive.read(f"{number}.bin", _MOST_BYTES)
            data = json.loads(
                archive.read(f"{number}.json"),
                object_hook=lambda x: code[slice(*x["$span"])] if "$span" in x else x,
            )
            stored: _Stored = schema.decode(_Stored, data, f"{number}.json")
            stored = _Stored(stored.subject, tuple(map(_upgraded, stored.candidates)))
            _validate(stored)
        return stored.subject, stored.candidates


def _upgraded(candidate: Candidate) -> Candidate:
    return dataclasses.replace(candidate, manifests=tuple(map(upgraded, candidate.manifests)))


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
