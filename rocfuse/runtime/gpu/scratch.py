"""The workspace and flags of a Program with several plans, which grow to fit the largest run."""

import numpy as np

from rocfuse.runtime.gpu.driver import Driver
from rocfuse.runtime.gpu.launcher import Placement
from rocfuse.runtime.gpu.resources import GrowingMemory, Memory
from rocfuse.runtime.shapes.resolving import LaunchList
from rocfuse.support.errors import Error


class GpuWorkspace:
    """The caller must make the driver current and keep runs from overlapping."""

    def __init__(self, driver: Driver) -> None:
        self._workspace = GrowingMemory(driver, "the workspace")
        self._flags = GrowingMemory(driver, "the flags")
        self._captured: set[Memory] = set()
        """A caller's graph may be replayed at any time, so what it uses is never given back."""
        self.moves = 0
        """How often its memory has been replaced, which outdates every graph."""

    def place(self, plan: LaunchList, stream: int) -> Placement:
        self.reserve_workspace(plan)
        if plan.flag_bytes > self._flags.size:
            self.moves += 1
            self._flags.reserve(plan.flag_bytes)
            self.clear_flags(stream)
        return Placement(plan, self._workspace.address, self._flags.address)

    def reserve_workspace(self, plan: LaunchList) -> None:
        self.moves += plan.workspace_bytes > self._workspace.size
        self._workspace.reserve(plan.workspace_bytes)

    def place_for_capture(self, plan: LaunchList) -> Placement:
        """Use existing memory: zeroing would end the capture, and on CUDA so would allocating."""
        needs = (self._workspace, plan.workspace_bytes), (self._flags, plan.flag_bytes)
        if any(size > growing.size for growing, size in needs):
            raise Error("run the program once at these shapes before capturing it, to make room")
        self._captured.update(x.memory for x, size in needs if size and x.memory)
        return Placement(plan, self._workspace.address, self._flags.address)

    def clear_flags(self, stream: int) -> None:
        if self._flags.memory is not None:
            self._flags.memory.upload(np.zeros(self._flags.size, np.uint8), stream)

    def close(self) -> None:
        for memory in filter(None, (self._workspace.memory, self._flags.memory, *self._captured)):
            memory.release()
