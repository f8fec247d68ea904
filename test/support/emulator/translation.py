"""tinygrad's part: it turns AMD's pseudocode for an instruction into a function for this CPU."""

import ctypes
import hashlib
import importlib
import os
import shutil
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

from support.emulator.errors import Unsupported

_TREE = "ROCFUSE_TINYGRAD"
_TABLE = "rocfuse_translations"


def why_unavailable():
    """None if there is a checkout. One that is named but does not work is an error, not a skip."""
    return None if os.environ.get(_TREE) else f"{_TREE} names no tinygrad checkout"


@cache
def tinygrad():
    """The module of its emulator."""
    tree = Path(os.environ[_TREE]).absolute()
    if not (tree / "test/mockgpu/amd/emu.py").is_file():
        raise FileNotFoundError(f"{_TREE} is {tree}, which has no test/mockgpu/amd/emu.py")
    if not shutil.which("clang"):
        raise FileNotFoundError("tinygrad's emulator needs clang on the PATH")
    sys.path.append(str(tree))
    # The emulator is in a package called `test`, and so are these tests.
    package = sys.modules.setdefault("test", ModuleType("test"))
    package.__path__ = [*getattr(package, "__path__", ()), str(tree / "test")]
    return importlib.import_module("test.mockgpu.amd.emu")


@cache
def _revision():
    sources = sorted(Path(tinygrad().__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class _Forms:
    """The translations of one opcode, each for the encodings that agree in some bits.

    Making one takes a good part of a second, so they are kept in tinygrad's cache.
    """

    def __init__(self, family, opcode):
        self._family, self._key = family, f"{_revision()} {family} {opcode}"
        self._storage = importlib.import_module("tinygrad.helpers")
        self._forms = self._storage.diskcache_get(_TABLE, self._key) or {}
        self._loaded = {}

    def find(self, code, bits):
        form = next((x for x in self._forms if bits & x[1] == x[0]), None) or self._add(code)
        image, slots = self._forms[form]
        if form not in self._loaded:
            self._loaded[form] = tinygrad().Device["CPU"].runtime(image)
        return self._loaded[form].fxn, slots

    def _add(self, code):
        emulator = tinygrad()
        emulator._canonical_runner_cache.clear()
        program, _ = emulator._get_runner.__wrapped__(code, self._family)
        [(_, fixed_bits, mask, _, _)] = emulator._canonical_runner_cache
        self._forms |= self._storage.diskcache_get(_TABLE, self._key) or {}
        self._forms[fixed_bits, mask] = program.to_elf(), tuple(program.arg.globals)
        self._storage.diskcache_put(_TABLE, self._key, self._forms)
        return fixed_bits, mask


_forms = cache(_Forms)


class Translated:
    """Runs an instruction on a wave. The function reads its operands from a copy of the words."""

    def __init__(self, x):
        self._copy = (ctypes.c_uint32 * 5)(*x.words)
        self.address, code, size = ctypes.addressof(self._copy), bytes(self._copy), 4 * len(x.words)
        emulator = tinygrad()
        try:
            decoded = emulator.decode_inst(code, x.family)
            if decoded.size() != size:
                raise ValueError(f"it reads {decoded.size()} bytes, not {size}")
            opcode = f"{type(decoded).__name__} {emulator._op_name(decoded)} {size}"
            bits = int.from_bytes(code[:size], "little")
            self._function, self._slots = _forms(x.family, opcode).find(code, bits)
        except Exception as problem:
            raise Unsupported(f"tinygrad cannot translate it: {problem!r}") from problem

    def __call__(self, wave):
        wave.pc[0] = self.address
        self._function(*wave.arguments[self._slots])


translated = cache(Translated)
