"""Time recurrent layers beside cuDNN's, through torch.nn, with the same weights on one GPU.

    python benchmarks/recurrence.py --arch sm_90                      compile and time
    python benchmarks/recurrence.py --arch sm_90 --prepare programs   compile only; needs no GPU
    python benchmarks/recurrence.py --programs programs               time only; needs no MLIR

Contenders are replayed from graphs and checked against PyTorch in f64, as in gpu.py. Times include
the input's projection. Each `--config` is one more contender for the layers that it suits.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
from gpu_bench import Bench, parse_flags
from workloads.workload import Contest

import rocfuse

_ONNX_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}
"""PyTorch's gates in ONNX's order."""


@dataclass(frozen=True)
class Layer:
    name: str
    cell: str = "LSTM"
    steps: int = 256
    batch: int = 1
    size: int = 512
    hidden: int = 256
    directions: int = 2
    dtype: str = "float32"
    group = "recurrence"

    def model(self) -> Any:
        """As PyTorch exports it. The weights are placeholders, bound when the Program is loaded."""
        from onnx import ValueInfoProto, helper, numpy_helper

        rows = self.directions, len(_ONNX_GATES[self.cell]) * self.hidden
        shapes = {"w": (*rows, self.size), "r": (*rows, self.hidden), "b": (rows[0], 2 * rows[1])}
        stored = [numpy_helper.from_array(np.zeros(s, self.dtype), n) for n, s in shapes.items()]
        stored.append(numpy_helper.from_array(np.array([0, 0, -1]), "shape"))
        finals = ["h", "c"] if self.cell == "LSTM" else ["h"]
        attributes = {} if self.cell == "LSTM" else {"linear_before_reset": 1}
        direction = "bidirectional" if self.directions == 2 else "forward"
        nodes = [
            helper.make_node(
                self.cell, ["x", *shapes], ["states", *finals], direction=direction, **attributes
            ),
            helper.make_node("Transpose", ["states"], ["by_row"], perm=(0, 2, 1, 3)),
            helper.make_node("Reshape", ["by_row", "shape"], ["y"]),
        ]
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        x = helper.make_tensor_value_info("x", element, (self.steps, self.batch, self.size))
        outputs = [ValueInfoProto(name=name) for name in ("y", *finals)]
        graph = helper.make_graph(nodes, self.name, [x], outputs, stored)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])

    def prepare(self, arch: str, folder: Path, configs: list[str]) -> None:
        programs = {"": rocfuse.compile(self.model(), arch)}
        programs["@per-step"] = rocfuse.compile(self.model(), arch, recurrence="per-step")
        for config in configs:
            try:
                note = "@" + config.replace(",", "_").replace("=", "")
                programs[note] = rocfuse.compile(self._configured(config), arch)
            except rocfuse.Error as refusal:
                print(f"{self.name}: leaving out {config}: {refusal.message}")
        for note, program in programs.items():
            program.save(folder / f"{self.name}{note}.rocfuse", weights=False)

    def _configured(self, config: str) -> Any:
        from rocfuse import mlir
        from rocfuse.frontends.onnx.importer import import_model

        module = import_model(self.model(), mlir.new_context(), None)
        for op in mlir.ops_in(mlir.body_of(module.body.operations[0].operation)):
            if op.name == f"rocfuse.{self.cell.lower()}":
                text = f"recurrence:v1:{config}"
                op.attributes["perf_config"] = mlir.ir.StringAttr.get(text, module.context)
        return module

    def import_peer(self) -> None:
        """It needs no more than torch."""

    def contest(self, torch: Any, _: Path) -> Contest:
        dtype = getattr(torch, self.dtype)
        make = getattr(torch.nn, self.cell)
        layer, wide = (
            make(self.size, self.hidden, bidirectional=self.directions == 2).to("cuda", each)
            for each in (dtype, torch.float64)
        )
        wide.load_state_dict(layer.state_dict())
        x = torch.randn(self.steps, self.batch, self.size, device="cuda").to(dtype)

        def stacked(name: str) -> Any:
            order = _ONNX_GATES[self.cell]
            suffixes = ("l0", "l0_reverse")[: self.directions]
            gates = (getattr(layer, f"{name}_{suffix}").chunk(len(order)) for suffix in suffixes)
            return torch.stack([torch.cat([each[n] for n in order]) for each in gates]).cpu()

        weights = {"w": stacked("weight_ih"), "r": stacked("weight_hh")}
        weights["b"] = torch.cat([stacked("bias_ih"), stacked("bias_hh")], 1)

        def run(x: Any) -> Any:
            return layer(x)[0]

        return Contest([x], weights, run, [x], wide(x.double())[0], own_peers={"cudnn": run})


LAYERS = (
    Layer("lstm"),
    Layer("lstm-640", size=640),
    Layer("lstm-f16", dtype="float16"),
    Layer("lstm-batch-8", batch=8),
    Layer("lstm-batch-64", batch=64),
    Layer("lstm-hidden-64", size=64, hidden=64),
    Layer("lstm-hidden-1024", hidden=1024, directions=1),
    Layer("gru", "GRU"),
)


def measure(layers: list[Layer], folder: Path, output: Path | None) -> bool:
    """Whether every layer ran and was right."""
    bench, results = Bench(), {}
    bench.torch.backends.cudnn.allow_tf32 = False  # or its f32 would not pass the check
    report = {"gpu": bench.torch.cuda.get_device_name(), "layers": results}
    print(report["gpu"])
    for layer in layers:
        try:
            results[layer.name] = times = bench.run(layer, folder, [])["us"]
        except Exception as problem:
            print(f"{layer.name}: FAILED: {problem!r}", flush=True)
            continue
        listed = ", ".join(f"{name} {time:.0f}" for name, time in times.items())
        print(f"{layer.name}: {times['cudnn'] / times['rocfuse']:.2f}x; us: {listed}", flush=True)
        if output:
            output.write_text(json.dumps(report, indent=1) + "\n")
    return len(results) == len(layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of the layers' names")
    parser.add_argument("--config", nargs="+", default=[], help="such as lanes=16,numWaves=4")
    options = parse_flags(parser)
    chosen = [layer for layer in LAYERS if any(fnmatch(layer.name, p) for p in options.only)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.programs or options.prepare or Path(scratch)
        for layer in chosen if options.arch else ():
            folder.mkdir(parents=True, exist_ok=True)
            layer.prepare(options.arch, folder, options.config)
        if not options.prepare:
            sys.exit(not measure(chosen, folder, options.json))


if __name__ == "__main__":
    main()
