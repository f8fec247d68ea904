"""Running a Program on PyTorch's tensors, which lie just as the Program expects."""

import threading
import weakref
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from rocfuse.pytorch.options import driver_for
from rocfuse.runtime.arguments import host_array
from rocfuse.runtime.gpu.launcher import Launcher, Placement
from rocfuse.runtime.program import Program
from rocfuse.runtime.shapes.planner import MAX_PLANS
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType

Values = tuple[tuple[str, int], ...]
"""The values of the Program's symbols, by name."""


class Simulated:
    was_captured = False

    def __init__(self, program: Program) -> None:
        self._program, self._types, self._lock = program, _arguments(program), threading.Lock()

    def run(self, tensors: Sequence[Tensor], addresses: Sequence[int], values: Values) -> None:
        """`tensors` are the inputs and then the outputs."""
        program, memory = self._program, {}
        for (name, form), tensor in zip(self._types.items(), tensors):
            type = form.at(dict(values))
            memory[name] = tensor.detach().as_strided([type.size], [1]).view(type.shape)
        inputs, outputs = (
            [memory.pop(x) for x in side] for side in (program.inputs, program.outputs)
        )
        if not memory:
            program.run(inputs, "sim", outputs=outputs)
            return
        with self._lock:  # the rest is state, which here lies in the caller's tensors
            program.state.write(memory)
            program.run(inputs, "sim", outputs=outputs)
            for name, array in program.state.read().items():
                host_array(memory[name], TensorType.of(array), name, writable=True)[...] = array


class OnGpu:
    """Unlike `Program.run`, it takes each run's workspace from PyTorch's allocator.

    All pieces then share that memory, a captured graph keeps its own, and runs on different streams
    need no events between them.
    """

    def __init__(self, program: Program, device: torch.device) -> None:
        manifest, planner = program.manifest, program.planner
        self._device, self._driver = device, driver_for(device)
        self._names = tuple(_arguments(program))
        self._plan_at = lru_cache(MAX_PLANS)(lambda values: planner.at(dict(values)))
        self._fallback = planner.fallback
        self._flags: dict[int, Tensor] = {}
        self._lock = threading.Lock()
        self.was_captured = False
        weights = ((name, program.weight(name)) for name in manifest.types("weight"))
        with self._driver.current():
            if self._driver.is_capturing(_current_stream(device)):
                raise Error("call the model once before capturing it, to load it on the GPU")
            self._launcher = Launcher(self._driver, manifest, weights, has_scratch=False)
        if manifest.checks:
            _checking.add(self)

    def wait(self) -> None:
        with self._driver.current():
            self._driver.synchronize()
            self._launcher.report_faults()

    def run(self, tensors: Sequence[Tensor], addresses: Sequence[int], values: Values) -> None:
        stream, places = _current_stream(self._device), dict(zip(self._names, addresses))
        plan, workspace = self._plan_at(values), None
        with self._lock, self._driver.current():
            is_capturing = self._driver.is_capturing(stream)
            self.was_captured |= is_capturing
            if not is_capturing:
                self._launcher.report_faults()
            if address := next(filter(None, addresses), None):
                self._driver.require_own(address, "the model's tensor")
            if not self._launcher.can_launch(plan, is_capturing):
                plan = self._fallback(plan)
            if size := plan.workspace_bytes:
                workspace = torch.empty(size, dtype=torch.uint8, device=self._device)
            # Launches leave their flags zero, so a stream's can be kept, unless a launch fails.
            flags = None if is_capturing else self._flags.pop(stream, None)
            if plan.flag_bytes > (0 if flags is None else flags.numel()):
                flags = torch.zeros(plan.flag_bytes, dtype=torch.uint8, device=self._device)
            placement = Placement(plan, _address(workspace), _address(flags))
            if is_capturing:
                self._launcher.launch_each(places, stream, placement)
            else:
                self._launcher.launch(places, stream, placement)
                if flags is not None:
                    self._flags[stream] = flags


_checking: weakref.WeakSet[OnGpu] = weakref.WeakSet()


def wait() -> None:
    for executor in list(_checking):
        executor.wait()


def _arguments(program: Program) -> dict[str, TensorType]:
    """The inputs in the model's order, with those that are updated in place, then the outputs."""
    types = program.inputs | (program.state.types if program.manifest.state else {})
    order = program.manifest.buffers if program.manifest.state else types
    return {name: types[name] for name in order if name in types} | program.outputs


def _address(memory: Tensor | None) -> int:
    return 0 if memory is None else memory.data_ptr()


def _current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)
