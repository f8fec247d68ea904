"""Time rocfuse beside PyTorch on one GPU, in one run.

    python benchmarks/gpu.py --arch sm_90                      compile and time
    python benchmarks/gpu.py --arch sm_90 --prepare programs   compile only; needs no GPU
    python benchmarks/gpu.py --programs programs               time only; needs no MLIR

Every contender is captured in a graph and replayed on the same random inputs, in turn with the
others, and its result is checked against PyTorch in f64. A file named `WORKLOAD@NOTE.rocfuse`
among the programs is timed as one more contender, which is how configs are compared.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from workloads import WORKLOADS, Workload

import rocfuse
from rocfuse.datatypes import TensorType

PEERS = {"eager": None, "compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}
"""max-autotune's own graphs copy the inputs, so it gets the same capture as all the others."""
TOLERANCE = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 2e-2}
CALLS_IN_A_GRAPH = 20
ROUNDS = 15


def prepare(workloads: list[Workload], arch: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for workload in workloads:
        rocfuse.compile(workload.module(), arch=arch).save(
            folder / f"{workload.name}.rocfuse", weights=False
        )


class Bench:
    def __init__(self) -> None:
        import torch

        self.torch = torch
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True

    def random(self, tensor: TensorType) -> Any:
        values = self.torch.randn(tensor.shape, device="cuda")
        if tensor.dtype.is_bool:
            return values > 0
        return values.to(getattr(self.torch, tensor.dtype.numpy.name))

    def weight(self, tensor: TensorType) -> Any:
        """Scaled so that a deep network's values neither vanish nor overflow."""
        fan_in = tensor.size // tensor.shape[0] if tensor.rank > 1 else 100
        return self.random(tensor) * fan_in**-0.5

    def capture(self, call: Callable[[], object]) -> Callable[[], None]:
        for _ in range(3):
            call()
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            for _ in range(CALLS_IN_A_GRAPH):
                call()
        return partial(graph.replay)

    def microseconds(self, graphs: dict[str, Callable[[], None]]) -> dict[str, float]:
        """Medians for one call. Contenders take turns, so that drift falls on all alike."""
        samples: dict[str, list[float]] = {name: [] for name in graphs}
        for _ in range(ROUNDS):
            for name, replay in graphs.items():
                start, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
                replay()  # keeps the GPU busy while the timed replay is queued
                start.record()
                replay()
                end.record()
                end.synchronize()
                samples[name].append(start.elapsed_time(end) * 1000 / CALLS_IN_A_GRAPH)
        return {name: statistics.median(times) for name, times in samples.items()}

    def copy_gb_per_s(self) -> float:
        """Bytes read and written by the driver's own copy of 2 GiB, which a graph would slow."""
        source = self.torch.randn(2**29, device="cuda")
        target = self.torch.empty_like(source)

        def copies() -> None:
            for _ in range(CALLS_IN_A_GRAPH):
                target.copy_(source)

        return 2 * source.nbytes / self.microseconds({"copy": copies})["copy"] / 1000

    def require_right(self, name: str, result: Any, truth: Any) -> None:
        error = float((result.double() - truth).norm() / truth.norm())
        if not error <= TOLERANCE[str(result.dtype).removeprefix("torch.")]:
            raise SystemExit(f"{name} is wrong: its relative error is {error}")

    def run(self, workload: Workload, folder: Path, peers: list[str]) -> dict[str, Any]:
        torch = self.torch
        inputs = [self.random(tensor) for tensor in workload.inputs]
        weights = {name: self.weight(tensor) for name, tensor in workload.weights.items()}
        on_host = {name: weight.cpu() for name, weight in weights.items()}
        arguments, function = [*inputs, *weights.values()], partial(workload.theirs, torch)
        truth = function(*(x.double() if x.is_floating_point() else x for x in arguments)).double()
        graphs, alive = {}, []
        for path in (
            folder / f"{workload.name}.rocfuse",
            *sorted(folder.glob(f"{workload.name}@*")),
        ):
            program, name = (
                rocfuse.load(path, on_host),
                "rocfuse" + path.stem.removeprefix(workload.name),
            )
            [tensor] = program.outputs.values()
            result = self.random(tensor).fill_(float("nan"))
            graphs[name] = self.capture(partial(self._launch, program, inputs, result))
            self.require_right(f"{workload.name}: {name}", result, truth)
            alive.append((program, result))
        for peer in peers:
            torch.compiler.reset()
            mode = PEERS[peer]
            call = function if mode is None else torch.compile(function, mode=mode, dynamic=False)
            self.require_right(f"{workload.name}: {peer}", call(*arguments), truth)
            graphs[peer] = self.capture(partial(call, *arguments))
        moved = sum(x.bytes for x in (*workload.inputs, *workload.weights.values(), tensor))
        return {"group": workload.group, "bytes": moved, "us": self.microseconds(graphs)}

    def _launch(self, program: rocfuse.Program, inputs: list[Any], result: Any) -> None:
        program.run(inputs, stream=self.torch.cuda.current_stream(), outputs=[result])


def speedup(result: dict[str, Any]) -> float:
    """Over the best of the peers."""
    times = result["us"]
    return min(times[peer] for peer in PEERS if peer in times) / times["rocfuse"]


def measure(workloads: list[Workload], folder: Path, peers: list[str], output: Path | None) -> None:
    bench = Bench()
    rate = bench.copy_gb_per_s()
    report: dict[str, Any] = {
        "gpu": bench.torch.cuda.get_device_name(),
        "torch": bench.torch.__version__,
        "copy_gb_per_s": rate,
        "workloads": (results := {}),
    }
    print(f"{report['gpu']}, PyTorch {report['torch']}; a copy moves {rate:.0f} GB/s")
    for workload in workloads:
        results[workload.name] = result = bench.run(workload, folder, peers)
        share = result["bytes"] / result["us"]["rocfuse"] / 1000 / rate
        times = ", ".join(f"{name} {time:.2f}" for name, time in result["us"].items())
        print(
            f"{workload.name}: {share:.0%} of the copy rate, {speedup(result):.2f}x; us: {times}",
            flush=True,
        )
        if output:
            output.write_text(json.dumps(report, indent=1) + "\n")
    for group in dict.fromkeys(result["group"] for result in results.values()):
        ratios = [speedup(result) for result in results.values() if result["group"] == group]
        print(
            f"{group}: geometric mean {statistics.geometric_mean(ratios):.3f}x, least {min(ratios):.3f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--arch", help="compile for this architecture")
    source.add_argument("--programs", type=Path, help="time the programs prepared in this folder")
    parser.add_argument("--prepare", type=Path, help="save the programs in this folder, and stop")
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of names or groups")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--json", type=Path, help="write the results here")
    options = parser.parse_args()
    if options.prepare and not options.arch:
        parser.error("--prepare needs --arch")
    chosen = [
        w for w in WORKLOADS if any(fnmatch(n, p) for p in options.only for n in (w.name, w.group))
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.programs or options.prepare or Path(scratch)
        if options.arch:
            prepare(chosen, options.arch, folder)
        if not options.prepare:
            measure(chosen, folder, options.peers, options.json)


if __name__ == "__main__":
    main()
