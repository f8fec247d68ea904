"""Checking and timing one workload on the GPU. Several processes may share the card, in turns."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from workloads import Workload

import rocfuse
from rocfuse.datatypes import TensorType

PEERS = {"eager": None, "compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}
"""max-autotune's own graphs copy the inputs, so it gets the same capture as all the others."""
TOLERANCE = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 2e-2}
CALLS_IN_A_GRAPH = 20
ROUNDS = 15


class WrongResultError(Exception):
    pass


class Bench:
    def __init__(self, turn: Any) -> None:
        """`turn` is a lock, held for all timing, Inductor's own autotuning included."""
        import torch
        from torch._inductor.runtime.benchmarking import benchmarker

        self.torch, self.turn = torch, turn
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        benchmarker.benchmark_gpu = self._alone()(benchmarker.benchmark_gpu)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with self.turn:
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
        torch, function = self.torch, partial(workload.theirs, self.torch)
        torch.compiler.reset()  # past its limit of recompiles, PyTorch would quietly run eagerly
        with self._alone():
            torch.manual_seed(0)
            inputs = [self._random(tensor) for tensor in workload.inputs]
            weights = {name: self._weight(tensor) for name, tensor in workload.weights.items()}
            arguments = [*inputs, *weights.values()]
            on_host = {name: weight.cpu() for name, weight in weights.items()}
            with torch.backends.cudnn.flags(enabled=False):
                truth = function(*(x.double() if x.is_floating_point() else x for x in arguments))
            function(*arguments)  # cuDNN chooses its algorithms now, with the card to itself

        # A captured graph holds only addresses, so `calls` keeps their owners alive.
        calls, graphs = {}, {}
        for path in sorted(folder.glob(f"{workload.name}[.@]*")):
            name = "rocfuse" + path.stem.removeprefix(workload.name)
            calls[name] = partial(self._launch, rocfuse.load(path, on_host), inputs, [])
        if "rocfuse" not in calls:
            raise FileNotFoundError(f"{folder} has no program for {workload.name}")
        for peer in peers:
            mode, call = PEERS[peer], function
            if mode is not None:
                call = torch.compile(function, mode=mode, dynamic=False)
                call(*arguments)
            calls[peer] = partial(call, *arguments)
            graphs[peer] = self._checked_graph(peer, calls[peer], truth)
        ours = {
            n: self._checked_graph(n, call, truth) for n, call in calls.items() if n not in PEERS
        }
        with self._alone():
            times = self._microseconds(ours | graphs)
        moved = sum(x.nbytes for x in (*arguments, calls["rocfuse"].args[-1][0]))
        return {"group": workload.group, "bytes": moved, "us": times}

    def _launch(self, program: rocfuse.Program, inputs: list[Any], outputs: list[Any]) -> Any:
        if not outputs:
            outputs += (self._random(x).fill_(float("nan")) for x in program.outputs.values())
        program.run(inputs, stream=self.torch.cuda.current_stream(), outputs=outputs)
        return outputs[0]

    def _random(self, tensor: TensorType) -> Any:
        values = self.torch.randn(tensor.shape, device="cuda")
        if tensor.dtype.is_bool:
            return values > 0
        return values.to(getattr(self.torch, tensor.dtype.numpy.name))

    def _weight(self, tensor: TensorType) -> Any:
        """Scaled so that a deep network's values neither vanish nor overflow."""
        fan_in = tensor.size // tensor.shape[0] if tensor.rank > 1 else 100
        return self._random(tensor) * fan_in**-0.5

    def _checked_graph(self, name: str, call: Callable[[], Any], truth: Any) -> Callable[[], None]:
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
        if not error <= TOLERANCE[str(result.dtype).removeprefix("torch.")]:
            raise WrongResultError(f"{name} is wrong: its relative error is {error}")
        return partial(graph.replay)

    def _microseconds(self, graphs: dict[str, Callable[[], None]]) -> dict[str, float]:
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
