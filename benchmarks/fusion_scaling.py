"""Times the fusion passes on large graphs, to show that they are linear in the number of ops.

python benchmarks/fusion_scaling.py [--pass fuse] [--sizes 5000 50000] [--graphs chain fan-out]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rocfuse import mlir
from rocfuse.dialects.syntax.reader import parse
from rocfuse.passes.fuse import Fuse
from rocfuse.passes.hip_fuse_rocmlir import HipFuseRocmlir

PASSES = {kind.name: kind for kind in (HipFuseRocmlir, Fuse)}
T = "tensor<4x8xf32>"

Subtractions = Iterator[tuple[str, str]]
"""The two inputs of each op. Op `n` defines `%v{n}`, counting from 1, and `%v0` is an argument."""


def chain(ops: int) -> Subtractions:
    """One kernel."""
    for n in range(ops):
        yield f"%v{n}", "%v0"


def short_chains(ops: int) -> Subtractions:
    """A kernel for every two ops, since every other value is used twice."""
    for n in range(ops):
        yield f"%v{n}", "%v0" if n % 2 else f"%v{n}"


def fan_out(ops: int) -> Subtractions:
    """Half of the ops read one value, and one kernel takes all their results as arguments."""
    yield "%v0", "%v0"
    half = ops // 2
    for _ in range(half):
        yield "%v1", "%v0"
    for n in range(half + 1, ops):
        yield f"%v{n}", f"%v{n - half + 1}"


GRAPHS = {"chain": chain, "short-chains": short_chains, "fan-out": fan_out}


def model(subtractions: Subtractions, shared_destination: bool) -> str:
    lines = [f"func.func @main_graph(%ctx: !hip.context, %v0: {T}) -> {T} {{"]
    for n, (a, b) in enumerate(subtractions, 1):
        if n == 1 or not shared_destination:
            out = f"%e{n}"
            lines.append(f"  {out} = tensor.empty() : {T}")
        lines.append(f"  %v{n} = hip.sub(%ctx) ins({a}, {b} : {T}, {T}) outs({out} : {T}) : {T}")
    return "\n".join([*lines, f"  return %v{n} : {T}", "}"])


def time_pass(name: str, text: str) -> float:
    module = parse(text, "graph.mlir", mlir.new_context())
    start = time.process_time()
    PASSES[name]().run(module)
    return time.process_time() - start


def time_command(name: str, text: str) -> float:
    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "graph.mlir")
        source.write_text(text)
        tool = Path(sys.executable).with_name("rocfuse-opt")
        start = spent()
        subprocess.run([tool, f"--{name}", source, "-o", Path(folder, "out.mlir")], check=True)
        return spent() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pass", dest="name", choices=PASSES, default=HipFuseRocmlir.name)
    parser.add_argument("--sizes", nargs="+", type=int, default=[5000, 50000], metavar="OPS")
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    parser.add_argument(
        "--shared-destination", action="store_true", help="one tensor.empty, as after cse"
    )
    options = parser.parse_args()

    print(f"{'CPU seconds':14}{'ops':>8}{'pass':>8}{'rocfuse-opt':>13}")
    for graph in options.graphs:
        for ops in options.sizes:
            text = model(GRAPHS[graph](ops), options.shared_destination)
            alone, whole = time_pass(options.name, text), time_command(options.name, text)
            print(f"{graph:14}{ops:8}{alone:8.2f}{whole:13.2f}", flush=True)


if __name__ == "__main__":
    main()
