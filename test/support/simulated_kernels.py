"""Hand-written target IR for the simulator's tests."""

import re

import numpy as np

from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.types.datatypes import DType


def target_ir(parameters, body, chip="gfx942", lds_bytes=0, attributes=""):
    """A kernel `k`. Its body may use %tid, %bid, %lds, and %c<N> for the index N."""
    dialect = "nvvm" if chip.startswith("sm_") else "rocdl"
    arena = f"memref<{lds_bytes}xi8, 3>"
    numbers = sorted(set(re.findall(r"%c(\d+)\b", body)))
    constants = "\n".join(f"%c{n} = arith.constant {n} : index" for n in numbers)
    return f"""module {{ gpu.module @k [#{dialect}.target<chip = "{chip}">] {{
      memref.global "private" @lds : {arena} = uninitialized {{alignment = 16}}
      gpu.func @k({parameters}) kernel {attributes} {{
        %tid = gpu.thread_id x
        %bid = gpu.block_id x
        %lds = memref.get_global @lds : {arena}
        {constants}
        {body}
        gpu.return
      }} }} }}"""


def kernel(*args, **options):
    return SimulatedKernel(target_ir(*args, **options))


def evaluate(statement, result, *operands, chip="gfx942"):
    """Run `%r = statement` on %x0, %x1, ... with a workgroup for each element of the operands."""
    parameters, lines = [], []
    for i, operand in enumerate(operands):
        element = DType.of(operand.dtype).value.removeprefix("u")
        stored = "i8" if element == "i1" else element
        parameters.append(f"%in{i}: memref<?x{stored}, 1>")
        load = f"memref.load %in{i}[%bid] : memref<?x{stored}, 1>"
        if element == "i1":
            lines += [f"%byte{i} = {load}", f"%x{i} = arith.trunci %byte{i} : i8 to i1"]
        else:
            lines.append(f"%x{i} = {load}")
    lines.append(statement if "%r" in statement else f"%r = {statement}")
    stored, value = ("i8", "%byte") if result == "i1" else (result, "%r")
    if result == "i1":
        lines.append("%byte = arith.extui %r : i1 to i8")
    lines.append(f"memref.store {value}, %out[%bid] : memref<?x{stored}, 1>")
    parameters.append(f"%out: memref<?x{stored}, 1>")
    out = np.zeros(len(operands[0]) if operands else 1, DType(result).numpy)
    simulated = kernel(", ".join(parameters), "\n".join(lines), chip)
    simulated.launch([len(out)], [1], [*operands, out], [len(operands)])
    return out


def gemm_ir(n, k, unit):
    """C = A @ B.T in 64x64 tiles of 256 threads, staged through LDS, on "fma" or an MFMA type."""
    element = "f32" if unit == "fma" else unit
    wide = 4 if element == "f32" else 8
    depth, row = 4 * wide, 5 * wide
    tile, chunk = f"memref<{64 * row}x{element}, 3>", f"vector<{wide}x{element}>"
    source, tile_bytes = f"memref<?x{element}, 1>", 64 * 80
    lines = []

    def index(name, *terms):
        """%name = the sum of (value, factor) terms."""
        total = "%c0"
        for i, (value, factor) in enumerate(terms):
            lines.append(f"%{name}_p{i} = arith.muli {value}, %c{factor} : index")
            result = f"%{name}" if i == len(terms) - 1 else f"%{name}_s{i}"
            lines.append(f"{result} = arith.addi {total}, %{name}_p{i} : index")
            total = result

    def split(value, by, high, low):
        lines.append(f"%{high} = arith.divui {value}, %c{by} : index")
        lines.append(f"%{low} = arith.remui {value}, %c{by} : index")

    lines.append(f"%sa = memref.view %lds[%c0][] : memref<{2 * tile_bytes}xi8, 3> to {tile}")
    lines.append(
        f"%sb = memref.view %lds[%c{tile_bytes}][] : memref<{2 * tile_bytes}xi8, 3> to {tile}"
    )
    split("%bid", n // 64, "bi", "bj")
    split("%tid", 4, "line", "part")
    split("%tid", 16, "ti", "tj")
    split("%ti", 4, "wave", "quad")
    split("%wave", 2, "wi", "wj")
    index("staged", ("%line", row), ("%part", wide))
    lines.append("%zero = arith.constant dense<0.0> : vector<4xf32>")
    four = ", ".join(["vector<4xf32>"] * 4)
    starts = ", ".join(f"%acc{i}_0 = %zero" for i in range(4))
    lines.append(f"%sum:4 = scf.for %k = %c0 to %c{k} step %c{depth} iter_args({starts})")
    lines.append(f"-> ({four}) {{")
    for side, block in ("a", "%bi"), ("b", "%bj"):
        index(f"g{side}", (block, 64 * k), ("%line", k), ("%part", wide), ("%k", 1))
        lines.append(f"%v{side} = vector.load %{side}[%g{side}] {{alignment = 16}}")
        lines.append(f": {source}, {chunk}")
        lines.append(f"vector.store %v{side}, %s{side}[%staged] {{alignment = 16}}")
        lines.append(f": {tile}, {chunk}")
    lines.append("gpu.barrier")
    steps = {"fma": 16, "f32": 4}.get(unit, 2)
    for s in range(steps):
        if unit == "fma":
            for side, thread in ("a", "%ti"), ("b", "%tj"):
                for i in range(4):
                    name = f"{side}{i}_{s}"
                    index(f"at{name}", (thread, 4 * row), ("%c1", i * row + s))
                    lines.append(f"%{name} = memref.load %s{side}[%at{name}] : {tile}")
            items = ", ".join(f"%b{i}_{s}" for i in range(4))
            lines.append(f"%bs{s} = vector.from_elements {items} : vector<4xf32>")
            for i in range(4):
                lines.append(f"%as{i}_{s} = vector.broadcast %a{i}_{s} : f32 to vector<4xf32>")
                lines.append(f"%acc{i}_{s + 1} = math.fma %as{i}_{s}, %bs{s}, %acc{i}_{s}")
                lines.append(": vector<4xf32>")
            continue
        items, operand = (1, "f32") if unit == "f32" else (4, f"vector<4x{unit}>")
        for side, wave in ("a", "%wi"), ("b", "%wj"):
            for i in range(2):
                name, fixed = f"{side}{i}_{s}", 16 * i * row + 4 * items * s
                index(f"at{name}", (wave, 32 * row), ("%tj", row), ("%quad", items), ("%c1", fixed))
                if items == 1:
                    lines.append(f"%{name} = memref.load %s{side}[%at{name}] : {tile}")
                else:
                    lines.append(f"%{name} = vector.load %s{side}[%at{name}] {{alignment = 8}}")
                    lines.append(f": {tile}, {operand}")
        for i in range(4):
            lines.append(f"%acc{i}_{s + 1} = amdgpu.mfma 16x16x{4 * items}")
            lines.append(f"%a{i // 2}_{s} * %b{i % 2}_{s} + %acc{i}_{s} blgp = none")
            lines.append(f": {operand}, {operand}, vector<4xf32>")
    lines.append("gpu.barrier")
    lines.append(f"scf.yield {', '.join(f'%acc{i}_{steps}' for i in range(4))} : {four} }}")
    corner = ("%bi", 64 * n), ("%bj", 64)
    for i in range(4):
        if unit == "fma":
            index(f"to{i}", *corner, ("%ti", 4 * n), ("%tj", 4), ("%c1", i * n))
            lines.append(f"vector.store %sum#{i}, %out[%to{i}] {{alignment = 16}}")
            lines.append(": memref<?xf32, 1>, vector<4xf32>")
            continue
        for v in range(4):
            fixed = (16 * (i // 2) + v) * n + 16 * (i % 2)
            within = ("%wi", 32 * n), ("%wj", 32), ("%quad", 4 * n), ("%tj", 1), ("%c1", fixed)
            index(f"to{i}_{v}", *corner, *within)
            lines.append(f"%e{i}_{v} = vector.extract %sum#{i}[{v}] : f32 from vector<4xf32>")
            lines.append(f"memref.store %e{i}_{v}, %out[%to{i}_{v}] : memref<?xf32, 1>")
    parameters = f"%a: {source}, %b: {source}, %out: memref<?xf32, 1>"
    return target_ir(parameters, "\n".join(lines), lds_bytes=2 * tile_bytes)
