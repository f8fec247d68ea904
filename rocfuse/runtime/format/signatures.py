"""Checks that each launch of a loaded file gives its kernel what the kernel was compiled for.

A driver reads as many arguments as the binary declares, and a kernel as many bytes as its types
had, whatever the manifest says.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import le
from typing import Any

import msgpack

from rocfuse.runtime.format import elf
from rocfuse.runtime.format.manifest import Kernel, Launch, Manifest, Persistent
from rocfuse.runtime.format.tasks import Argument
from rocfuse.runtime.format.template import LaunchForm
from rocfuse.support.errors import Error
from rocfuse.targets.target_ids import TargetId

_AMDGPU_METADATA = b"AMDGPU", 32
_PTX_ENTRY = re.compile(rb"\.entry\s++([^\s(]++)\s*+\(([^()]*+)\)")


@dataclass(frozen=True)
class _Signature:
    arguments: int
    static_lds_bytes: int | None = None
    """PTX leaves this to its assembler."""


def check_launches(manifest: Manifest) -> None:
    """`manifest` must have passed `validate`."""
    signatures = {}
    for name, kernel in manifest.kernels.items():
        with _about(f"the cubin of kernel {name!r}"):
            if kernel.cubin:
                elf.check(kernel.cubin)
        with _about(f"the code of kernel {name!r}"):
            is_ptx = not kernel.binary.startswith(elf.MAGIC)
            signatures[name] = _of_ptx(kernel) if is_ptx else _of_code_object(kernel, manifest.arch)
    for number, launch in enumerate(manifest.launches):
        with _about(f"launch {number}"):
            _check_binary(launch, len(launch.args), signatures[launch.kernel], manifest)
    for form in manifest.forms():
        with _about(f"the variant {form.kernel!r}"):
            _check_binary(form, form.argument_count, signatures[form.kernel], manifest)
    if (persistent := manifest.persistent) is not None:
        with _about("its persistent kernel"):
            arguments = len(Argument) + len(persistent.passed)
            _check_binary(persistent, arguments, signatures[persistent.kernel], manifest)
    for number, launch in enumerate(manifest.launches):
        with _about(f"launch {number}"):
            sizes = [
                manifest.buffers[x].type.bytes if isinstance(x, str) else 0 for x in launch.args
            ]
            _check_buffers(launch, manifest.kernels[launch.kernel])
            check_declaration(launch, sizes, manifest.kernels[launch.kernel])
            _check_written(launch, manifest.types("state"))


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except Error as problem:
        raise Error(f"invalid program: {subject} {problem.message}") from None


def _of_ptx(kernel: Kernel) -> _Signature:
    for name, parameters in _PTX_ENTRY.findall(kernel.binary):
        if name == kernel.name.encode():
            return _Signature(parameters.count(b".param"))
    raise Error("is neither a code object nor PTX that defines the kernel")


def _of_code_object(kernel: Kernel, arch: str) -> _Signature:
    packed = elf.note(kernel.binary, *_AMDGPU_METADATA)
    try:
        metadata: Any = msgpack.unpackb(packed)
        target = TargetId.parse(metadata["amdhsa.target"]).processor
        entry = {entry[".name"]: entry for entry in metadata["amdhsa.kernels"]}.get(kernel.name)
        if entry is None:
            raise Error("does not define the kernel")
        kinds = [argument[".value_kind"] for argument in entry.get(".args", ())]
        count = sum(not kind.startswith("hidden_") for kind in kinds)
        signature = _Signature(count, int(entry[".group_segment_fixed_size"]))
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise Error("has damaged metadata") from None
    if target != arch:
        raise Error(f"is for {target}, not {arch}")
    return signature


def _check_binary(
    launch: Launch | LaunchForm | Persistent,
    arguments: int,
    signature: _Signature,
    manifest: Manifest,
) -> None:
    _require_equal("arguments", arguments, signature.arguments)
    if signature.static_lds_bytes is not None:
        given = signature.static_lds_bytes + launch.dynamic_lds_bytes
        _require_equal("bytes of LDS", given, manifest.kernels[launch.kernel].resources.lds_bytes)


def check_declaration(launch: Launch, sizes: Sequence[int], kernel: Kernel) -> None:
    """`sizes` are the bytes in its first arguments. An Error's message is a clause."""
    if (declared := kernel.declaration) is None:
        return
    if declared.block is not None and launch.block != (declared.block, 1, 1):
        raise Error(f"has the block {launch.block}, but its kernel needs {declared.block, 1, 1}")
    if declared.grid is not None and launch.grid != (declared.grid, 1, 1):
        raise Error(f"has the grid {launch.grid}, but its kernel needs {declared.grid, 1, 1}")
    if len(sizes) < len(declared.sizes):
        _require_equal("buffers", len(sizes), len(declared.sizes))
    least, most = declared.size_limits
    if not (all(map(le, least, sizes)) and all(map(le, sizes, most))):
        for arg, low, held, high in zip(launch.args, least, sizes, most):
            if not low <= held <= high:
                _require_equal(f"bytes in {arg!r}", held, high)


def _check_buffers(launch: Launch, kernel: Kernel) -> None:
    for arg in launch.args[: len(kernel.declaration.sizes)] if kernel.declaration else ():
        if not isinstance(arg, str):
            raise Error(f"has the integer {arg} where its kernel needs a buffer")


def _check_written(launch: Launch, state: Iterable[str]) -> None:
    """A kernel writes its last buffers, whichever the launch says that it does."""
    written = sorted([*launch.outputs, *launch.scratch])
    buffers = [arg for arg in launch.args if isinstance(arg, str)]
    inputs = len(buffers) - len(written)
    read = {*buffers[:inputs]} - {*state}
    if sorted(buffers[inputs:]) != written or len({*written} - read) < len(written):
        raise Error("must pass each output and scratch buffer once, after its inputs")


def _require_equal(what: str, given: int, needed: int) -> None:
    if given != needed:
        raise Error(f"has {given} {what}, but its kernel needs {needed}")
