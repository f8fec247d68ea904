"""Reading a model's weights by name, from a mapping or from a file."""

import hashlib
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from tokenize import TokenError
from types import MappingProxyType
from typing import Any, BinaryIO

import numpy as np
import safetensors

from rocfuse.runtime.arguments import host_array, listed
from rocfuse.runtime.format.manifest import Baked
from rocfuse.runtime.format.packing import raw_bytes
from rocfuse.support import files
from rocfuse.support.errors import Error, reading
from rocfuse.types.datatypes import Array, DType, TensorType

Weights = Mapping[str, Any] | str | os.PathLike[str]
"""NumPy arrays or DLPack host tensors by name, or a .safetensors or .npz file."""

_FAULTS_SHOWN = 10


class Owned(dict[str, Any]):
    """Weights that nothing else can write to, so that a Program need not copy them."""


def fingerprint(array: Array) -> Baked:
    return Baked(TensorType.of(array), hashlib.sha256(raw_bytes(array).data).hexdigest())


def read_weights(
    weights: Weights,
    types: Mapping[str, TensorType],
    baked: Mapping[str, Baked] = MappingProxyType({}),
) -> dict[str, Array]:
    """The weights that `types` names, each checked, and out of the caller's reach.

    Those `baked` must be absent or unchanged.
    """
    if isinstance(weights, Mapping):
        arrays = _select(weights.keys(), weights.__getitem__, types, baked)
        return arrays if isinstance(weights, Owned) else _copied(arrays)
    if not isinstance(weights, str | os.PathLike):
        raise Error(f"weights must be a mapping or a path, not {type(weights).__name__}")
    files.protect(path := Path(weights), "weights")
    with reading(path, _UNREADABLE, "cannot read the weights"):
        if path.suffix not in (".safetensors", ".npz"):
            raise Error("weights must be in a .safetensors or .npz file")
        with path.open("rb") as stream:
            if path.suffix == ".safetensors":
                with safetensors.safe_open(path, "numpy") as tensors:
                    return _select(set(tensors.keys()), _reader(tensors, stream), types, baked)
            with np.lib.npyio.NpzFile(stream, allow_pickle=False) as stored:
                return _select(set(stored), lambda name: _from_npy(stored[name]), types, baked)


_UNREADABLE = (
    safetensors.SafetensorError,
    zipfile.BadZipFile,
    zlib.error,
    AttributeError,  # safetensors, on an element type that NumPy lacks
    EOFError,
    MemoryError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
    ValueError,
)


def _copied(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Tied weights stay one array, and an axis that is broadcast stays so."""
    copies: dict[object, Array] = {}
    named = {}
    for name, array in arrays.items():
        if (key := (array.ctypes.data, array.shape, array.strides, array.dtype)) not in copies:
            stored: Any = (*(slice(None if stride else 1) for stride in array.strides), ...)
            copies[key] = np.broadcast_to(array[stored].copy(), array.shape)
        named[name] = copies[key]
    return named


_SAFETENSORS_FP8 = {
    "F8_E4M3": DType.F8E4M3FN,
    "F8_E4M3FNUZ": DType.F8E4M3FNUZ,
    "F8_E5M2": DType.F8E5M2,
    "F8_E5M2FNUZ": DType.F8E5M2FNUZ,
}


def _reader(tensors: Any, stream: BinaryIO) -> Callable[[str], Any]:
    """The library has checked the header by now, but it cannot give NumPy an 8-bit float."""
    header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
    start = stream.tell()

    def read(name: str) -> Any:
        entry = header[name]
        if (dtype := _SAFETENSORS_FP8.get(entry["dtype"])) is None:
            return tensors.get_tensor(name)
        first, end = entry["data_offsets"]
        stream.seek(start + first)
        return np.frombuffer(stream.read(end - first), dtype.numpy).reshape(entry["shape"])

    return read


def _from_npy(array: Array) -> Array:
    # The .npy format has no name for bf16, which NumPy writes as two opaque bytes.
    return array.view(DType.BF16.numpy) if array.dtype == np.dtype("V2") else array


def _select(
    names: Collection[str],
    read: Callable[[str], Any],
    types: Mapping[str, TensorType],
    baked: Mapping[str, Baked],
) -> dict[str, Array]:
    missing = [name for name in types if name not in names]
    faults = [f"missing weights: {listed(missing)}"] if missing else []
    arrays = {}
    for name, type in {**{name: b.type for name, b in baked.items()}, **types}.items():
        if name in names:
            try:
                arrays[name] = host_array(read(name), type, f"weight {name!r}")
            except Error as problem:
                faults.append(problem.message)
    changed = [n for n in baked if n in arrays and fingerprint(arrays[n]).sha256 != baked[n].sha256]
    if changed:
        advice = "compile the model again to change them"
        faults.append(f"other values of {listed(changed)} are compiled into the kernels: {advice}")
    if len(faults) > _FAULTS_SHOWN:
        faults[_FAULTS_SHOWN:] = [f"and {len(faults) - _FAULTS_SHOWN} more"]
    if faults:
        raise Error("; ".join(faults))
    return {name: arrays[name] for name in types}
