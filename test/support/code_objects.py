"""Reading AMDGPU code objects as a loader would."""

import io

import msgpack
from elftools.elf.elffile import ELFFile


def metadata(binary):
    """Of the code object's only kernel, with the `amdhsa.target` added."""
    [note] = ELFFile(io.BytesIO(binary)).get_section_by_name(".note").iter_notes()
    contents = msgpack.unpackb(note["n_descdata"])
    [kernel] = contents["amdhsa.kernels"]
    return kernel | {"amdhsa.target": contents["amdhsa.target"]}


def symbols(binary):
    table = ELFFile(io.BytesIO(binary)).get_section_by_name(".dynsym")
    return {symbol.name for symbol in table.iter_symbols() if symbol.name}
