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
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from gpu_bench import PEERS, Bench, parse_flags
from through_registers import through_registers
from workloads import WORKLOADS, Workload

import rocfuse

_bench: Bench
"""Each worker process has its own."""


def _start() -> None:
    global _bench
    _bench = Bench()


def _card() -> dict[str, Any]:
    return _bench.card()


def _run(name: str, folder: Path, peers: list[str]) -> dict[str, Any]:
    return _bench.run(next(w for w in WORKLOADS if w.name == name), folder, peers)


def speedup(result: dict[str, Any]) -> float:
    return result["us"][result["peer"]] / result["us"]["rocfuse"]


def measure(
    workloads: list[Workload], folder: Path, peers: list[str], jobs: int, output: Path | None
) -> bool:
    """Whether every workload ran and was right."""
    context, results = multiprocessing.get_context("spawn"), {}
    with ProcessPoolExecutor(jobs, context, _start) as pool:
        card = pool.submit(_card)
        # The models take longest to compile, and come last in the list.
        runs = {pool.submit(_run, w.name, folder, peers): w.name for w in reversed(workloads)}
        report = card.result()
        rate = report["copy_gb_per_s"]
        print(f"{report['gpu']}, PyTorch {report['torch']}; a copy moves {rate:.0f} GB/s")
        for run in as_completed(runs):
            if run.exception() is not None:
                print(f"{runs[run]}: FAILED: {run.exception()!r}", flush=True)
                continue
            results[runs[run]] = result = run.result()
            share = result["bytes"] / result["us"]["rocfuse"] / 1000 / rate
            times = ", ".join(f"{name} {time:.2f}" for name, time in result["us"].items())
            times += "; with a wait {:.0f}, the peer {:.0f}".format(*result["waits"])
            print(
                f"{runs[run]}: {speedup(result):.2f}x, {share:.0%} of copy; us: {times}", flush=True
            )
            report["workloads"] = {w.name: results[w.name] for w in workloads if w.name in results}
            if output:
                output.write_text(json.dumps(report, indent=1) + "\n")
    for group in dict.fromkeys(w.group for w in workloads if w.name in results):
        ratios = [speedup(result) for result in results.values() if result["group"] == group]
        mean = statistics.geometric_mean(ratios)
        print(f"{group}: geometric mean {mean:.3f}x, least {min(ratios):.3f}x")
    return len(results) == len(workloads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, help="the folder that export_models.py filled")
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of names or groups")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile the peers")
    parser.add_argument(
        "--through-registers",
        action="store_true",
        help="also compile each workload with no asynchronous copies, as WORKLOAD@registers",
    )
    parser.add_argument(
        "--persistent",
        action="store_true",
        help="also compile each workload to one launch, as WORKLOAD@persistent",
    )
    options = parse_flags(parser)
    chosen = [
        w for w in WORKLOADS if any(fnmatch(n, p) for p in options.only for n in (w.name, w.group))
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.programs or options.prepare or Path(scratch)
        if options.arch:
            folder.mkdir(parents=True, exist_ok=True)
            for workload in chosen:
                workload.prepare(options.arch, folder, options.models)
                if options.through_registers:
                    with through_registers():
                        workload.prepare(options.arch, folder, options.models, "@registers")
                if options.persistent:
                    with patch("rocfuse.compile", partial(rocfuse.compile, fusion="persistent")):
                        workload.prepare(options.arch, folder, options.models, "@persistent")
        if not options.prepare:
            sys.exit(not measure(chosen, folder, options.peers, options.jobs, options.json))


if __name__ == "__main__":
    main()
