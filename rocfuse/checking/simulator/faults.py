"""What the simulator raises when a kernel does something wrong."""

import numpy as np

from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array


class SimulationFault(Error):
    """A kernel or a launch did something that is wrong or undefined on a GPU."""

    workgroup = -1
    """The linear id of the workgroup that it stopped, if there is one."""


class Violation(Exception):
    """A fault as one op sees it. The kernel adds its own name, the op and the workgroup's id."""

    def __init__(self, problem: str, group: int = 0, thread: int = 0) -> None:
        super().__init__(problem)
        self.problem = problem
        self.group = group
        """The workgroup's position in its batch."""
        self.thread = thread


class Unsupported(Exception):
    """An op, type or attribute that the simulator or the simulated chip does not have."""


def first_true(flags: Array) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(flags), flags.shape))
