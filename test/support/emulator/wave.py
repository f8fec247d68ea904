"""A wave's registers, in the arrays that tinygrad's functions work on."""

import ctypes
from collections import deque
from contextlib import contextmanager

import numpy as np
from support.emulator.errors import Fault
from support.emulator.instruction import register_range
from support.emulator.translation import tinygrad

GARBAGE = 0xFFFFFFFF
"""What registers, LDS and memory start as. It is a NaN in every float type."""

_EXEC, _LAST_SGPR, _RECIPROCAL_OF_TWO_PI = 126, 101, 248
_SPECIAL = {"vcc_lo": 106, "vcc_hi": 107, "exec_lo": _EXEC, "exec_hi": _EXEC + 1}


class _Arguments(dict):
    """The pointers that a translated function takes, by the slots that it asks for."""

    def __init__(self, addresses):
        self._addresses = addresses

    def __missing__(self, slots):
        return self.setdefault(slots, [ctypes.c_uint64(self._addresses[n]) for n in slots])


class Wave:
    def __init__(self, state, number=0, lds=None, memory=None, scratch_bytes=0):
        """`state` is tinygrad's, and `number` is the wave's in its workgroup."""
        self._state, self.size, self.number = state, state.wave_size, number
        self.lds, self.memory = lds, memory
        self.s, v, a = (
            np.frombuffer(buffer.as_memoryview(force_zero_copy=True), np.uint32)
            for buffer in (state.sgpr_buf, state.vgpr_buf, state.accvgpr_buf)
        )
        self.v, self.a = v.reshape(-1, self.size), a.reshape(-1, self.size)
        self.pc = self.s[tinygrad().PC_LO_IDX :][:2].view(np.uint64).data
        self._exec = self.s[_EXEC:][: self.size // 32].view(np.uint8)
        self.m0 = self.s[124 if self.size == 64 else 125 :][:1]
        self.scratch = np.full(scratch_bytes * self.size + 4, 0xFF, np.uint8)
        arrays = self.s, v, None, lds and lds.bytes, self.scratch, a
        self.arguments = _Arguments([0 if x is None else x.ctypes.data for x in arrays])
        self.in_flight = {"vector": deque(), "store": deque(), "lds": deque()}
        """Each counter's instructions that no wait has covered yet, oldest first."""
        self.awaited = 0
        """The halves of registers that those will write."""
        self.left_stores_open = False
        """Whether it came to its last barrier with stores to shared buffers in flight."""
        self.follows_open_stores = False
        """Whether any wave did."""

    @staticmethod
    def start(kernel, block, group, number, user_registers, lds, memory):
        emulator, size = tinygrad(), kernel.wave_size
        state = emulator._init_wave(
            *(0, number * size, int(np.prod(block)), *block, 0, kernel.rsrc2, kernel.scratch_bytes),
            *(kernel.family, *group, user_registers, size),
        )
        wave = Wave(state, number, lds, memory, kernel.scratch_bytes)
        system_registers = 0 if kernel.family == "rdna4" else (kernel.rsrc2 >> 7 & 7).bit_count()
        wave.s[(kernel.rsrc2 >> 1 & 31) + system_registers : _LAST_SGPR + 1] = GARBAGE
        wave.m0[:] = wave.v[1:] = GARBAGE
        if kernel.family == "cdna":
            wave.a[:] = GARBAGE
        # tinygrad has just put the wave's hardware id on top of this inline constant.
        wave.s[_RECIPROCAL_OF_TWO_PI] = emulator.F32_INLINE[_RECIPROCAL_OF_TWO_PI]
        return wave

    def active(self):
        return np.unpackbits(self._exec, bitorder="little").view(bool)

    def require_all_lanes(self):
        if not self.active().all():
            raise Fault("some lanes are off")

    @contextmanager
    def only(self, lanes):
        kept, self._exec[:] = self._exec.copy(), np.packbits(lanes, bitorder="little")
        yield
        self._exec[:] = kept

    def registers(self, operand):
        """A view, with a row of lanes for each vector register."""
        file, numbers = register_range(operand)
        return getattr(self, file)[numbers]

    def scalar(self, operand):
        """The bits of a constant, or of one or more SGPRs."""
        if register_range(operand):
            return int.from_bytes(self.registers(operand).tobytes(), "little")
        if operand in ("m0", *_SPECIAL):
            return int(self.m0[0] if operand == "m0" else self.s[_SPECIAL[operand]])
        if "." in operand:
            return int(np.float32(operand).view(np.uint32))
        return 0 if operand in ("null", "off") else int(operand, 0) & 0xFFFFFFFF

    def read(self, operand):
        """Rows of lanes. A scalar is one row."""
        found = register_range(operand)
        if found and found[0] != "s":
            return self.registers(operand)
        return np.full((1, self.size), self.scalar(operand), np.uint32)

    def write(self, operand, rows):
        np.copyto(self.registers(operand), rows, where=self.active())

    def bytes_of(self, operand):
        """A row of bytes for each lane."""
        return np.ascontiguousarray(self.registers(operand).T).view(np.uint8)
