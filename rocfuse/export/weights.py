"""The file of an export's weights: a header, and then the bytes that the GPU is to hold."""

import hashlib
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from rocfuse.runtime.format.archive import Contents
from rocfuse.runtime.format.packing import pack, raw_bytes

TITLE = b"rocfuse weights\n"
HEADER_BYTES = 128
_ALIGNMENT = 256
_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class StoredWeights:
    offsets: dict[str, int]
    bytes: int
    sums: tuple[int, int]
    """Fletcher's checksum of the 64-bit words, which C can check as fast as it reads them."""
    identity: str
    """A digest of the kernels, the launches' buffers and the weights."""


def write_weights(stream: BinaryIO, contents: Contents) -> StoredWeights:
    manifest, sources = contents.manifest, {**(contents.parameters or {}), **contents.literals}
    digest = hashlib.sha256(ascii([manifest.arch, manifest.buffers, manifest.launches]).encode())
    for kernel in manifest.kernels.values():
        digest.update(kernel.binary)
    stream.write(bytes(HEADER_BYTES))
    offsets, end, first, second = {}, 0, 0, 0
    for name, array in pack(manifest.packing, sources, manifest.types("weight")):
        offsets[name], data = end, raw_bytes(array)
        for start in range(0, data.size, _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES].tobytes()
            chunk += bytes(-len(chunk) % _ALIGNMENT)
            stream.write(chunk)
            digest.update(chunk)
            running = np.frombuffer(chunk, "<u8").cumsum()
            second = (second + first * running.size + int(running.sum())) % 2**64
            first, end = (first + int(running[-1])) % 2**64, end + len(chunk)
    stream.seek(0)
    stream.write(TITLE + digest.hexdigest().encode() + b"\n")
    return StoredWeights(offsets, end, (first, second), digest.hexdigest())
