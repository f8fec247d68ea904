"""Checking a binary, and reading from it what the kernel uses."""

import io
import re
import subprocess
from pathlib import Path

import msgpack
from elftools.elf.elffile import ELFFile

from rocfuse.lowering.codegen import toolchain
from rocfuse.runtime.format.manifest import Resources
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture


def inspect_code_object(binary: bytes) -> Resources:
    elf = ELFFile(io.BytesIO(binary))
    symbols = elf.get_section_by_name(".dynsym").iter_symbols()
    _require_defined([s.name for s in symbols if s.name and s["st_shndx"] == "SHN_UNDEF"])
    [note] = elf.get_section_by_name(".note").iter_notes()
    [kernel] = msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"]
    return Resources(
        vgprs=kernel[".vgpr_count"],
        sgprs=kernel[".sgpr_count"],
        lds_bytes=kernel[".group_segment_fixed_size"],
        scratch_bytes=kernel[".private_segment_fixed_size"],
    )


def scratch_bytes_in(assembly: bytes) -> int:
    """Return the most scratch memory that any of its kernels takes."""
    sizes = re.findall(rb"\.amdhsa_private_segment_fixed_size (\d+)", assembly)
    return max(map(int, sizes), default=0)


def assemble_ptx(ptx: bytes, target: Architecture, scratch: Path) -> tuple[bytes, Resources]:
    """Assemble a cubin, since only ptxas knows how many registers PTX takes."""
    _require_defined(re.findall(r"\.extern \.func\s+(?:\([^)]*\)\s*)?(\w+)", ptx.decode()))
    source, cubin = scratch / "kernel.ptx", scratch / "kernel.cubin"
    source.write_bytes(ptx)
    ptxas = toolchain.cuda_toolkit() / "bin" / "ptxas"
    command = [str(ptxas), f"-arch={target.name}", "-v", "-o", cubin.name, source.name]
    done = subprocess.run(command, capture_output=True, text=True, cwd=scratch)
    if done.returncode:
        raise Error(f"ptxas failed: {done.stderr.strip()}")

    def reported(unit: str) -> int:
        return max(map(int, re.findall(rf"(\d+) {unit}", done.stderr)), default=0)

    resources = Resources(reported("registers"), 0, reported("bytes smem"), reported("bytes stack"))
    return cubin.read_bytes(), resources


def _require_defined(undefined: list[str]) -> None:
    if undefined:
        raise Error(f"the binary needs {', '.join(undefined)}, which no device library defines")
