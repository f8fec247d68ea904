"""Building exports, and calling them in a process of their own through test/export/remote.c."""

import ctypes
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
from support.onnx_models import node

from rocfuse.export.buffers import element_name
from rocfuse.export.project import export
from rocfuse.types.datatypes import DType

REMOTE = Path(__file__).parents[1] / "export" / "remote.c"
STRICT = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror", "-Wshadow", "-Wconversion"]
SANITIZED = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-static-libasan"]
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs GCC")
LIBRARIES = ["-ldl", "-lm", "-pthread"]

POSITIONS = [
    node("Shape", "past", "first"),
    node("Shape", "x", "new"),
    node("Add", "first new", "end"),
    node("Slice", "table first end", "rows"),
    node("Add", "x rows", "r"),
]
"""Nodes with a condition: `past` and `x` together must fit in `table`."""


def _enum(name):
    header = (resources.files("rocfuse.export") / "c" / "rocfuse.h").read_text()
    [body] = re.findall(rf"enum {{([^{{]*)}} {name};", header)
    first = int(re.search(r"= (\d)", body)[1])
    return {x: n for n, x in enumerate(re.findall(r"ROCFUSE_(\w+)", body), first)}


STATUSES, TYPES, MEMORIES = map(_enum, ("rocfuse_status", "rocfuse_type", "rocfuse_memory"))
_DTYPES = {TYPES[element_name(x).removeprefix("ROCFUSE_")]: x for x in DType}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("memory", ctypes.c_int),
        ("type", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("extents", ctypes.c_int64 * 32),
        ("name", ctypes.c_uint64),
    )

    @staticmethod
    def like(array, data=0, memory="HOST"):
        type = TYPES[element_name(DType.of(array.dtype)).removeprefix("ROCFUSE_")]
        return Tensor(data, MEMORIES[memory], type, array.ndim, array.shape)

    @property
    def shape(self):
        return tuple(self.extents[: self.rank])

    @property
    def dtype(self):
        return _DTYPES[self.type].numpy


class Failure(Exception):
    """Its text is the status, a colon and the message."""


def build(programs, folder, *flags):
    """Export them all, and link them into one executable that serves a `Remote`."""
    for name, program in programs.items():
        export(program, folder, name)
    sources = [folder / "rocfuse.c", *folder.glob("*_model*.c"), REMOTE]
    command = ["gcc", *STRICT, *SANITIZED, "-rdynamic", *sources, *flags, *LIBRARIES]
    subprocess.run([*command, "-o", folder / "remote"], check=True)
    return folder


class Channel:
    def __init__(self, reader, writer):
        self._reader, self._writer = reader, writer

    def send(self, line, data=b""):
        self._writer.write(f"{line}\n".encode() + data)
        self._writer.flush()

    def _ask(self, line, data=b""):
        self.send(line, data)
        answer = self._reader.readline()
        assert answer, "the process has ended"
        return int(answer)

    def address_of(self, name):
        return self._ask(f"address {name}")

    def call(self, name, *arguments):
        return self._ask(" ".join(["call", name, *map(str, (*arguments, *[0] * 6)[:6])]))

    def peek(self, address, size):
        self.send(f"peek {address:#x} {size}")
        return self._reader.read(size)

    def poke(self, address, data):
        self._ask(f"poke {address:#x} {len(data)}", data)

    def text_at(self, address):
        return self.peek(address, self.call("strlen", address)).decode()


class Remote(Channel):
    """A C process that holds exports. On leaving the block, it must end well and leak nothing."""

    def __init__(self, folder, environment=(), **options):
        self.folder, self._allocated = folder, []
        self._process = subprocess.Popen(
            [folder / "remote"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **dict(environment)},
            **options,
        )
        super().__init__(self._process.stdout, self._process.stdin)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        with self._process as process:
            if kind is not None:
                process.kill()
                return
            for address in self._allocated:
                self.call("free", address)
        assert process.returncode == 0

    def store(self, data):
        self._allocated.append(address := self.call("malloc", len(data)))
        self.poke(address, data)
        return address

    def checked(self, name, *arguments):
        if status := self.call(name, *arguments) & 0xFFFFFFFF:
            [kind] = (x for x, number in STATUSES.items() if number == status)
            raise Failure(f"{kind}: {self.text_at(self.call('rocfuse_last_error'))}")

    def made_by(self, name, *arguments):
        """Call a driver's function whose first argument is a place for its result."""
        place = self.store(bytes(8))
        assert self.call(name, place, *arguments) & 0xFFFFFFFF == 0
        return self.word_at(place)

    def word_at(self, address):
        return int.from_bytes(self.peek(address, 8), "little")

    def on_host(self, array):
        return Tensor.like(array, self.store(array.tobytes()))

    def contents(self, tensor):
        size = int(np.prod(tensor.shape)) * tensor.dtype.itemsize
        return np.frombuffer(self.peek(tensor.data, size), tensor.dtype).reshape(tensor.shape)

    def with_tensors(self, function, first, inputs, outputs, *rest):
        """Return the outputs as the call leaves them. An input may be an array, for the host."""
        inputs = [x if isinstance(x, Tensor) else self.on_host(np.asarray(x)) for x in inputs]
        given, wanted = (self.store(b"".join(map(bytes, x))) for x in (inputs, outputs))
        self.checked(function, first, given, len(inputs), wanted, len(outputs), *rest)
        data = self.peek(wanted, len(outputs) * ctypes.sizeof(Tensor))
        return list((Tensor * len(outputs)).from_buffer_copy(data))

    def shapes(self, name, inputs, count):
        program = self.address_of(f"{name}_model")
        return self.with_tensors("rocfuse_shapes", program, inputs, [Tensor()] * count)

    def read_state(self, session, count):
        place = self.store(bytes(size := count * ctypes.sizeof(Tensor)))
        self.checked("rocfuse_read_state", session, place, count)
        return list(map(self.contents, (Tensor * count).from_buffer_copy(self.peek(place, size))))

    def write_state(self, session, arrays):
        tensors = b"".join(bytes(self.on_host(x)) for x in arrays)
        self.checked("rocfuse_write_state", session, self.store(tensors), len(arrays))

    def create(self, name, weights=None, gpu=0):
        path = self.store(bytes(weights or self.folder / f"{name}_model.weights") + b"\0")
        place = self.store(b"unwritten")
        try:
            self.checked("rocfuse_create", self.address_of(f"{name}_model"), path, gpu, place)
        except Failure:
            assert self.word_at(place) == 0
            raise
        return self.word_at(place)

    @contextmanager
    def session(self, name):
        session = self.create(name)
        try:
            yield session
        finally:
            self.checked("rocfuse_destroy", session)

    def run(self, session, inputs, outputs, stream=0):
        """`outputs` may be a count, for results on the host."""
        if isinstance(outputs, int):
            outputs = [Tensor(memory=MEMORIES["HOST_RESULT"])] * outputs
        return self.with_tensors("rocfuse_run", session, inputs, outputs, stream)
