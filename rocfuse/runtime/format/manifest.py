"""What a Program is made of: buffers, kernels, and the launches that join them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from rocfuse.runtime.format.schema import ADDED
from rocfuse.runtime.format.template import Formula, LaunchForm, Template
from rocfuse.types.datatypes import TensorType

Role = Literal["input", "output", "weight", "workspace", "carried", "flags", "faults", "state"]
"""A carried buffer outlives the stage that writes it, and so has memory of its own.

Flags are i32 counters outside the workspace, zeroed at load. Each launch leaves them zero.

Faults are i64 words, one for each of a dispatch's checks. They stay zero unless that fails.

State starts as zeros and lives from run to run. Launches read it, and write it in part.
"""
KernelKind = Literal[
    "elementwise", "reduction", "contraction", "attention", "recurrence", "ordered", "persistent"
]
Dim3 = tuple[int, int, int]

ALIGNMENT = 16
"""Kernels may assume that every buffer starts at a multiple of this many bytes."""
MAX_BLOCK_THREADS = 1024


@dataclass(frozen=True)
class Buffer:
    name: str
    role: Role
    type: TensorType
    offset: int = 0
    """Where a workspace buffer starts in the workspace, in bytes."""


@dataclass(frozen=True)
class Resources:
    """What a kernel uses, read from its binary."""

    vgprs: int
    sgprs: int
    lds_bytes: int
    scratch_bytes: int


@dataclass(frozen=True)
class ArgumentSize:
    bytes: int
    is_bound: bool
    """Whether the size depends on symbols, so that this is only the most that it can be."""


@dataclass(frozen=True)
class Declaration:
    """What a kernel was compiled for. None stands for a number that is left open."""

    grid: int | None
    block: int | None
    sizes: tuple[ArgumentSize, ...]
    """The sizes of its first arguments: the inputs, the outputs and the partial sums."""

    @cached_property
    def size_limits(self) -> tuple[list[int], list[int]]:
        """The least and the most bytes of each argument."""
        return [0 if x.is_bound else x.bytes for x in self.sizes], [x.bytes for x in self.sizes]


@dataclass(frozen=True)
class Kernel:
    name: str
    """The symbol in the code object."""
    kind: KernelKind
    ops: tuple[str, ...]
    perf_config: str
    index_bits: int
    resources: Resources
    binary: bytes
    """An AMDGPU ELF code object, or PTX."""
    source: str
    """The kernel as a function of `hip` ops, in generic form, for `rocfuse check`."""
    target_ir: str
    """The kernel's last form before the LLVM dialect, which the simulator runs."""
    cubin: bytes = b""
    """The PTX assembled for exactly the Program's architecture, to spare the driver's JIT."""
    declaration: Declaration | None = field(default=None, metadata=ADDED)
    """This is None for a kernel that was written by hand."""


@dataclass(unsafe_hash=True, slots=True)
class Launch:
    """It is never changed. A frozen class would take five times as long to make."""

    kernel: str
    grid: Dim3
    block: Dim3
    args: tuple[str | int, ...]
    """Buffer names and integers, in the kernel's order: inputs, outputs, then scratch."""
    outputs: tuple[str, ...]
    """The buffers among `args` that the launch writes: in full, unless they are state."""
    bytes_read: int
    bytes_written: int
    dynamic_lds_bytes: int = 0
    scratch: tuple[str, ...] = ()
    """The buffers among `args`, workspace, flags or faults, that the launch writes in part.

    What it writes is still there for the next launch, if that names the buffer here too.
    """
    cooperative: bool = False
    """Whether its workgroups wait for each other, so that all must be on the GPU at once."""


@dataclass(frozen=True)
class PackingStep:
    """Makes the array `result` from the model's weights and the results of earlier steps."""

    result: str
    op: str
    inputs: tuple[str, ...]
    type: TensorType
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Baked:
    """A named weight whose value the compiler used, so that it cannot be bound anew."""

    type: TensorType
    sha256: str
    """The hash of its row-major bytes."""


@dataclass(frozen=True)
class Check:
    """What a word of faults means, if it is not zero."""

    where: str
    """The node's name, or its place in a file."""
    complaint: str
    """The value that failed takes the place of `{}`."""


@dataclass(frozen=True)
class Broadcasting:
    """The open extents of inputs that may be 1, in which case a run repeats the input."""

    axes: tuple[tuple[tuple[str, int], ...], ...]
    """For each such extent, the inputs and axes that have it."""
    not_all_one: tuple[tuple[int, ...], ...]
    """Groups of those extents, by number, that cannot all be repeated in one run."""


@dataclass(frozen=True)
class StateForm:
    """An input of the model that takes its value from the last run's `output`."""

    buffer: str
    output: str
    length: str | None = None
    """For a cache that grows, the symbol that counts its rows. Its buffer has room for more."""
    axis: int = 0
    growth: Formula = 0
    """The rows that a run adds."""


@dataclass(frozen=True)
class Footprint:
    """For each tile of a kernel, a range that has all the elements it touches of an argument."""

    argument: int
    starts: tuple[int, ...]
    ends: tuple[int, ...]


@dataclass(frozen=True)
class Phase:
    """A kernel as a part of the persistent one. Each of its workgroups becomes a *tile*."""

    settled: tuple[int, ...]
    """The positions of the inputs that it reads before it waits for other phases."""
    footprints: tuple[Footprint, ...]
    """Any tile may touch all of an argument that has none."""


@dataclass(frozen=True)
class Persistent:
    """A kernel that can run other kernels' launches, many in one of its own."""

    kernel: str
    block: int
    dynamic_lds_bytes: int
    arguments: int
    """The most that one of its phases takes."""
    most_tiles: int
    """A launch of more workgroups than this stays apart."""
    passed: tuple[str, ...]
    """The buffers whose addresses are arguments, since those may change from run to run."""
    phases: Mapping[str, Phase]
    """They are listed by kernel, in the order in which the persistent kernel numbers them."""


@dataclass(frozen=True)
class Manifest:
    arch: str
    buffers: Mapping[str, Buffer]
    """Inputs and outputs come in the model's order."""
    workspace_bytes: int
    kernels: Mapping[str, Kernel]
    launches: tuple[Launch, ...]
    parameters: Mapping[str, TensorType]
    """The model's named weights: what a Program saved without them asks for at load."""
    packing: tuple[PackingStep, ...]
    """A weight buffer is the parameter, literal or packing result of the same name."""
    explanation: Mapping[str, Any] = field(default_factory=dict)
    """JSON data from the compiler for `report()`: options, the graph, fusion decisions."""
    baked: Mapping[str, Baked] = field(default_factory=dict)
    template: Template | None = None
    """The host program, if it has symbols or read-backs. The fields above are then typical."""
    fallback: Template | None = field(default=None, metadata=ADDED)
    """The same work without cooperative launches, for a GPU or a capture that cannot take them."""
    checks: Mapping[str, tuple[Check, ...]] | None = field(default=None, metadata=ADDED)
    """For each buffer of faults, in the order of the launches."""
    broadcasting: Broadcasting | None = field(default=None, metadata=ADDED)
    state: tuple[StateForm, ...] | None = field(default=None, metadata=ADDED)
    persistent: Persistent | None = field(default=None, metadata=ADDED)

    @property
    def has_several_plans(self) -> bool:
        return self.template is not None or self.fallback is not None

    @property
    def linked(self) -> set[str]:
        """The buffers that a branch or a loop fills."""
        return self.template.linked if self.template else set()

    def forms(self) -> Iterator[LaunchForm]:
        """Every launch in its templates."""
        for template in filter(None, (self.template, self.fallback)):
            yield from template.launches()

    def types(self, role: Role) -> dict[str, TensorType]:
        """The buffers that have one role, in order."""
        return {name: buffer.type for name, buffer in self.buffers.items() if buffer.role == role}
