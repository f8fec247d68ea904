"""A code object, read as HIP's loader and the GPU's command processor would read it."""

import ctypes
import io
import re
import struct
import subprocess
from functools import lru_cache

import numpy as np
from elftools.elf.elffile import ELFFile
from support.code_objects import metadata
from support.emulator.errors import Fault, Unsupported
from support.emulator.instruction import FAMILIES, Instruction

_DESCRIPTOR = struct.Struct("<II8xq28xIH6x")
_USER_REGISTERS = {
    "private_segment": 4,
    "dispatch": 2,
    "queue": 2,
    "kernarg": 2,
    "dispatch_id": 2,
    "flat_scratch": 2,
    "private_size": 1,
}
"""In the order of the descriptor's bits, which is also that of the SGPRs."""
_WAVE32 = 1 << 10
_INLINE_ZERO = 0x80


def _file_offset(elf, address):
    return next(elf.address_offsets(address))


def _disassemble(image):
    """The text and the words of each instruction, by address.

    rocfuse's LLVM puts an inline zero in the sources that a VOP3 instruction does not use, and
    older disassemblers refuse that. Such sources are cleared, last first, until all can be read.
    """
    elf, patched = ELFFile(io.BytesIO(image)), bytearray(image)
    command = ["llvm-objdump", "--disassemble", "--mattr=+real-true16", "-"]
    while True:
        listing = subprocess.check_output(command, input=(tried := bytes(patched))).decode()
        found = re.findall(r"^\t(.+?) *// (\w+):((?: [0-9A-F]{8})+)", listing, re.MULTILINE)
        lines = {int(at, 16): (text, words.split()) for text, at, words in found}
        for address, (text, _) in lines.items():
            if re.match(r"\.long 0x(d[4-7]|cc)", text):
                _clear_last_source(patched, _file_offset(elf, address) + 4)
        if patched == tried:
            return {at: (x, tuple(int(w, 16) for w in words)) for at, (x, words) in lines.items()}


def _clear_last_source(image, offset):
    [word] = struct.unpack_from("<I", image, offset)
    last = max((shift for shift in (0, 9, 18) if word >> shift & 0x1FF), default=0)
    if word >> last & 0x1FF == _INLINE_ZERO:
        struct.pack_into("<I", image, offset, word & ~(_INLINE_ZERO << last))


class CodeObject:
    """It holds one kernel."""

    def __init__(self, image):
        elf, self._metadata = ELFFile(io.BytesIO(image)), metadata(image)
        self.name, arch = self._metadata[".name"], self._metadata["amdhsa.target"]
        self.family = next(name for prefix, name in FAMILIES.items() if f"-{prefix}" in arch)
        self.most_threads = self._metadata[".max_flat_workgroup_size"]
        [symbol] = elf.get_section_by_name(".dynsym").get_symbol_by_name(f"{self.name}.kd")
        fields = _DESCRIPTOR.unpack_from(image, _file_offset(elf, symbol["st_value"]))
        self.lds_bytes, self.scratch_bytes, to_entry, self.rsrc2, self._properties = fields
        self.wave_size = 32 if self._properties & _WAVE32 else 64
        if self.wave_size != (64 if self.family == "cdna" else 32):
            raise Unsupported(f"tinygrad has no waves of {self.wave_size} on {self.family}")
        entry = symbol["st_value"] + to_entry
        self.instructions = {
            address - entry: Instruction(self.family, text, words, has_fnuz="gfx942" in arch)
            for address, (text, words) in _disassemble(image).items()
        }
        """By their distance from the entry."""

    def kernarg_segment(self, call):
        """HIP copies each of `kernelParams` to the offset that the metadata gives."""
        launch, declared = call.launch, self._metadata[".args"]
        hidden = {"grid_dims": 3, "dynamic_lds_size": launch.dynamic_lds_bytes}
        hidden |= {f"block_count_{axis}": count for axis, count in zip("xyz", launch.grid)}
        hidden |= {f"group_size_{axis}": count for axis, count in zip("xyz", launch.block)}
        kinds = [x[".value_kind"] for x in declared]
        count = sum(not kind.startswith("hidden_") for kind in kinds)
        if count != len(launch.args):
            raise Fault(f"{self.name} takes {count} arguments, not {len(launch.args)}")
        values = argument_values(call)
        values += [hidden.get(kind.removeprefix("hidden_"), 0) for kind in kinds[count:]]
        segment = np.zeros(self._metadata[".kernarg_segment_size"] + 64, np.uint8)
        for x, value in zip(declared, values):
            segment[x[".offset"] :][: x[".size"]] = list(value.to_bytes(8, "little")[: x[".size"]])
        return segment

    def user_registers(self, kernarg_address):
        """The other pointers are null. LLVM may ask for them, but a read through one faults."""
        words = []
        for bit, (name, count) in enumerate(_USER_REGISTERS.items()):
            if self._properties >> bit & 1:
                value = kernarg_address if name == "kernarg" else 0
                words += [value >> 32 * n & 0xFFFFFFFF for n in range(count)]
        return words


def argument_values(call):
    pointers = (ctypes.c_void_p * len(call.launch.args)).from_address(call.parameters)
    return [ctypes.c_uint64.from_address(pointer).value for pointer in pointers]


load = lru_cache(maxsize=32)(CodeObject)
