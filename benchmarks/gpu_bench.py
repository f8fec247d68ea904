"""Checking and timing one workload on the GPU. Several processes may share the card, in turns."""

import argparse
import fcntl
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
from workloads.workload import Contest, random_tensor

import rocfuse

PEERS = {
    "eager": None,
    "compile": "default",
    "frozen": "default",
    "max-autotune": "max-autotune-no-cudagraphs",
}
"""max-autotune's own graphs copy the inputs, so it gets the same capture as all the others."""
FREEZING = ("frozen", "max-autotune")
"""These may treat a module's weights as constants, as rocfuse does."""
TOLERANCE = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 2e-2, "int8": 4e-2}
TOLERANCE["deep float16"] = 1.5e-2  # PyTorch itself errs by over 5e-3 on some whole networks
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
        from torch._inductor.runtime.benchmarking import benchmarker

        self.torch, self._has_turn = torch, False
        self._lock = (Path(tempfile.gettempdir()) / "rocfuse-gpu.lock").open("w")
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        benchmarker.benchmark_gpu = partial(self._autotune, benchmarker.benchmark_gpu)

    def _autotune(
        self, timer: Callable[..., Any], call: Any, *arguments: Any, **options: Any
    ) -> Any:
        call()  # the first call compiles a launcher, which takes fifty times as long as the timing
        with self.alone():
            return timer(call, *arguments, **options)

    @contextmanager
    def alone(self, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
        """With `LOCK_SH`, the turn is shared with other work that is not timed."""
        if self._has_turn:
            yield
            return
        fcntl.flock(self._lock, kind)
        self._has_turn = True
        try:
            yield
            self.torch.cuda.synchronize()
        finally:
            self._has_turn = False
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def card(self) -> dict[str, Any]:
        """The copy rate is the driver's own, on 2 GiB and outside a graph, which would slow it."""
        with self.alone():
            source = self.torch.randn(2**29, device="cuda")
            target = self.torch.empty_like(source)

            def copies() -> None:
                for _ in range(CALLS_IN_A_GRAPH):
                    target.copy_(source)

            rate = 2 * source.nbytes / self.microseconds({"copy": copies})["copy"] / 1000
        name, version = self.torch.cuda.get_device_name(), str(self.torch.__version__)
        return {"gpu": name, "torch": version, "copy_gb_per_s": rate}

    def contest(self, workload: Workload, folder: Path) -> Contest:
        workload.import_peer()
        with self.alone(fcntl.LOCK_SH):
            self.torch.manual_seed(0)
            return workload.contest(self.torch, folder)

    def call(self, program: rocfuse.Program, contest: Contest) -> partial[Any]:
        return partial(self._launch, program, contest.inputs, [])

    def run(self, workload: Workload, folder: Path, peers: list[str]) -> dict[str, Any]:
        torch = self.torch
        torch.compiler.reset()  # past its limit of recompiles, PyTorch would quietly run eagerly
        contest = self.contest(workload, folder)
        arguments = contest.arguments
        with self.alone():
            contest.function(*arguments)  # cuDNN chooses its algorithms with the card to itself

        # A captured graph holds only addresses, so `calls` keeps their owners alive.
        calls = {}
        for path in sorted(folder.glob(f"{workload.name}[.@]*")):
            name = "rocfuse" + path.stem.removeprefix(workload.name)
            calls[name] = self.call(rocfuse.load(path, contest.weights), contest)
        if "rocfuse" not in calls:
            raise FileNotFoundError(f"{folder} has no program for {workload.name}")
        calls |= {name: partial(peer, *arguments) for name, peer in contest.own_peers.items()}
        graphs = {}
        for peer in peers if not contest.own_peers else ():
            mode, call = PEERS[peer], contest.function
            if mode is not None:
                # Dynamo reads the global setting, and tells its compiled code apart by the options.
                with torch._inductor.config.patch(freezing=peer in FREEZING):
                    options = torch._inductor.list_mode_options(mode) | {
                        "freezing": peer in FREEZING
                    }
                    call = torch.compile(call, options=options, dynamic=False)
                    call(*arguments)
            calls[peer] = partial(call, *arguments)
            graphs[peer] = self.checked_graph(peer, calls[peer], contest.truth, contest.precision)
        for name in [name for name in calls if name not in graphs]:
            graphs[name] = self.checked_graph(name, calls[name], contest.truth, contest.precision)
        times = self.microseconds({name: graphs[name] for name in calls})
        moved = sum(x.nbytes for x in (*arguments, calls["rocfuse"].args[-1][0]))
        rival = next(iter(contest.own_peers), None) or min(peers, key=times.__getitem__)
        waits = self._calls_and_waits(calls["rocfuse"], calls[rival])
        return {"group": workload.group, "bytes": moved, "us": times, "peer": rival, "waits": waits}

    def _calls_and_waits(self, ours: partial[Any], peer: Callable[[], Any]) -> list[float]:
        """Microseconds on the host's clock for one call and a wait. The peer replays a graph."""
        samples: list[list[float]] = [[], []]
        with self.alone():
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

    def checked_graph(
        self, name: str, call: Callable[[], Any], truth: Any, precision: str | None = None
    ) -> Callable[[], None]:
        """What is checked is what a replay of the timed graph leaves behind."""
        with self.alone():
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

    def microseconds(self, graphs: dict[str, Callable[[], None]]) -> dict[str, float]:
        """Medians for one call. Contenders take turns, so that drift falls on all alike."""
        samples: dict[str, list[float]] = {name: [] for name in graphs}
        with self.alone():
            for _, (name, replay) in product(range(ROUNDS), graphs.items()):
                start, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
                replay()  # keeps the GPU busy while the timed replay is queued
                start.record()
                replay()
                end.record()
                end.synchronize()
                samples[name].append(start.elapsed_time(end) * 1000 / CALLS_IN_A_GRAPH)
        return {name: statistics.median(times) for name, times in samples.items()}
