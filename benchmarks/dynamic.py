"""Check and time one Program with symbols at many shapes, beside Programs for one shape each.

    python benchmarks/dynamic.py --arch sm_90 --models M --prepare programs   needs no GPU
    python benchmarks/dynamic.py --programs programs                          needs no MLIR

Every result is checked against onnxruntime's, and graphs are replayed in turn as in gpu.py. What a
new shape adds is the wall time of the first call there, and of the second, which builds a graph,
over the median of later ones. Last, MiniLM is timed beside torch.compile(dynamic=True).
`--prepare` keeps the Programs that the folder has already.
"""

import json
import math
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from dynamic_models import MODELS, Model, filled, hollow, spelled, weights_of
from gpu_bench import Bench, WrongResultError
from real_models import TOLERANCE, compiled
from tables import is_chosen, new_parser, save
from workloads.transformers import WORKLOADS

import rocfuse

Row = dict[str, Any]
_PRECISION = {"f16": "float16", "f32": "float32"}
_LATER_CALLS = 7
[_HUGGING_FACE] = (workload for workload in WORKLOADS if workload.name == "minilm")


def prepare(model: Model, arch: str, models: Path, folder: Path) -> None:
    graph = hollow(model.source(models))
    onnx.save(graph, folder / f"{model.name}.onnx")
    common = [f"--arch={arch}", *[f"--dtype={model.dtype}"] * (model.dtype != "f32")]
    flags = {
        spelled(point): [
            f"--shape={name}={spelled(x.shape)}" for name, x in model.inputs_at(point).items()
        ]
        for point in model.timed
    }
    with tempfile.TemporaryDirectory() as scratch:
        source, whole = Path(scratch) / "model.onnx", Path(scratch) / "model.rocfuse"
        onnx.save(filled(graph), source)
        for label, own in (flags | {"dynamic": model.flags}).items():
            if not (path := _path(folder, model, label)).exists():
                facts = compiled(source, whole, *common, *own)
                path.with_suffix(".json").write_text(json.dumps(facts))
                rocfuse.load(whole).save(path, weights=False)
            facts = json.loads(path.with_suffix(".json").read_text())
            counts = f"{facts['launches']} launches of {facts['kernels']} kernels"
            print(f"{path.stem}: {counts}, compiled in {facts['compile_seconds']:.1f} CPU s")
    if model.name == _HUGGING_FACE.name and not (folder / "minilm-tensors.npz").exists():
        _HUGGING_FACE.prepare(arch, folder, models)


def _path(folder: Path, model: Model, label: str) -> Path:
    return folder / f"{model.name}@{label}.rocfuse"


class ShapeBench(Bench):
    def beside_static(self, model: Model, folder: Path) -> Iterator[Row]:
        import onnxruntime

        graph = filled(onnx.load(folder / f"{model.name}.onnx"))
        weights = weights_of(graph)
        reference = onnxruntime.InferenceSession(graph.SerializeToString())
        dynamic = rocfuse.load(_path(folder, model, "dynamic"), weights)
        # The first of all calls also uploads the weights, and so has a shape of its own.
        dynamic.run(model.inputs_at(tuple(n + 2 for n in model.checked[0])))
        for point in sorted((*model.checked, *model.timed), key=math.prod):
            arrays = model.inputs_at(point)
            inputs = [self.torch.from_numpy(arrays[name]).cuda() for name in dynamic.inputs]
            truths = [self.torch.from_numpy(x).cuda() for x in reference.run(None, arrays)]
            outputs = [self.torch.full_like(x, math.nan) for x in truths]
            row = {"at": spelled(point)} | self._new_shape(dynamic, inputs, outputs)
            errors = [(x - y).abs().max() / y.abs().max() for x, y in zip(outputs, truths)]
            row["error"] = float(self.torch.stack(errors).max())
            if not row["error"] <= TOLERANCE[model.dtype]:
                row["failure"] = "it does not match onnxruntime"
            elif point in model.timed:
                with rocfuse.load(_path(folder, model, spelled(point)), weights) as static:
                    calls = {
                        name: partial(self._call, program, inputs, outputs)
                        for name, program in (("dynamic", dynamic), ("static", static))
                    }
                    row |= self._race(calls, truths[0].double(), model)
            yield row

    def beside_torch(self, model: Model, folder: Path) -> Iterator[Row]:
        self.torch.manual_seed(0)
        contest = _HUGGING_FACE.contest(self.torch, folder)
        dynamic = rocfuse.load(_path(folder, model, "dynamic"), contest.weights)
        peer = self.torch.compile(contest.function, dynamic=True)
        # PyTorch compiles once more for a batch of 1, so those come last.
        for point in sorted(model.timed, key=lambda point: point[0] == 1):
            inputs = [self.torch.from_numpy(x).cuda() for x in model.inputs_at(point).values()]
            truth = contest.function(*inputs)
            outputs = [self.torch.empty_like(truth, dtype=self.torch.float32)]
            calls = {
                "dynamic": partial(self._call, dynamic, inputs, outputs),
                "torch.compile": partial(peer, *inputs),
            }
            yield {"at": spelled(point)} | self._race(calls, truth.double(), model)

    def _call(self, program: rocfuse.Program, inputs: list[Any], outputs: list[Any]) -> Any:
        return program.run(inputs, stream=self.torch.cuda.current_stream(), outputs=outputs)[0]

    def _new_shape(self, program: rocfuse.Program, inputs: list[Any], outputs: list[Any]) -> Row:
        def milliseconds() -> float:
            self.torch.cuda.synchronize()
            start = time.perf_counter()
            self._call(program, inputs, outputs)
            self.torch.cuda.synchronize()
            return (time.perf_counter() - start) * 1000

        with self.alone():
            first, second, *later = (milliseconds() for _ in range(2 + _LATER_CALLS))
        usual = statistics.median(later)
        return {"call_ms": usual, "first_adds_ms": first - usual, "second_adds_ms": second - usual}

    def _race(self, calls: dict[str, Any], truth: Any, model: Model) -> Row:
        """The first contender's time is divided by the second's."""
        precision = _PRECISION[model.dtype]
        try:
            graphs = {n: self.checked_graph(n, call, truth, precision) for n, call in calls.items()}
        except WrongResultError as problem:
            return {"failure": str(problem)}
        times = self.microseconds(graphs)
        ours, theirs = times.values()
        return {f"{name}_us": us for name, us in times.items()} | {"ratio": ours / theirs}


def _until_failure(rows: Iterator[Row]) -> Iterator[Row]:
    try:
        yield from rows
    except Exception as problem:
        traceback.print_exc()
        yield {"failure": repr(problem)}


def measure(models: list[Model], folder: Path, options: Any) -> bool:
    """Whether every result was right."""
    bench = ShapeBench()
    results: dict[str, list[Row]] = {}
    report = {"gpu": bench.torch.cuda.get_device_name(), "results": results}
    print(f"{report['gpu']}, PyTorch {bench.torch.__version__}")
    parts = {f"{x.name} beside static": bench.beside_static(x, folder) for x in models}
    for model in models if not options.no_peer else ():
        if model.name == _HUGGING_FACE.name:
            parts[f"{model.name} beside torch.compile"] = bench.beside_torch(model, folder)
    for title, rows in parts.items():
        for row in _until_failure(rows):
            results.setdefault(title, []).append(row)
            shown = (f"{k} {x:.4g}" if isinstance(x, float) else f"{k} {x}" for k, x in row.items())
            print(f"{title}: {', '.join(shown)}", flush=True)
            save(options, report)
        if ratios := [row["ratio"] for row in results[title] if "ratio" in row]:
            mean = statistics.geometric_mean(ratios)
            print(f"{title}: takes {mean:.3f} of the time (geometric mean of {len(ratios)})")
    return not any("failure" in row for rows in results.values() for row in rows)


def main() -> None:
    parser = new_parser(__doc__)
    place = parser.add_mutually_exclusive_group(required=True)
    place.add_argument("--prepare", type=Path, help="compile, and save the programs in this folder")
    place.add_argument("--programs", type=Path, help="time the programs prepared in this folder")
    parser.add_argument("--arch", help="the architecture to prepare for")
    parser.add_argument("--models", type=Path, help="the folder that export_models.py filled")
    parser.add_argument("--no-peer", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    models = [model for model in MODELS if is_chosen(options, model.name)]
    if options.programs:
        sys.exit(not measure(models, options.programs, options))
    if not options.arch or not options.models:
        parser.error("--prepare needs --arch and --models")
    options.prepare.mkdir(parents=True, exist_ok=True)
    for model in models:
        prepare(model, options.arch, options.models, options.prepare)


if __name__ == "__main__":
    main()
