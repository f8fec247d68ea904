"""Checking and timing one workload on the GPU. Several processes may share the card, in turns."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from workloads import Workload
from workloads.workload import random_tensor

import rocfuse

PEERS = {"eager": None, "compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}
"""max-autotune's own graphs copy the inputs, so it gets the same capture as all the others."""
TOLERANCE = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 2e-2, "int8": 4e-2}
CALLS_IN_A_GRAPH = 20
ROUNDS = 15


def parse_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The parser's own, and those that say where to compile, time and report."""
    parser.formatter_class = argparse.RawTextHelpFormatter
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--arch", help="compile for this architecture")
    source.add_argument("--programs", type=Path, help="time the programs prepared in this folder")
    parser.add_argument("--prepare", type=Path, help="save the programs in this folder, and stop")
    parser.add_argument("--json", type=Path, help="write the results here")
    options = parser.parse_args()
    if options.prepare and not options.arch:
        parser.error("--prepare needs --arch")
    return options


class WrongResultError(Exception):
    pass


class Bench:
    def __init__(self) -> None:
        """All timing on a machine takes turns by one lock, Inductor's own autotuning included."""
        import torch
        from filelock import FileLock
        from torch._inductor.runtime.benchmarking import benchmarker

        self.torch, self.turn = torch, FileLock(Path(tempfile.gettempdir()) / "rocfuse-gpu.lock")
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        benchmarker.benchmark_gpu = partial(self._autotune, benchmarker.benchmark_gpu)

    def _autotune(
        self, timer: Callable[..., Any], call: Any, *arguments: Any, **options: Any
    ) -> Any:
        call()  # the first call compiles a launcher, which takes fifty times as long as the timing
        with self._alone():
            return timer(call, *arguments, **options)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with self.turn.acquire(poll_interval=0.005):
            yield
            self.torch.cuda.synchronize()

    def card(self) -> dict[str, Any]:
        """The copy rate is the driver's own, on 2 GiB and outside a graph, which would slow it."""
        with self._alone():
            source = self.torch.randn(2**29, device="cuda")
            target = self.torch.empty_like(source)

            def copies() -> None:
                for _ in range(CALLS_IN_A_GRAPH):
                    target.copy_(source)

            rate = 2 * source.nbytes / self._microseconds({"copy": copies})["copy"] / 1000
        name, version = self.torch.cuda.get_device_name(), str(self.torch.__version__)
        return {"gpu": name, "torch": version, "copy_gb_per_s": rate}

    def run(self, workload: Workload, folder: Path, peers: list[str]) -> dict[str, Any]:
        torch = self.torch
        torch.compiler.reset()  # past its limit of recompiles, PyTorch would quietly run eagerly
        workload.import_peer()
        with self._alone():
            torch.manual_seed(0)
            contest = workload.contest(torch, folder)
            arguments = contest.arguments
            contest.function(*arguments)  # cuDNN chooses its algorithms with the card to itself

        # A captured graph holds only addresses, so `calls` keeps their owners alive.
        calls = {}
        for path in sorted(folder.glob(f"{workload.name}[.@]*")):
            name = "rocfuse" + path.stem.removeprefix(workload.name)
            program = rocfuse.load(path, contest.weights)
            calls[name] = partial(self._launch, program, contest.inputs, [])
        if "rocfuse" not in calls:
            raise FileNotFoundError(f"{folder} has no program for {workload.name}")
        calls |= {name: partial(peer, *arguments) for name, peer in contest.own_peers.items()}
        graphs = {}
        for peer in peers if not contest.own_peers else ():
            mode, call = PEERS[peer], contest.function
            if mode is not None:
                call = torch.compile(call, mode=mode, dynamic=False)
                call(*arguments)
            calls[peer] = partial(call, *arguments)
            graphs[peer] = self._checked_graph(peer, calls[peer], contest.truth, contest.precision)
        for name in [name for name in calls if name not in graphs]:
            graphs[name] = self._checked_graph(name, calls[name], contest.truth, contest.precision)
        times = self._microseconds({name: graphs[name] for name in calls})
        moved = sum(x.nbytes for x in (*arguments, calls["rocfuse"].args[-1][0]))
        rival = next(iter(contest.own_peers), None) or min(peers, key=times.__getitem__)
        waits = self._calls_and_waits(calls["rocfuse"], calls[rival])
        return {"group": workload.group, "bytes": moved, "us": times, "peer": rival, "waits": waits}

    def _calls_and_waits(self, ours: partial[Any], peer: Callable[[], Any]) -> list[float]:
        """Microseconds on the host's clock for one call and a wait. The peer replays a graph."""
        samples: list[list[float]] = [[], []]
        with self._alone():
            graph = self.torch.cuda.CUDAGraph()
            with self.torch.cuda.graph(graph):
                peer()
            stream = self.torch.cuda.current_stream()
            program, inputs, outputs = ours.args
            run = partial(program.run, inputs, stream=stream, outputs=outputs)
            for _ in range(10 * ROUNDS):
                for times, call in zip(samples, (run, graph.replay)):
                    start = time.perf_counter()
                    call()
                    stream.synchronize()
                    times.append((time.perf_counter() - start) * 1e6)
        return [statistics.median(times) for times in samples]

    def _launch(self, program: rocfuse.Program, inputs: list[Any], outputs: list[Any]) -> Any:
        if not outputs:
            tensors = (random_tensor(self.torch, x) for x in program.outputs.values())
            outputs += (tensor.fill_(float("nan")) for tensor in tensors)
        program.run(inputs, stream=self.torch.cuda.current_stream(), outputs=outputs)
        return outputs[0]

    def _checked_graph(
        self, name: str, call: Callable[[], Any], truth: Any, precision: str | None = None
    ) -> Callable[[], None]:
        """What is checked is what a replay of the timed graph leaves behind."""
        with self._alone():
            for _ in range(3):
                call()
            graph = self.torch.cuda.CUDAGraph()
            with self.torch.cuda.graph(graph):
                for _ in range(CALLS_IN_A_GRAPH):
                    result = None  # so that the next result takes this one's memory, as ours does
                    result = call()
            result.fill_(float("nan"))
            graph.replay()
            error = float((result.double() - truth).norm() / truth.norm())
        if not error <= TOLERANCE[precision or str(result.dtype).removeprefix("torch.")]:
            raise WrongResultError(f"{name} is wrong: its relative error is {error}")
        return partial(graph.replay)

    def _microseconds(self, graphs: dict[str, Callable[[], None]]) -> dict[str, float]:
        """Medians for one call. Contenders take turns, so that drift falls on all alike."""
        samples: dict[str, list[float]] = {name: [] for name in graphs}
        with self._alone():
            for _, (name, replay) in product(range(ROUNDS), graphs.items()):
                start, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
                replay()  # keeps the GPU busy while the timed replay is queued
                start.record()
                replay()
                end.record()
                end.synchronize()
                samples[name].append(start.elapsed_time(end) * 1000 / CALLS_IN_A_GRAPH)
        return {name: statistics.median(times) for name, times in samples.items()}
