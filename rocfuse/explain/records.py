"""The parts of a report that explain a Program. Each field is the JSON key of the same name."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, TypeVar

from rocfuse.runtime.format import schema
from rocfuse.runtime.format.manifest import Dim3
from rocfuse.runtime.format.template import Stage
from rocfuse.support.errors import Error
from rocfuse.types.extents.atoms import Symbol

_Record = TypeVar("_Record")
_SUMMED = ("repeats", "bytes_read", "bytes_written", "instructions", "matrix_flops", "modelled_us")
_MAIN_KINDS = (
    "recurrence",
    "ordered",
    "contraction",
    "reduction",
    "window",
    "opaque",
    "pointwise",
    "view",
)


@dataclass(frozen=True)
class Operand:
    source: str | None
    """An op's id, `input:N` for the model's Nth input, or None for a weight or a constant."""
    type: str


@dataclass(frozen=True)
class SourceOp:
    id: str
    """`add.3` is the fourth add that the planner saw."""
    name: str
    kind: str
    """Its fusion class, `reshape`, or `opaque` if it can be in no group."""
    place: str | None
    """`file:line:col` or a node's name, if known."""
    type: str
    inputs: tuple[Operand, ...]


@dataclass(frozen=True)
class SourceGroup:
    ops: tuple[str, ...]
    private: tuple[str, ...]
    """The ops that it never stores: reshapes, and ops that other groups compute as well."""


@dataclass(frozen=True)
class SourceGraph:
    fingerprint: str
    ops: tuple[SourceOp, ...]
    outputs: tuple[Operand, ...]
    groups: tuple[SourceGroup, ...]
    """The plan, in launch order."""
    compiler: str | None = field(default=None, metadata=schema.ADDED)
    """A digest of the rocfuse whose rewrites made this graph."""
    source: str | None = field(default=None, metadata=schema.ADDED)
    """A fingerprint of the model before those rewrites."""


@dataclass(frozen=True)
class Edge:
    producer: str
    consumer: str
    reason: str
    explanation: str


@dataclass(frozen=True)
class Origin:
    """Where a launch came from. A copy has no ops."""

    source_ops: tuple[str, ...]
    stored_ops: tuple[str, ...]


@dataclass(frozen=True)
class RecurrencePath:
    """How one LSTM, GRU or RNN runs."""

    op: str
    kernel: str
    path: Literal["fused", "per-step"]
    reason: str | None
    """Why it is not fused."""
    barriers: int
    """How many times the workgroups of one launch wait to collect a whole state."""


@dataclass(frozen=True)
class LaunchFacts(Origin):
    """One launch, or all of a recurrence's steps with their figures summed."""

    number: int
    repeats: int
    stage: int
    kernel: str
    grid: Dim3
    block: Dim3
    outputs: tuple[str, ...]
    weights: tuple[int, ...]
    """The positions in `Explained.weights` of those that it reads."""
    bytes_read: int
    bytes_written: int
    instructions: int
    matrix_flops: int
    matrix_dtype: str | None
    modelled_us: float
    modelled_bound: str


@dataclass(frozen=True)
class KernelFacts:
    kind: str
    perf_config: str
    config_origin: str
    vgprs: int
    sgprs: int
    lds_bytes: int
    scratch_bytes: int
    occupancy: int
    """The number of waves on each SIMD."""


@dataclass(frozen=True)
class GpuFacts:
    name: str
    memory_gb_per_s: float
    cache_gb_per_s: float
    vector_tflops: float
    matrix_tflops_by_dtype: Mapping[str, float]
    launch_us: float
    most_occupancy: int


@dataclass(frozen=True)
class Explained:
    """A report whose shape has been checked, since a Program's file can hold any JSON there."""

    arch: str
    workspace_bytes: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    product: GpuFacts
    graph: SourceGraph
    unfused: tuple[Edge, ...]
    launches: tuple[LaunchFacts, ...]
    kernels: Mapping[str, KernelFacts]
    recurrences: tuple[RecurrencePath, ...]
    weights: tuple[int, ...]
    """The bytes of each weight buffer."""
    stages: tuple[Stage, ...]
    symbols: tuple[Symbol, ...] = ()
    """Everything else in the report holds at their typical values."""
    stretches: tuple[tuple[int, int], ...] = ()
    """The first and the last of each run of launches that are the phases of a persistent one."""

    @property
    def launch_count(self) -> int:
        return sum(launch.repeats for launch in self.launches)

    @property
    def modelled_us(self) -> float:
        return sum(launch.modelled_us for launch in self.launches)

    @cached_property
    def ops(self) -> dict[str, SourceOp]:
        return {op.id: op for op in self.graph.ops}

    def main_op(self, launch: LaunchFacts) -> SourceOp | None:
        """The op that a launch is known by: the costliest kind, among those with a place."""
        members = [self.ops[id] for id in launch.source_ops]
        ranked = [op for kind in _MAIN_KINDS for op in members if op.kind == kind]
        return min(ranked, key=lambda op: not op.place, default=None)

    def weight_bytes(self, launches: Iterable[LaunchFacts]) -> int:
        """A weight that several of them read counts once."""
        return sum(self.weights[n] for n in {n for launch in launches for n in launch.weights})


def read_report(report: Mapping[str, Any]) -> Explained:
    """Read the result of `Program.report()`."""
    if "graph" not in report:
        raise Error("the program holds no explanation; compile the model again")
    roles = {name: buffer["role"] for name, buffer in report["buffers"].items()}
    weights = {name: n for n, name in enumerate(x for x in roles if roles[x] == "weight")}
    template = schema.decode(dict, report.get("template", {}), "template")
    persistent = schema.decode(dict, report.get("persistent", {}), "persistent")
    explained = Explained(
        report["arch"],
        report["workspace_bytes"],
        tuple(name for name, role in roles.items() if role in ("input", "state")),
        (*(name for name, role in roles.items() if role == "output"), *_copied_state(report)),
        _read(GpuFacts, report.get("product"), "product"),
        _read(SourceGraph, report["graph"], "graph"),
        schema.decode(tuple[Edge, ...], report.get("unfused"), "unfused"),
        tuple(_launches(report["launches"], weights)),
        {
            name: _read(KernelFacts, {"config_origin": ""} | data, "a kernel")
            for name, data in report["kernels"].items()
        },
        schema.decode(tuple[RecurrencePath, ...], report.get("recurrences", []), "recurrences"),
        tuple(report["buffers"][name]["bytes"] for name in weights),
        schema.decode(tuple[Stage, ...], template.get("stages", []), "stages") or (Stage(0),),
        schema.decode(tuple[Symbol, ...], template.get("symbols", []), "symbols"),
        schema.decode(tuple[tuple[int, int], ...], persistent.get("stretches", []), "stretches"),
    )
    _check_ids(explained)
    return explained


def _copied_state(report: Mapping[str, Any]) -> list[str]:
    """The state whose new values are the graph's last outputs."""
    copied = {name for x in report["launches"] if not x.get("source_ops") for name in x["outputs"]}
    return [form["buffer"] for form in report.get("state", ()) if form["buffer"] in copied]


def _launches(listed: list[dict[str, Any]], weights: Mapping[str, int]) -> Iterator[LaunchFacts]:
    launches = []
    for number, launch in enumerate(listed):
        read = [weights[arg] for arg in launch["args"] if arg in weights]
        derived = {"number": number, "repeats": 1, "weights": read}
        launches.append(_read(LaunchFacts, launch | derived, "a launch"))
    for _, run in groupby(launches, lambda x: (x.kernel, x.source_ops, x.outputs)):
        steps = list(run)
        totals: dict[str, Any] = {key: sum(getattr(step, key) for step in steps) for key in _SUMMED}
        yield dataclasses.replace(steps[0], **totals)


def _read(record: type[_Record], data: object, where: str) -> _Record:
    """Leaves out the keys that `record` does not have, since a report may gain some."""
    assert dataclasses.is_dataclass(record)
    names = {field.name for field in dataclasses.fields(record)}
    known = {key: item for key, item in schema.decode(dict, data, where).items() if key in names}
    decoded: _Record = schema.decode(record, known, where)
    return decoded


def _check_ids(explained: Explained) -> None:
    graph = explained.graph
    used = {id for edge in explained.unfused for id in (edge.producer, edge.consumer)}
    used.update(id for group in graph.groups for id in group.ops)
    used.update(
        id for launch in explained.launches for id in (*launch.source_ops, *launch.stored_ops)
    )
    used.update(recurrence.op for recurrence in explained.recurrences)
    for id in sorted(used - explained.ops.keys()):
        raise Error(f"invalid program: its explanation names the unknown op {id!r}")
