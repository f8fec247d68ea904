"""Rank a model's kernels by their distance from the roofline.

    python benchmarks/gpu.py --arch sm_90 --prepare programs --models models --only architectures
    python benchmarks/roofline.py programs convnext swin

A launch is timed inside a replay of the whole model, so it finds the caches as they really are.
Its floor is an empty launch, plus the longer of moving its bytes once and doing its matrix work,
at the data sheet's rates.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu_bench import CALLS_IN_A_GRAPH, Bench
from tables import print_table
from workloads import WORKLOADS

import rocfuse
from rocfuse.explain.records import Explained, LaunchFacts, read_report


def launch_times(bench: Bench, replay: Callable[[], None], launches: int) -> list[float]:
    """Microseconds from the end of one launch to the end of the next, so that gaps count too."""
    profiler = bench.torch.profiler
    with bench.alone(), profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as trace:
        replay()
        bench.torch.cuda.synchronize()
    ends = sorted(x.time_range.end for x in trace.events() if x.device_type.name == "CUDA")
    if len(ends) != CALLS_IN_A_GRAPH * launches:
        raise RuntimeError(f"the trace has {len(ends)} launches, not {launches} for each call")
    return [
        statistics.median(
            ends[n] - ends[n - 1] for n in range(launches + first, len(ends), launches)
        )
        for first in range(launches)
    ]


def floor(model: Explained, launch: LaunchFacts) -> float:
    gpu = model.product
    moving = (launch.bytes_read + launch.bytes_written) / gpu.memory_gb_per_s / 1e3
    rate = gpu.matrix_tflops_by_dtype.get(launch.matrix_dtype or "", gpu.vector_tflops)
    return gpu.launch_us * launch.repeats + max(moving, launch.matrix_flops / rate / 1e6)


def ranking(model: Explained, times: list[float]) -> list[list[Any]]:
    """A row for each kernel, with the sums over its launches, the furthest from its floor first."""
    launches = defaultdict(list)
    for launch in model.launches:
        launches[launch.kernel].append(launch)
    rows = []
    for kernel, its in launches.items():
        time = sum(sum(times[x.number : x.number + x.repeats]) for x in its)
        least = sum(floor(model, launch) for launch in its)
        op = model.main_op(its[0])
        work = f"{op.name}({', '.join(x.type for x in op.inputs[:2])})" if op else "copy"
        rows.append([round(time - least, 1), round(time, 1), len(its), kernel, work])
    return sorted(rows, reverse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("programs", type=Path, help="the folder that gpu.py --prepare filled")
    parser.add_argument("names", nargs="+", help="the workloads")
    options, bench = parser.parse_args(), Bench()
    for workload in (w for w in WORKLOADS if w.name in options.names):
        contest = bench.contest(workload, options.programs)
        program = rocfuse.load(options.programs / f"{workload.name}.rocfuse", contest.weights)
        model = read_report(program.report())
        call = bench.call(program, contest)
        replay = bench.checked_graph(workload.name, call, contest.truth, contest.precision)
        rows = ranking(model, launch_times(bench, replay, model.launch_count))
        header = ["Over the floor, µs", "Time, µs", "Launches", workload.name, "Main op"]
        print_table(header, ([*map(str, row)] for row in rows))


if __name__ == "__main__":
    main()
