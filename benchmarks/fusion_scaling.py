"""Times the fusion passes on large graphs, to show that they are linear in the number of ops.

python benchmarks/fusion_scaling.py [--pass NAME] [--sizes 5000 50000] [--graphs chain fan-out]
"""

import argparse
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

PASSES = ("fuse", "hip-fuse-rocmlir")
T = "tensor<16x16xf32>"

Ops = Iterator[tuple[str, ...]]
"""Each op's name and inputs. Op `n` defines `%v{n}`, counting from 1, and `%v0` is an argument."""


def chain(ops: int) -> Ops:
    """One line, which only a cap on code size cuts."""
    for n in range(ops):
        yield "sub", f"%v{n}", "%v0"


def short_chains(ops: int) -> Ops:
    """Every other value is used twice."""
    for n in range(ops):
        yield "sub", f"%v{n}", "%v0" if n % 2 else f"%v{n}"


def ladder(ops: int) -> Ops:
    """Each op reads the two before it."""
    for n in range(ops):
        yield "sub", f"%v{n}", f"%v{max(n - 1, 0)}"


def pairs(ops: int) -> Ops:
    """Lines of two ops, each of which is returned."""
    for n in range(ops):
        yield "sub", f"%v{n}" if n % 2 else "%v0", "%v0"


def fan_out(ops: int) -> Ops:
    """Half of the ops read one value, and the other half combine their results."""
    yield "sub", "%v0", "%v0"
    half = ops // 2
    for _ in range(half):
        yield "sub", "%v1", "%v0"
    for n in range(half + 1, ops):
        yield "sub", f"%v{n}", f"%v{n - half + 1}"


def mirrors(ops: int) -> Ops:
    """x = x - transpose(x), which doubles the places that a value is read at."""
    for n in range(0, ops, 2):
        yield "transpose", f"%v{n}"
        yield "sub", f"%v{n}", f"%v{n + 1}"


def transformer(ops: int) -> Ops:
    """Layers of attention and a gated MLP. Each input is given by how far back it is."""
    layer = [
        *(("miopen.softmax", 1), ("matmul", 1, 0), ("sub", 1, 0), ("matmul", 3, 0), ("sub", 1, 0)),
        *(("transpose", 1), ("matmul", 4, 1), ("mul", 1, 0), ("miopen.softmax", 1)),
        *(("matmul", 9, 0), ("matmul", 2, 1), ("matmul", 1, 0), ("sub", 1, 13)),
        *(("miopen.softmax", 1), ("matmul", 1, 0), ("sigmoid", 1), ("mul", 1, 2)),
        *(("matmul", 1, 0), ("sub", 1, 0), ("sub", 1, 7)),
    ]
    for n, (name, *distances) in zip(range(1, ops + 1), itertools.cycle(layer)):
        yield str(name), *(f"%v{n - int(back) if back else 0}" for back in distances)


GRAPHS = {
    graph.__name__.replace("_", "-"): graph
    for graph in (chain, short_chains, ladder, pairs, fan_out, mirrors, transformer)
}


def model(ops: Ops, shared_destination: bool) -> str:
    """In generic form, returning every value that no op reads."""
    lines, unread = [], dict[str, None]()
    for n, (name, *inputs) in enumerate(ops, 1):
        if n == 1 or not shared_destination:
            out = f"%e{n}"
            lines.append(f"  {out} = tensor.empty() : {T}")
        attributes = "{perm = [1, 0]} " if name == "transpose" else ""
        operands, types = ", ".join([*inputs, out]), ", ".join([T] * (len(inputs) + 1))
        signature = f"(!hip.context, {types}) -> {T}"
        lines.append(f'  %v{n} = "hip.{name}"(%ctx, {operands}) {attributes}: {signature}')
        for value in inputs:
            unread.pop(value, None)
        unread[f"%v{n}"] = None
    types = ", ".join([T] * len(unread))
    header = f"func.func @main_graph(%ctx: !hip.context, %v0: {T}) -> ({types}) {{"
    return "\n".join([header, *lines, f"  return {', '.join(unread)} : {types}", "}"])


def measure(name: str, text: str) -> tuple[float, float, int]:
    """The CPU seconds and peak MiB of `rocfuse-opt`, parsing and printing included, and how many
    kernels it made."""
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "graph.mlir"), Path(folder, "out.mlir")
        source.write_text(text)
        tool = Path(sys.executable).with_name("rocfuse-opt")
        command = [str(part) for part in (tool, f"--{name}", source, "-o", output)]
        _, status, usage = os.wait4(os.posix_spawn(tool, command, os.environ), 0)
        if status:
            sys.exit(f"rocfuse-opt --{name} failed")
        kernels = output.read_text().count("func.func") - 1
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pass", dest="name", choices=PASSES, default=PASSES[0])
    parser.add_argument("--sizes", nargs="+", type=int, default=[5000, 50000], metavar="OPS")
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    parser.add_argument(
        "--shared-destination", action="store_true", help="one tensor.empty, as after cse"
    )
    options = parser.parse_args()

    print(f"{'graph':14}{'ops':>8}{'kernels':>9}{'CPU s':>8}{'MiB':>7}")
    for graph in options.graphs:
        for ops in options.sizes:
            text = model(GRAPHS[graph](ops), options.shared_destination)
            seconds, mebibytes, kernels = measure(options.name, text)
            print(f"{graph:14}{ops:8}{kernels:9}{seconds:8.2f}{mebibytes:7.0f}", flush=True)


if __name__ == "__main__":
    main()
