"""Whole Programs in the cache. Finding one needs neither MLIR nor ONNX.

A key says what was asked for. What the compile then turned out to depend on (the toolchain, tuning
entries and files of weights) is noted in the entry, and checked when that is found. Weights that
lie in the model's files are not stored again: the entry says where they are.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rocfuse.driver.options import Options
from rocfuse.frontends.model import Model
from rocfuse.lowering.codegen.toolchain import toolchain_version
from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.program import Program
from rocfuse.runtime.weights import Owned, fingerprint
from rocfuse.storage import encoding, lookups
from rocfuse.storage.cache import Cache, key_of
from rocfuse.storage.model_files import Extent
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import architecture
from rocfuse.types.datatypes import Array, TensorType


@dataclass(frozen=True)
class _Entry:
    manifest: Manifest
    literals: Mapping[str, Any]
    toolchain: str | None
    tuning: Mapping[str, Any]
    extents: tuple[tuple[Extent, str], ...] = ()
    """What was read from files of weights, and its SHA-256."""
    located: Mapping[str, tuple[int, int]] | None = None
    """Each parameter's place, as an index into `_regions` and an offset in that region."""
    stored: Mapping[str, Any] | None = None
    """The other parameters."""
    named: tuple[str, ...] = ()
    """The model's files of weights, which no output may replace."""


def model_key(model: Model, options: Options) -> str | None:
    """Return None for what cannot be read twice or at once: a plan in a pipe, a huge ModelProto."""
    if model.oversized is not None:
        return None
    plan = b""
    if options.plan is not None:
        try:
            if not options.plan.is_file():
                return None
            with options.plan.open("rb") as stream:
                plan = hashlib.file_digest(stream, "sha256").digest()
        except OSError:
            return None
    # A report places MLIR's ops by the file's name, and ONNX's by their own.
    name = None if model.is_onnx else model.name
    return key_of("model", model.digest, name, model.path is None, _in_order(options), plan)


def callers_key(key: str, options: Options) -> str:
    return key_of("caller", key, _in_order(options))


def find(cache: Cache, key: str, model: Model | None) -> Program | None:
    """The Program has the weights of `model`, or without one is not bound."""
    entry = encoding.decode(_Entry, cache.read(key))
    if entry is None or not _is_current(entry):
        return None
    try:
        if model is None:
            return Program(entry.manifest, None, Owned(entry.literals))
        model.note_files(entry.named)
        # A miss must not leave the model depending on what only this entry has read.
        if (parameters := _parameters(entry, model.afresh())) is None:
            return None
        return Program(entry.manifest, parameters, Owned(entry.literals))
    except Error:
        return None  # compiling says what is wrong


def keep(
    cache: Cache, key: str, program: Program, tuning: lookups.Answers, model: Model | None
) -> None:
    """Cache a Program. Without a `model`, its reader must supply the parameters."""
    manifest, contents = program.manifest, program.contents()
    toolchain = toolchain_version(architecture(manifest.arch))
    entry = _Entry(manifest, contents.literals, toolchain, tuning)
    if model is not None:
        parameters = contents.parameters or {}
        located = _locate(parameters, _regions(model))
        stored = {name: array for name, array in parameters.items() if name not in located}
        extents = tuple((at, fingerprint(data).sha256) for at, data in model.extents.items())
        named = tuple(sorted(model.named))
        entry = replace(entry, extents=extents, located=located, stored=stored, named=named)
    cache.write(key, encoding.encode(entry))


def _in_order(options: Options) -> Options:
    return replace(options, shapes=dict(sorted(options.shapes.items(), key=ascii)))


def _is_current(entry: _Entry) -> bool:
    """Whether the entry is still valid. A machine with no compiler accepts any toolchain."""
    toolchain = toolchain_version(architecture(entry.manifest.arch))
    return toolchain in (None, entry.toolchain) and lookups.still_holds(entry.tuning)


def _regions(model: Model) -> list[Array]:
    return [np.frombuffer(model.contents, np.uint8), *model.extents.values()]


def _locate(parameters: Mapping[str, Array], regions: list[Array]) -> dict[str, tuple[int, int]]:
    """Find weights in files by address, as a weight that is read from a file stays a view of it."""
    starts = sorted((region.ctypes.data, number) for number, region in enumerate(regions))
    located = {}
    for name, array in parameters.items():
        start, number = starts[bisect_right(starts, (array.ctypes.data, len(regions))) - 1]
        offset = array.ctypes.data - start
        if array.flags.c_contiguous and 0 <= offset <= regions[number].nbytes - array.nbytes:
            located[name] = number, offset
    return located


def _parameters(entry: _Entry, model: Model) -> Owned | None:
    if any(fingerprint(model.read(extent)).sha256 != sha256 for extent, sha256 in entry.extents):
        return None
    regions, types = _regions(model), entry.manifest.parameters
    located = (entry.located or {}).items()
    views = {name: _view(regions[number], at, types[name]) for name, (number, at) in located}
    return Owned(views | dict(entry.stored or {}))


def _view(region: Array, offset: int, tensor: TensorType) -> Array:
    return region[offset : offset + tensor.bytes].view(tensor.dtype.numpy).reshape(tensor.shape)
