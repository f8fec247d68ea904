"""Runs some launches of a plan as one launch of the persistent kernel."""

from collections.abc import Callable, Mapping
from itertools import combinations

import numpy as np

from rocfuse.checking.simulator.addressing import Access
from rocfuse.checking.simulator.atomics import CounterBuffer
from rocfuse.checking.simulator.batch import Batch
from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.checking.simulator.global_memory import AddressSpace, GlobalBuffer
from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.checking.simulator.scheduling import Order
from rocfuse.checking.simulator.shared import SharedBuffer
from rocfuse.runtime.format.manifest import Launch, Persistent
from rocfuse.runtime.format.tasks import FLAGS_TO_A_COUNTER, Argument, Moment
from rocfuse.runtime.persistent.table import table_of
from rocfuse.runtime.shapes.resolving import LaunchList
from rocfuse.types.datatypes import Array


class PhaseFault(SimulationFault):
    def __init__(self, message: str, phase: int) -> None:
        super().__init__(message)
        self.phase = phase


class _Tasks(GlobalBuffer):
    """The table of tasks, which notes what each workgroup is at."""

    def __init__(self, tasks: Array) -> None:
        super().__init__("the tasks", Argument.TASKS, tasks.reshape(-1), None, is_output=False)
        self._words = tasks.shape[1]
        self.claimed: dict[int, int] = {}

    def load(self, batch: Batch, access: Access, index: Array, mask: Array | None) -> Array:
        self.claimed[batch.workgroups.item()] = int(index.flat[0]) // self._words
        return super().load(batch, access, index, mask)


class Stretch:
    """It works on copies of the tensors that it writes, which `results` has afterwards."""

    def __init__(
        self,
        plan: LaunchList,
        numbers: range,
        persistent: Persistent,
        memory: Mapping[str, Array],
        written: Mapping[str, Array],
    ) -> None:
        """`written` has the elements of scratch buffers that the launch before has filled."""
        self._plan, self._persistent, self._memory = plan, persistent, memory
        self._table = table_of(plan, numbers, persistent)
        self._space = AddressSpace()
        self._addresses: dict[tuple[str, str], int] = {}
        self._shared: dict[str, SharedBuffer] = {}
        self._changed = {n for x in self._table.launches for n in (*x.outputs, *x.scratch)}
        self.results: dict[str, Array] = {}
        self.written = {name: mask.copy() for name, mask in written.items()}
        self.log = np.zeros((len(self._table.fields), len(Moment)), np.int64)

    def run(self, kernel: Callable[[str], SimulatedKernel], order: Order, resident: int) -> None:
        table, persistent = self._table, self._persistent

        def address_of(launch: Launch, position: int) -> int:
            parameter, name = kernel(launch.kernel).parameters[position], str(launch.args[position])
            is_rewritten = name in launch.outputs and name in launch.args[position + 1 :]
            use = "pointer" if parameter.is_pointer else "old" if is_rewritten else "tensor"
            address = self._address(name, use, parameter.dtype)
            return persistent.passed.index(name) if name in persistent.passed else address

        tasks = _Tasks(table.tasks(address_of))
        for (a, earlier), (b, later) in combinations(self._shared.items(), 2):
            if self._plan.overlap(a, b):
                later.displace(earlier, self._plan.offsets[b] - self._plan.offsets[a])
        counters = np.zeros(table.counters * FLAGS_TO_A_COUNTER, np.int32)
        passed = (self._addresses.get((name, "tensor"), 0) for name in persistent.passed)
        own = tasks, table.waits, self._space, self.log, counters, self._space, table.counters, 1
        try:
            kernel(persistent.kernel).launch(
                (len(table.fields),),
                (persistent.block,),
                (*own, *passed),
                (),
                dynamic_lds_bytes=persistent.dynamic_lds_bytes,
                names=[*(f"the {x.name.lower()}" for x in Argument), *persistent.passed],
                scratch=(Argument.LOG, Argument.COUNTERS),
                order=order,
                at_once=resident,
            )
        except SimulationFault as fault:
            phase = int(table.phases[tasks.claimed.get(fault.workgroup, -1)])
            raise self._blamed(min(phase, len(table.launches) - 1), fault) from None
        self._require_finished()

    def _address(self, name: str, use: str, dtype: np.dtype[np.generic]) -> int:
        """A kernel that both reads and writes state reads the "old" value, as it does alone."""
        if (name, use) not in self._addresses:
            data = self._memory[name].reshape(-1).view(np.uint8).view(dtype)
            if use == "pointer":
                buffer: object = CounterBuffer(f"'{name}'", data)
            elif use == "tensor" and self._is_shared(name):
                buffer = self._share(name, data)
            else:
                buffer = GlobalBuffer(f"'{name}'", 0, data, None, is_output=False)
            self._addresses[name, use] = self._space.add(buffer)
        return self._addresses[name, use]

    def _is_shared(self, name: str) -> bool:
        role = self._plan.manifest.buffers[name].role
        return role == "workspace" or (name in self._changed and not self._is_word(name))

    def _is_word(self, name: str) -> bool:
        """Kernels set this word of state through a pointer, and any one of their values will do."""
        is_state = self._plan.manifest.buffers[name].role == "state"
        return is_state and any(name in x.scratch for x in self._table.launches)

    def _share(self, name: str, data: Array) -> SharedBuffer:
        has_value = name not in self._changed or self._plan.manifest.buffers[name].role == "state"
        self.results[name] = data.copy()
        written = self.written.setdefault(name, np.full(data.size, has_value))
        self._shared[name] = SharedBuffer(f"'{name}'", self.results[name], written)
        return self._shared[name]

    def _require_finished(self) -> None:
        for phase, launch in enumerate(self._table.launches):
            for name in launch.outputs:
                if (missing := np.flatnonzero(~self.written[name])).size:
                    problem = f"{missing.size} elements, the first at offset {missing[0]}"
                    fault = SimulationFault(f"output '{name}' is left partly unwritten: {problem}")
                    raise self._blamed(phase, fault)

    def _blamed(self, phase: int, fault: SimulationFault) -> PhaseFault:
        kernel = self._table.launches[phase].kernel
        return PhaseFault(f"phase {phase}, of kernel '{kernel}': {fault.message}", phase)
