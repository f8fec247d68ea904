"""The .rocfuse file: a zip of a manifest, kernels and weights. See docs/reference/formats.md."""

import json
import os
import struct
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rocfuse.runtime.format import schema
from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.format.packing import raw_bytes
from rocfuse.runtime.format.validation import validate_stored
from rocfuse.runtime.weights import Owned
from rocfuse.support import files
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array, TensorType

VERSION = 3
"""It adds `fallback`, `checks` and the packing step `reduce_max`. A Program with none of them has
version 2, which 0.1.0 reads."""
_FIRST_VERSION = 2
MAX_MEMBER_BYTES = 256 << 20
"""The limit for every member but a weight, whose size the manifest states."""
MAX_GROWTH = 64
"""How many times the file's size its members may unpack to, beyond `MAX_MEMBER_BYTES`."""

_HEADER = "manifest.json"
_KERNEL_BINARIES = {"binary": "code", "cubin": "cubin"}
_KERNEL_TEXTS = {"source": "source.mlir", "target_ir": "target.mlir"}
_CHUNK_BYTES = 1 << 22
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    OverflowError,
    RuntimeError,
    ValueError,
)


@dataclass(frozen=True)
class Contents:
    manifest: Manifest
    parameters: Mapping[str, Array] | None
    literals: Mapping[str, Array]


@dataclass(frozen=True)
class _Header:
    format: str
    version: int
    has_parameters: bool
    literals: Mapping[str, TensorType]
    program: Manifest


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    manifest, parameters = contents.manifest, contents.parameters
    literal_types = {name: TensorType.of(array) for name, array in contents.literals.items()}
    reduces = any(step.op == "reduce_max" for step in manifest.packing)
    version = VERSION if manifest.fallback or manifest.checks or reduces else _FIRST_VERSION
    header = schema.encode(
        _Header("rocfuse", version, parameters is not None, literal_types, manifest)
    )
    header["program"] = schema.encode(manifest) | {
        "kernels": {
            name: {k: v for k, v in schema.encode(kernel).items() if k not in _KERNEL_TEXTS}
            for name, kernel in manifest.kernels.items()
        }
    }
    if manifest.template is None:
        del header["program"]["template"]
    members = {_HEADER: json.dumps(header, default=schema.encode).encode()}
    for index, kernel in enumerate(manifest.kernels.values()):
        for field, member in _KERNEL_BINARIES.items():
            members[f"kernels/{index}/{member}"] = getattr(kernel, field)
        for field, member in _KERNEL_TEXTS.items():
            members[f"kernels/{index}/{member}"] = getattr(kernel, field).encode()
    arrays = {f"literals/{i}": array for i, array in enumerate(contents.literals.values())}
    if parameters is not None:
        arrays |= {f"parameters/{i}": parameters[k] for i, k in enumerate(manifest.parameters)}

    with files.replacing(path, "program") as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, data in members.items():
            archive.writestr(_entry(name), data, zipfile.ZIP_DEFLATED)
        for name, array in arrays.items():
            with archive.open(_entry(name), "w", force_zip64=True) as sink:
                sink.write(raw_bytes(array).data)


def _entry(name: str) -> zipfile.ZipInfo:
    """A member with no trace of when or where it was written."""
    entry = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
    entry.create_system, entry.external_attr = 3, 0o100644 << 16
    return entry


def read(path: str | os.PathLike[str], with_parameters: bool = True) -> Contents:
    files.protect(path := files.as_path(path), "program")
    try:
        with path.open("rb") as stream:
            if stream.read(2) != b"PK":
                raise Error("not a .rocfuse file")
            with zipfile.ZipFile(stream) as archive:
                return _read_contents(archive, stream.seek(0, os.SEEK_END), with_parameters)
    except Error as problem:
        message = problem.message
    except OSError as problem:
        message = f"cannot read the file: {problem.strerror or problem}"
    except MemoryError:
        message = "not enough memory to load the file"
    except _DAMAGE as problem:
        message = f"the file is damaged or cut short: {problem}"
    raise Error(message, str(path))


def _read_contents(archive: zipfile.ZipFile, file_bytes: int, with_parameters: bool) -> Contents:
    if _HEADER not in archive.namelist():
        raise Error(f"not a .rocfuse file: it has no {_HEADER}")
    _check_directory(archive, file_bytes)
    data = json.loads(_read_bytes(archive, _HEADER))
    if not isinstance(data, dict) or data.get("format") != "rocfuse":
        raise Error(f"not a .rocfuse file: its {_HEADER} is of another kind")
    version = schema.decode(int, data.get("version"), "version")
    if not _FIRST_VERSION <= version <= VERSION:
        advice = "upgrade rocfuse" if version > VERSION else "compile the model again"
        raise Error(f"the file has format version {version}, not {VERSION}; {advice}")
    program = schema.decode(dict, data.get("program"), "manifest.program")
    program.setdefault("template", None)
    _attach_code(archive, program)
    header: _Header = schema.decode(_Header, data, "manifest")
    validate_stored(header.program, header.literals)
    if not header.has_parameters and "parameters/0" in archive.namelist():
        raise Error("invalid program: the file has weights, but its manifest says that it has none")
    parameters = None
    if header.has_parameters and with_parameters:
        parameters = _read_arrays(archive, "parameters", header.program.parameters)
    return Contents(header.program, parameters, _read_arrays(archive, "literals", header.literals))


def _check_directory(archive: zipfile.ZipFile, file_bytes: int) -> None:
    """Reject a small file that would unpack to a great deal of memory."""
    entries = archive.infolist()
    if len(set(archive.namelist())) < len(entries):
        raise zipfile.BadZipFile("two members have one name")
    if sum(entry.file_size for entry in entries) > MAX_GROWTH * file_bytes + MAX_MEMBER_BYTES:
        raise Error(f"the members unpack to more than {MAX_GROWTH} times the size of the file")


def _attach_code(archive: zipfile.ZipFile, program: dict[str, Any]) -> None:
    """Fills in the kernels' fields that are members of their own."""
    where = "manifest.program.kernels"
    for index, (name, kernel) in enumerate(
        schema.decode(dict, program.get("kernels"), where).items()
    ):
        schema.decode(dict, kernel, f"{where}[{name!r}]")
        for field, member in _KERNEL_BINARIES.items():
            kernel[field] = _read_bytes(archive, f"kernels/{index}/{member}")
        for field, member in _KERNEL_TEXTS.items():
            kernel[field] = _read_bytes(archive, f"kernels/{index}/{member}").decode()


def _read_bytes(archive: zipfile.ZipFile, name: str) -> bytes:
    entry = _find(archive, name)
    if entry.file_size > MAX_MEMBER_BYTES:
        raise Error(f"member {name} is larger than {MAX_MEMBER_BYTES >> 20} MiB")
    return _read_member(archive, entry).tobytes()


def _read_arrays(
    archive: zipfile.ZipFile, folder: str, types: Mapping[str, TensorType]
) -> dict[str, Array]:
    arrays = Owned()
    for index, (name, type) in enumerate(types.items()):
        entry = _find(archive, f"{folder}/{index}")
        if entry.file_size != type.bytes:
            raise Error(f"weight {name!r} has {entry.file_size} bytes; a {type} has {type.bytes}")
        arrays[name] = _read_member(archive, entry).view(type.dtype.numpy).reshape(type.shape)
    return arrays


def _find(archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    try:
        entry = archive.getinfo(name)
    except KeyError:
        raise zipfile.BadZipFile(f"member {name} is missing") from None
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile(f"member {name} is neither stored nor deflated")
    return entry


def _read_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Array:
    """Reads in pieces, to hold a large weight only once. The last piece checks the CRC-32."""
    data = np.empty(entry.file_size, np.uint8)
    with archive.open(entry) as source:
        for start in range(0, max(data.size, 1), _CHUNK_BYTES):
            piece = np.frombuffer(source.read(_CHUNK_BYTES), np.uint8)
            if piece.size != min(_CHUNK_BYTES, data.size - start):
                raise zipfile.BadZipFile(f"member {entry.filename} ends early")
            data[start : start + piece.size] = piece
    return data
