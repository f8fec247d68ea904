"""Time the host's part of a call on PyTorch's GPU tensors, whose kernels do next to nothing.

    python benchmarks/calls.py --arch sm_90 --prepare programs   compile only; needs no GPU
    python benchmarks/calls.py --programs programs               time only; needs no MLIR

Each figure is the median of bursts that are too short to fill the GPU's queue.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu_bench import parse_flags

import rocfuse
from rocfuse.types.datatypes import DType, TensorType

INPUT_COUNTS = (2, 123)
BURSTS, CALLS_IN_A_BURST = 200, 20


def prepare(arch: str, folder: Path, count: int) -> None:
    from rocfuse.checking.selftest.graphs import graph

    def total(builder: Any, first: Any, *others: Any) -> Any:
        for other in others:
            first = builder.op("hip.add", first, other)
        return first

    program = rocfuse.compile(graph(total, *[TensorType((256,), DType.F32)] * count), arch=arch)
    program.save(folder / f"sum{count}.rocfuse")


def host_microseconds(call: Callable[[], object], wait: Callable[[], None]) -> float:
    samples = []
    for _ in range(BURSTS):
        start = time.perf_counter()
        for _ in range(CALLS_IN_A_BURST):
            call()
        samples.append((time.perf_counter() - start) * 1e6 / CALLS_IN_A_BURST)
        wait()
    return statistics.median(samples)


def measure(program: rocfuse.Program) -> None:
    import torch

    inputs = [torch.randn(x.shape, device="cuda") for x in program.inputs.values()]
    stream, outputs = torch.cuda.current_stream(), [torch.empty_like(inputs[0])]
    bound = program.bind_tensors(inputs, outputs)
    calls = {
        "run": lambda: program.run(inputs, stream=stream),
        "run with outputs": lambda: program.run(inputs, stream=stream, outputs=outputs),
        "bound": lambda: bound.launch(stream),
    }
    times = {name: host_microseconds(call, torch.cuda.synchronize) for name, call in calls.items()}
    torch.testing.assert_close(outputs[0], sum(inputs))
    print(f"{len(inputs) + 1} tensors, us:", ", ".join(f"{k} {v:.1f}" for k, v in times.items()))


def main() -> None:
    options = parse_flags(argparse.ArgumentParser(description=__doc__))
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.programs or options.prepare or Path(scratch)
        for count in INPUT_COUNTS:
            if options.arch:
                folder.mkdir(parents=True, exist_ok=True)
                prepare(options.arch, folder, count)
            if not options.prepare:
                measure(rocfuse.load(folder / f"sum{count}.rocfuse"))


if __name__ == "__main__":
    main()
