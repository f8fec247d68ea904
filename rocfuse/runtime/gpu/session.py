"""Runs of a Program on one GPU: where their tensors go, and what keeps them apart."""

import ctypes
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rocfuse.runtime.arguments import RunArguments
from rocfuse.runtime.faults import DataError
from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.gpu.bindings import Binder, Binding, Shortcut
from rocfuse.runtime.gpu.driver import DEFAULT_STREAM, Driver
from rocfuse.runtime.gpu.faults import Verdict
from rocfuse.runtime.gpu.launcher import Borrowed, Launcher, Placement
from rocfuse.runtime.gpu.resources import EventPool, GrowingMemory, Mark, Memory
from rocfuse.runtime.gpu.results import Block, DeviceArray, ResultPool
from rocfuse.runtime.gpu.scratch import GpuWorkspace
from rocfuse.runtime.gpu.state import GpuStorage
from rocfuse.runtime.interpreter import interpret
from rocfuse.runtime.machine import Room
from rocfuse.runtime.shapes.planner import Planner
from rocfuse.runtime.shapes.resolving import LaunchList
from rocfuse.runtime.state import State
from rocfuse.runtime.state_storage import Storage
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array, TensorType

MAX_PENDING_RUNS = 8
"""How many queued runs may each keep different tensors of the caller's alive."""


class Session:
    """There is one workspace, so a lock orders runs on the host and an event on the GPU."""

    def __init__(
        self,
        driver: Driver,
        manifest: Manifest,
        planner: Planner,
        weights: Iterable[tuple[str, Array]],
        stream: int,
        state: State | None = None,
        borrowed: Borrowed | None = None,
    ) -> None:
        self.driver, self._planner = driver, planner
        self._state = state and weakref.ref(state)
        """The state keeps the session alive that ran it last."""
        self.binder, self._events = Binder(driver, planner), EventPool(driver)
        with driver.current():
            if driver.is_capturing(stream):
                raise Error("run the program once before capturing it, to load it on the GPU")
            self.launcher = Launcher(driver, manifest, weights, borrowed=borrowed)
            self.last_run = self._events.record(DEFAULT_STREAM)
        self._last_stream = DEFAULT_STREAM
        self._workspace = GpuWorkspace(driver) if manifest.has_several_plans else None
        self._pools = {name: ResultPool(driver, name) for name in planner.outputs}
        self._rooms: dict[Room, GrowingMemory] = {
            name: GrowingMemory(driver, f"{'buffer' if x.role == 'carried' else x.role} {name!r}")
            for name, x in manifest.buffers.items()
            if x.role in ("input", "output", "carried")
        }
        self._captured: set[Memory] = set()
        """A caller's graph may be replayed at any time, so the rooms that it uses are kept."""
        self._pending: dict[Hashable, tuple[Mark, Sequence[object]]] = {}
        self._lock = threading.Lock()
        self.is_closed = False
        self._has_failed = False

    def close(self) -> None:
        """Raises the DataError of a run that nothing has waited for, once all is freed."""
        with self._lock:
            self.is_closed = True
            if self._workspace is not None:
                self._workspace.close()
            self._pools.clear()
            self._rooms.clear()
            self._captured.clear()
            try:
                self._report_last_faults()
            finally:
                self.launcher.close()  # waits for the GPU
                self._pending.clear()

    def _report_last_faults(self) -> None:
        if self.launcher.faults is not None:
            try:
                self._wait()
            except DataError:
                raise
            except Error:
                pass  # after a kernel's crash every call fails, and its run has reported that

    def wait(self) -> None:
        with self._lock:
            self._wait()

    def wait_for(self, run: Mark) -> None:
        """It takes no lock, so that other threads can queue runs meanwhile."""
        with self.driver.current():
            self.driver.host_wait(run.handle)
            self.launcher.report_faults()

    def _wait(self) -> None:
        with self.driver.current():
            self.driver.synchronize()  # no event marks the replay of a caller's graph
            self.launcher.report_faults()

    def run(self, call: RunArguments, stream: int) -> list[Any]:
        binding, owners = self.binder.bind(call, stream)
        if (state := self.state) is not None:
            return self.step(state, call, binding, owners, stream)
        if (results := self.replay(binding, owners, stream)) is None:
            return self.interpret(call, binding, owners, stream)
        return results or call.deliver({})

    @property
    def state(self) -> State | None:
        return self._state() if self._state else None

    def step(
        self,
        state: State,
        call: RunArguments,
        binding: Binding,
        owners: Sequence[object],
        stream: int,
    ) -> list[Any]:
        """A run with state. The binding's shortcut stays good while only the lengths change."""
        if binding.stride is not None:
            results = state.repeat(
                binding.stride, self, lambda: self.replay(binding, owners, stream)
            )
            if results is not None:
                return results or call.deliver({})
        with self.driver.current():
            if self.driver.is_capturing(stream):
                raise Error("a program with state cannot be captured, since it counts its runs")
        with state.turn(self._planner, self, binding.shapes) as (values, places):
            binding.values, binding.state = values, places
            binding.shortcut = binding.stride = None
            outputs = self.interpret(call, binding, owners, stream)
            if binding.shortcut is not None:
                binding.stride = state.stride(self._planner, values)
            return outputs

    def storage(self, last: Storage) -> Storage:
        is_here = isinstance(last, GpuStorage) and last.driver.device == self.driver.device
        return last if is_here else GpuStorage(self.driver)

    def last_fault(self, look: bool) -> DataError | None:
        if (faults := self.launcher.faults) is None:
            return None
        if look:
            with self.driver.current():
                faults.report()
        return faults.last

    def replay(
        self, binding: Binding, owners: Sequence[object], stream: int
    ) -> list[DeviceArray] | None:
        """Take the binding's shortcut, and return the new results. None if it cannot be taken."""
        if (shortcut := binding.shortcut) is None:
            return None
        driver, launcher, workspace = self.driver, self.launcher, self._workspace
        with self._lock, driver.current():
            if self.is_closed or self._has_failed or driver.is_capturing(stream):
                return None
            if workspace is not None and workspace.moves != shortcut.workspace_moves:
                return None
            addresses, blocks = shortcut.addresses, {}
            try:
                self._prepare_for(binding)
                verdict = launcher.faults.watch() if shortcut.results and launcher.faults else None
                self._begin_turn(stream)
                try:
                    if shortcut.results:
                        addresses = dict(addresses)
                        for name, tensor in shortcut.results.items():
                            block = blocks[name] = self._pools[name].take(stream, tensor.bytes)
                            addresses[name] = block.memory.address
                    launcher.launch(addresses, stream, shortcut.placement, shortcut.graph_key)
                finally:
                    self._end_turn(stream, binding, owners)
            except Error as error:
                self._has_failed |= not isinstance(error, DataError)
                raise
            return self._results(shortcut.results, blocks, verdict) if blocks else []

    def _results(
        self, types: Mapping[str, TensorType], blocks: Mapping[str, Block], verdict: Verdict | None
    ) -> list[DeviceArray]:
        pools, done = self._pools, self.last_run
        if verdict:
            verdict.done = done
        return [DeviceArray(pools[n], blocks[n], x, done, verdict) for n, x in types.items()]

    def interpret(
        self, call: RunArguments, binding: Binding, owners: Sequence[object], stream: int
    ) -> list[Any]:
        addresses = {**binding.addresses, **binding.state}
        values, shapes = binding.values, binding.shapes
        with self.exclusive():
            if self.driver.is_capturing(stream):
                if self._planner.reads_back:
                    raise Error(
                        "a run cannot be captured if its shapes depend on its data, "
                        "or its conditions do"
                    )
                if call.host_inputs or len(call.device_outputs) != len(self._pools):
                    raise Error("a run that is being captured needs inputs and outputs= on the GPU")
                interpret(self._planner, _Capture(self, stream), addresses, values, shapes)
                return call.deliver({})

            self._prepare_for(binding)
            verdict = self.launcher.faults.watch() if self.launcher.faults else None
            is_kept = call.gpu is not None and call.outputs is None
            machine = GpuMachine(self, stream, self._pools if is_kept else {})
            with self.turn(stream, binding, owners):
                addresses |= self.upload(call, stream)
                outputs = interpret(self._planner, machine, addresses, values, shapes)
            to_find = {n: x for n, x in outputs.items() if n not in binding.addresses}
            if (is_kept or not to_find) and not (call.host_inputs or self._planner.has_stages):
                key = None if to_find else self.launcher.graph_key(addresses, machine.placement)
                moves = self._workspace.moves if self._workspace else 0
                binding.shortcut = Shortcut(addresses, machine.placement, moves, to_find, key)
            if is_kept:
                return self._results(outputs, machine.blocks, verdict)
            staged = {n: self.room_for(n, x.bytes) for n, x in to_find.items()}
            results = call.deliver({n: staged[n].download(x, stream) for n, x in to_find.items()})
            if to_find and verdict:
                verdict.enforce()
            return results

    def launchable(self, plan: LaunchList, is_capturing: bool = False) -> LaunchList:
        """The plan, or its fallback if this GPU cannot take its cooperative launches."""
        return (
            plan if self.launcher.can_launch(plan, is_capturing) else self._planner.fallback(plan)
        )

    def place(self, plan: LaunchList, stream: int) -> Placement | None:
        """Makes room for the plan, if it is one of several."""
        return self._workspace.place(plan, stream) if self._workspace else None

    def place_for_capture(self, plan: LaunchList) -> Placement | None:
        if self._workspace is None:
            return None
        if (captured := self.launchable(plan, is_capturing=True)) is not plan:
            # No earlier run made room for it. Only HIP comes here, and it can allocate meanwhile.
            self._workspace.reserve_workspace(captured)
        return self._workspace.place_for_capture(captured)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keeps other threads out, and makes the GPU current."""
        with self._lock, self.driver.current():
            if self.is_closed:
                raise Error("the program was closed while this run was starting")
            try:
                yield
            except Error as error:
                self._has_failed |= not isinstance(error, DataError)
                raise

    @contextmanager
    def turn(self, stream: int, binding: Binding, owners: Sequence[object]) -> Iterator[None]:
        """Puts the block's GPU work after every earlier run and before every later one."""
        self._begin_turn(stream)
        try:
            if self._has_failed:  # a kernel that was cut short may have left flags set
                self.launcher.clear_flags(stream)
                if self._workspace is not None:
                    self._workspace.clear_flags(stream)
                self._has_failed = False
            yield
        finally:
            self._end_turn(stream, binding, owners)

    def _begin_turn(self, stream: int) -> None:
        # Any other handle may have passed to a new stream since the last run.
        if not stream == self._last_stream == DEFAULT_STREAM:
            self.driver.stream_wait(stream, self.last_run.handle)

    def _end_turn(self, stream: int, binding: Binding, owners: Sequence[object]) -> None:
        self._last_stream = stream
        self.last_run = self._events.record(stream)
        # The caller may drop its tensors at once, and their memory must not be reused yet.
        # A run on the same tensors ends later than this one, and so can take its place.
        if owners:
            self._pending.pop(binding.memory, None)
            self._pending[binding.memory] = (self.last_run, owners)

    def upload(self, call: RunArguments, stream: int) -> dict[str, int]:
        """Uploads the call's host inputs, and returns their addresses."""
        for name, array in call.host_inputs.items():
            self.room_for(name, array.nbytes).upload(array, stream)
        return {name: self._rooms[name].address for name in call.host_inputs}

    def room_for(self, name: Room, size: int) -> Memory:
        """Memory for an input, an output or a carried buffer, which the next run uses again."""
        if name not in self._rooms:
            self._rooms[name] = GrowingMemory(self.driver, "the values of a loop")
        return self._rooms[name].reserve(size)

    def room_for_capture(self, name: Room, size: int) -> Memory:
        room = self._rooms.get(name)
        if room is None or room.memory is None or size > room.size:
            raise Error("run the program once at these shapes before capturing it, to make room")
        self._captured.add(room.memory)
        return room.memory

    def _prepare_for(self, binding: Binding) -> None:
        """Let go of the tensors of runs that have ended, and raise what those runs have met."""
        pending = self._pending
        if len(pending) > (binding.memory in pending):
            for key, (done, _) in list(pending.items()):
                if len(pending) >= MAX_PENDING_RUNS:
                    self.driver.host_wait(done.handle)
                elif not self.driver.has_happened(done.handle):
                    break
                del pending[key]
        self.launcher.report_faults()


class GpuMachine:
    """What the interpreter runs on, for one run. Its caller holds the session and has its turn."""

    def __init__(self, session: Session, stream: int, pools: Mapping[str, ResultPool]) -> None:
        """`pools` are for the outputs that stay on the GPU."""
        self.session, self.stream, self._pools = session, stream, pools
        self.blocks: dict[str, Block] = {}
        self.placement: Placement | None = None
        """That of the last stage."""

    def allocate(self, name: Room, tensor: TensorType) -> int:
        if not isinstance(name, str) or name not in self._pools:
            return self.session.room_for(name, tensor.bytes).address
        block = self.blocks[name] = self._pools[name].take(self.stream, tensor.bytes)
        return block.memory.address

    def weight(self, name: str) -> int:
        return self.session.launcher.address_of(name)

    def copy(self, target: int, offset: int, source: int, size: int) -> None:
        if size:
            self.session.driver.copy(target + offset, source, size, self.stream)

    def launch(self, plan: LaunchList, places: Mapping[str, int], _: Mapping[str, int]) -> None:
        self.placement = self.session.place(self.session.launchable(plan), self.stream)
        self.session.launcher.launch(places, self.stream, self.placement)

    def read(self, places: Sequence[int]) -> list[int]:
        integers = [ctypes.c_int64() for _ in places]
        for integer, address in zip(integers, places):
            self.session.driver.download(ctypes.addressof(integer), address, 8, self.stream)
        self.session.launcher.report_faults()  # what follows from bad data would mislead
        return [integer.value for integer in integers]


class _Capture(GpuMachine):
    """Launches into a caller's graph, where nothing may be allocated or waited for."""

    def __init__(self, session: Session, stream: int) -> None:
        super().__init__(session, stream, {})

    def allocate(self, name: Room, tensor: TensorType) -> int:
        return self.session.room_for_capture(name, tensor.bytes).address

    def launch(self, plan: LaunchList, places: Mapping[str, int], _: Mapping[str, int]) -> None:
        placement = self.session.place_for_capture(self.session.launchable(plan))
        self.session.launcher.launch_each(places, self.stream, placement)
