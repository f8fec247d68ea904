"""A run's tensors once they have been checked, kept so that a repeated run checks less."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from rocfuse.runtime import torch_tensors
from rocfuse.runtime.arguments import RunArguments
from rocfuse.runtime.gpu.driver import Driver
from rocfuse.runtime.gpu.launcher import Placement
from rocfuse.runtime.gpu.tensors import borrow_all
from rocfuse.runtime.shapes.planner import Planner
from rocfuse.runtime.state import Stride
from rocfuse.types.datatypes import Shape, TensorType

MAX_BINDINGS = 256


@dataclass(frozen=True, slots=True)
class Shortcut:
    """What the interpreter did in a run of one stage that had no tensor on the host."""

    addresses: Mapping[str, int]
    placement: Placement | None
    workspace_moves: int
    """It is out of date once the workspace has moved again."""
    results: Mapping[str, TensorType]
    """The outputs that the caller does not supply."""
    graph_key: Hashable
    """None if there are such results, since their addresses vary."""


@dataclass(eq=False, slots=True)
class Binding:
    """Where a run's device tensors are, and what all its shapes give. It keeps no tensor alive."""

    addresses: Mapping[str, int]
    shapes: Mapping[str, Shape]
    values: Mapping[str, int]
    memory: Hashable
    """Equal for runs on the same memory. It hashes in constant time."""
    shortcut: Shortcut | None = None
    state: Mapping[str, int] = field(default_factory=dict)
    """Where the state was in its last run. A run with state sets this and `values` anew."""
    stride: Stride | None = None
    """When the shortcut can be taken with state."""


class Binder:
    """Any thread may call it at any time."""

    def __init__(self, driver: Driver, planner: Planner) -> None:
        self._driver, self._planner = driver, planner
        self._known: dict[Hashable, Binding] = {}

    def bind(self, call: RunArguments, stream: int) -> tuple[Binding, Sequence[object]]:
        """Check the call's tensors. Also return what keeps those on the GPU alive."""
        driver, key = self._driver, None
        if not call.host_inputs and not call.host_outputs:
            tensors = [*call.device_inputs.values(), *call.device_outputs.values()]
            key = torch_tensors.fingerprint(tensors, driver.device[1], stream)
            if (binding := self._known.get(key)) is not None and driver.owns_all_memory():
                return binding, tensors
        borrowed = borrow_all(call, driver, stream)
        shapes = call.shapes(borrowed)
        addresses = {name: view.pointer for name, view in borrowed.items()}
        memory = frozenset(addresses.values())
        values = {} if self._planner.state.forms else self._planner.solve(shapes)
        binding = Binding(addresses, shapes, values, memory)
        if key is not None:
            if len(self._known) >= MAX_BINDINGS:
                self._known.clear()
            self._known[key] = binding
        return binding, list(borrowed.values())
