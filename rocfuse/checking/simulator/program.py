"""Runs a Program's launches in order, on a real workspace."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rocfuse.checking.simulator.counters import Counters
from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.checking.simulator.scheduling import Order
from rocfuse.checking.simulator.stretch import PhaseFault, Stretch
from rocfuse.runtime.faults import first_fault
from rocfuse.runtime.format.manifest import ALIGNMENT, Buffer, Launch, Manifest
from rocfuse.runtime.interpreter import interpret
from rocfuse.runtime.machine import Room
from rocfuse.runtime.persistent.stretches import stretches_of
from rocfuse.runtime.shapes.planner import Planner
from rocfuse.runtime.shapes.resolving import LaunchList
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array, Shape, TensorType
from rocfuse.types.extents.symbolic import Symbolic

Observer = Callable[[Launch, list[Array | int], Counters], None]
"""Sees a launch's arguments just after it ran. A later launch may overwrite the arrays."""
_POINTED_TO = ("flags", "faults")
_RESIDENT = 8


def simulate(
    manifest: Manifest,
    arrays: Mapping[str, Array],
    observe: Observer | None = None,
    count: bool = False,
    order: Order = "forward",
) -> dict[str, Array]:
    return SimulatedProgram(manifest).run(arrays, observe, count, order)


class SimulatedProgram:
    """Keeps translated kernels from run to run."""

    def __init__(self, manifest: Manifest, planner: Planner | None = None) -> None:
        self._manifest, self._planner = manifest, planner
        self._kernels: dict[str, SimulatedKernel] = {}
        self.launch: Launch | None = None
        """The launch that is running, or that a fault has stopped."""
        self.values: Mapping[str, int] = {}
        """The symbols' values at that launch."""

    def run(
        self,
        arrays: Mapping[str, Array],
        observe: Observer | None = None,
        count: bool = False,
        order: Order = "forward",
        plan: Manifest | None = None,
        shapes: Mapping[str, Shape] | None = None,
        values: Mapping[str, int] | None = None,
        resident: int = _RESIDENT,
    ) -> dict[str, Array]:
        """The outputs by name, given the inputs and weight buffers by name.

        `plan` is a manifest with no template, whose launches take the place of the Program's.
        `shapes` has those that outputs must have. Bad data is recorded in the buffers of faults,
        if they are among `arrays`. A Program with state needs its buffers there, and `values`.
        `resident` workgroups of a persistent kernel run at once. To `count`, launches run apart.
        """
        if plan is not None:
            planner = Planner(plan)
        else:
            planner = self._planner = self._planner or Planner(self._manifest)
        places = {name: _given(name, "input", x, arrays) for name, x in planner.inputs.items()}
        if values is None:
            values = planner.solve({name: array.shape for name, array in places.items()})
        places |= {
            name: _given(name, "state", x, arrays) for name, x in planner.state.buffers.items()
        }
        machine = _Machine(self, planner, arrays, observe, count, order, resident)
        outputs = interpret(planner, machine, places, values, shapes or {})
        return {name: places[name].reshape(x.shape) for name, x in outputs.items()}

    def kernel(self, name: str) -> SimulatedKernel:
        if name not in self._kernels:
            self._kernels[name] = SimulatedKernel(self._manifest.kernels[name].target_ir)
        return self._kernels[name]


@dataclass
class _Machine:
    """Each stage gets a new workspace, as one on a GPU may."""

    program: SimulatedProgram
    planner: Planner
    arrays: Mapping[str, Array]
    observe: Observer | None
    count: bool
    order: Order
    resident: int
    stage: Manifest | None = None
    _written: dict[str, Array] = field(default_factory=dict)
    """The elements of its scratch buffers that the last launch left filled."""

    def allocate(self, room: Room, tensor: TensorType) -> Array:
        return np.zeros(tensor.shape, tensor.dtype.numpy)

    def weight(self, name: str) -> Array:
        assert self.stage is not None
        return _given(name, "weight", self.stage.buffers[name].type, self.arrays)

    def copy(self, target: Array, offset: int, source: Array, size: int) -> None:
        into, whole = (x.reshape(-1).view(np.uint8) for x in (target, source))
        into[offset : offset + size] = whole[:size]

    def launch(
        self, plan: LaunchList, places: Mapping[str, Array], values: Mapping[str, int]
    ) -> None:
        plan = self._at_true_lengths(plan, values)
        self.stage, self.program.values = plan.manifest, dict(values)
        buffers = plan.manifest.buffers
        workspace = np.zeros(plan.workspace_bytes, np.uint8)
        memory = {
            name: places[name] if name in places else _place(buffer, self.arrays, workspace)
            for name, buffer in buffers.items()
        }
        contents = _Contents(buffers, plan.fresh)
        persistent = None if self.count else plan.manifest.persistent
        self._written = {}
        for numbers in stretches_of(plan.launches, persistent):
            launches = plan.launches[numbers.start : numbers.stop]
            for launch in launches:
                self.program.launch = launch
                contents.apply(launch)
                _check_flags(self.program.kernel(launch.kernel), launch, buffers)
            if persistent is not None and len(launches) > 1:
                stretch = Stretch(plan, numbers, persistent, memory, self._written)
                self._run_joined(stretch, launches, memory)
            else:
                self._run_alone(launches[0], memory)
        self.program.launch = None
        for name in plan.fresh:
            if name in contents.invalid:
                raise SimulationFault(f"no launch writes {buffers[name].role} '{name}'")

    def _run_alone(self, launch: Launch, memory: Mapping[str, Array]) -> None:
        assert self.stage is not None
        self.program.launch, buffers = launch, self.stage.buffers
        args = [memory[arg] if isinstance(arg, str) else arg for arg in launch.args]
        kept = _apart_from_inputs(launch, buffers, args)
        kernel = self.program.kernel(launch.kernel)
        written = self._written = _scratch_masks(kernel, launch, buffers, self._written)
        counters = kernel.launch(
            launch.grid,
            launch.block,
            args,
            [_last_position(launch, name) for name in launch.outputs],
            [written.get(arg) if isinstance(arg, str) else None for arg in launch.args],
            dynamic_lds_bytes=launch.dynamic_lds_bytes,
            count=self.count,
            names=[str(arg) for arg in launch.args],
            scratch=[i for i, arg in enumerate(launch.args) if arg in launch.scratch],
            order=self.order,
            resident=launch.cooperative,
            in_part=kept,
        )
        if self.observe is not None:
            self.observe(launch, args, counters)

    def _run_joined(
        self, stretch: Stretch, launches: Sequence[Launch], memory: Mapping[str, Array]
    ) -> None:
        """Phases overlap, so their results are put in place and observed afterwards, in order."""
        assert self.stage is not None
        try:
            stretch.run(self.program.kernel, self.order, self.resident)
        except PhaseFault as fault:
            for launch in launches[: fault.phase] if self.observe else ():
                self._run_alone(launch, memory)
            self.program.launch = launches[fault.phase]
            raise
        for launch in launches:
            self.program.launch = launch
            args = [memory[arg] if isinstance(arg, str) else arg for arg in launch.args]
            _apart_from_inputs(launch, self.stage.buffers, args)
            for name in stretch.results.keys() & {*launch.outputs, *launch.scratch}:
                self.copy(memory[name], 0, stretch.results[name], memory[name].nbytes)
            if self.observe is not None:
                self.observe(launch, args, Counters())
        self._written = {n: x for n, x in stretch.written.items() if n in launches[-1].scratch}

    def _at_true_lengths(self, plan: LaunchList, values: Mapping[str, int]) -> LaunchList:
        """A GPU has one plan for all lengths. Here each buffer has its true size, to check it."""
        exact = self.planner.exactly(plan, values)
        if exact is not plan and (exact.launches, exact.offsets) != (plan.launches, plan.offsets):
            raise SimulationFault("the launches depend on the length of a cache")
        return exact

    def read(self, places: Sequence[Array]) -> list[int]:
        assert self.stage is not None
        is_watched = self.arrays.keys() >= self.stage.types("faults").keys()
        if is_watched and (fault := first_fault(self.stage, self.arrays)) is not None:
            raise fault
        return [place.item() for place in places]


def _last_position(launch: Launch, name: str) -> int:
    return len(launch.args) - 1 - launch.args[::-1].index(name)


def _apart_from_inputs(
    launch: Launch, buffers: Mapping[str, Buffer], args: list[Array | int]
) -> list[int]:
    """List the outputs that are state. An input that is the same buffer becomes a copy of it."""
    kept = {x: _last_position(launch, x) for x in launch.outputs if buffers[x].role == "state"}
    for position, name in enumerate(launch.args):
        if isinstance(name, str) and kept.get(name, position) != position:
            args[position] = np.array(args[position])
    return list(kept.values())


def _check_flags(kernel: SimulatedKernel, launch: Launch, buffers: Mapping[str, Buffer]) -> None:
    for arg, parameter in zip(launch.args, kernel.parameters):
        if not isinstance(arg, str):
            continue
        role = buffers[arg].role
        if parameter.is_pointer != (
            role in _POINTED_TO or (role == "state" and arg in launch.scratch)
        ):
            raise SimulationFault(
                f"kernel '{launch.kernel}': only flags and faults are passed as pointers, "
                f"and '{arg}' has the role {buffers[arg].role}"
            )


def _scratch_masks(
    kernel: SimulatedKernel,
    launch: Launch,
    buffers: Mapping[str, Buffer],
    previous: Mapping[str, Array],
) -> dict[str, Array]:
    """Which elements of each scratch buffer are written. Only the previous launch's carry over."""
    masks = {}
    for arg, parameter in zip(launch.args, kernel.parameters):
        if isinstance(arg, str) and arg in launch.scratch and not parameter.is_pointer:
            size = buffers[arg].type.bytes // parameter.dtype.itemsize
            masks[arg] = previous[arg] if arg in previous else np.zeros(size, np.bool_)
    return masks


def _place(buffer: Buffer, arrays: Mapping[str, Array], workspace: Array) -> Array:
    shape, dtype = buffer.type.shape, buffer.type.dtype.numpy
    is_unwatched = buffer.role == "faults" and buffer.name not in arrays
    if buffer.role == "flags" or is_unwatched:
        return np.zeros(shape, dtype)
    if buffer.role == "workspace":
        start, stop = buffer.offset, buffer.offset + buffer.type.bytes
        if start < 0 or stop > workspace.size or start % ALIGNMENT:
            raise SimulationFault(
                f"buffer '{buffer.name}', at bytes {start} to {stop}, must start at a multiple of "
                f"{ALIGNMENT} and lie in the workspace of {workspace.size} bytes"
            )
        return workspace[start:stop].view(dtype).reshape(shape)
    return _given(buffer.name, buffer.role, buffer.type, arrays)


def _given(name: str, role: str, tensor: TensorType, arrays: Mapping[str, Array]) -> Array:
    """Symbolic extents are left to the planner."""
    if name not in arrays:
        raise Error(f"{role} '{name}' is missing")
    array = np.asarray(arrays[name], order="C")
    fits = (isinstance(n, Symbolic) or n == m for n, m in zip(tensor.shape, array.shape))
    if (array.ndim, array.dtype) != (tensor.rank, tensor.dtype.numpy) or not all(fits):
        raise Error(f"{role} '{name}' must be {tensor}, not {array.dtype} of shape {array.shape}")
    return array


class _Contents:
    """Which buffers hold their value. A launch writes an output whole, so one flag is enough."""

    def __init__(self, buffers: Mapping[str, Buffer], fresh: Container[str]) -> None:
        self._buffers = buffers
        self._live: dict[str, Buffer] = {}
        self.invalid = {
            name: "which no launch has written"
            for name, buffer in buffers.items()
            if (name in fresh or buffer.role == "workspace") and buffer.type.bytes
        }
        """Why each of the other buffers must not be read."""

    def apply(self, launch: Launch) -> None:
        changed = (*launch.outputs, *launch.scratch)
        for arg in launch.args:
            if isinstance(arg, str) and arg not in changed and arg in self.invalid:
                problem = f"reads '{arg}', {self.invalid[arg]}"
                raise SimulationFault(f"kernel '{launch.kernel}': {problem}")
        for name in changed:
            buffer = self._buffers[name]
            if buffer.role in ("input", "weight") or name not in launch.args:
                problem = f"'{name}' cannot be an output of this launch"
                raise SimulationFault(f"kernel '{launch.kernel}': {problem}")
            if buffer.role == "workspace":
                for lost in [other for other in self._live.values() if _overlap(buffer, other)]:
                    del self._live[lost.name]
                    self.invalid[lost.name] = (
                        f"which kernel '{launch.kernel}' overwrote with '{name}' while it was live"
                    )
                self._live[name] = buffer
            self.invalid.pop(name, None)
        for name in (x for x in launch.scratch if self._buffers[x].role != "state"):
            self.invalid[name] = f"which kernel '{launch.kernel}' used as scratch"


def _overlap(a: Buffer, b: Buffer) -> bool:
    return max(a.offset, b.offset) < min(a.offset + a.type.bytes, b.offset + b.type.bytes)
