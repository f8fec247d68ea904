"""The .rocfuse file: a zip of a manifest, kernels and weights. See docs/reference/formats.md."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rocfuse.runtime.format import schema
from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.format.migration import upgraded
from rocfuse.runtime.format.packing import raw_bytes
from rocfuse.runtime.format.validation import validate_stored
from rocfuse.runtime.weights import Owned
from rocfuse.support import files, zips
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array, TensorType

VERSION = 3
"""It adds stages, workspace offsets, argument sizes, fallbacks and checks for bad data."""
_FIRST_VERSION = 2
MAX_GROWTH = 64
"""How many times the file's size its members may unpack to, beyond the limit for one."""

_FORMAT = zips.ZipFormat(
    "rocfuse",
    noun=".rocfuse file",
    kind="program",
    index="manifest.json",
    versions=(_FIRST_VERSION, VERSION),
    remedy="compile the model again",
)
_KERNEL_BINARIES = {"binary": "code", "cubin": "cubin"}
_KERNEL_TEXTS = {"source": "source.mlir", "target_ir": "target.mlir"}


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
    header = schema.encode(
        _Header(_FORMAT.name, VERSION, parameters is not None, literal_types, manifest)
    )
    header["program"] = schema.encode(manifest) | {
        "kernels": {
            name: {k: v for k, v in schema.encode(kernel).items() if k not in _KERNEL_TEXTS}
            for name, kernel in manifest.kernels.items()
        }
    }
    if manifest.template is None:
        del header["program"]["template"]
    members = {_FORMAT.index: json.dumps(header, default=schema.encode).encode()}
    for index, kernel in enumerate(manifest.kernels.values()):
        for field, member in _KERNEL_BINARIES.items():
            members[f"kernels/{index}/{member}"] = getattr(kernel, field)
        for field, member in _KERNEL_TEXTS.items():
            members[f"kernels/{index}/{member}"] = getattr(kernel, field).encode()
    arrays = {f"literals/{i}": array for i, array in enumerate(contents.literals.values())}
    if parameters is not None:
        arrays |= {f"parameters/{i}": parameters[k] for i, k in enumerate(manifest.parameters)}

    with _FORMAT.writing(path) as archive:
        for name, data in members.items():
            archive.write(name, data)
        for name, array in arrays.items():
            archive.write_uncompressed(name, raw_bytes(array).data)


def read(path: str | os.PathLike[str], with_parameters: bool = True) -> Contents:
    with _FORMAT.reading(files.as_path(path)) as archive:
        return _read_contents(archive, with_parameters)


def _read_contents(archive: zips.ZipReader, with_parameters: bool) -> Contents:
    data = archive.index()
    _check_growth(archive)
    program = schema.decode(dict, data.get("program"), "manifest.program")
    program.setdefault("template", None)
    _attach_code(archive, program)
    header: _Header = schema.decode(_Header, data, "manifest")
    manifest = upgraded(header.program) if header.version == _FIRST_VERSION else header.program
    validate_stored(manifest, header.literals)
    if not header.has_parameters and "parameters/0" in archive:
        raise Error("invalid program: the file has weights, but its manifest says that it has none")
    parameters = None
    if header.has_parameters and with_parameters:
        parameters = _read_arrays(archive, "parameters", manifest.parameters)
    return Contents(manifest, parameters, _read_arrays(archive, "literals", header.literals))


def _check_growth(reader: zips.ZipReader) -> None:
    """Reject a small file that would unpack to a great deal of memory."""
    unpacked = sum(entry.file_size for entry in reader.archive.infolist())
    if unpacked > MAX_GROWTH * reader.file_bytes + zips.MAX_MEMBER_BYTES:
        raise Error(f"the members unpack to more than {MAX_GROWTH} times the size of the file")


def _attach_code(archive: zips.ZipReader, program: dict[str, Any]) -> None:
    """Fills in the kernels' fields that are members of their own."""
    where = "manifest.program.kernels"
    for index, (name, kernel) in enumerate(
        schema.decode(dict, program.get("kernels"), where).items()
    ):
        schema.decode(dict, kernel, f"{where}[{name!r}]")
        for field, member in _KERNEL_BINARIES.items():
            kernel[field] = archive.read(f"kernels/{index}/{member}")
        for field, member in _KERNEL_TEXTS.items():
            kernel[field] = archive.read(f"kernels/{index}/{member}").decode()


def _read_arrays(
    archive: zips.ZipReader, folder: str, types: Mapping[str, TensorType]
) -> dict[str, Array]:
    arrays = Owned()
    for index, (name, type) in enumerate(types.items()):
        if (size := archive.size(member := f"{folder}/{index}")) != type.bytes:
            raise Error(f"weight {name!r} has {size} bytes; a {type} has {type.bytes}")
        arrays[name] = archive.read_array(member).view(type.dtype.numpy).reshape(type.shape)
    return arrays
