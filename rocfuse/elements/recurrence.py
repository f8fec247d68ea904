"""The iteration space of a recurrent op, and the term that stands for its states."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from rocfuse.elements.gate_functions import GateFunction
from rocfuse.elements.index import Var
from rocfuse.elements.position import Position
from rocfuse.elements.terms import Term
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.values import substitute

CellKind = Literal["lstm", "gru", "rnn"]
GATES: Mapping[CellKind, int] = {"lstm": 4, "gru": 3, "rnn": 1}
USUAL_FUNCTIONS: Mapping[CellKind, str] = {
    "lstm": "sigmoid,tanh,tanh",
    "gru": "sigmoid,tanh",
    "rnn": "tanh",
}


@dataclass(frozen=True)
class Recurrence:
    """In each direction, each row of the batch carries a state of hidden units through time."""

    cell: CellKind
    dtype: DType
    time: Var
    direction: Var
    row: Var
    unit: Var
    is_reversed: bool
    """Whether the only direction runs backward. The second of two always does."""
    functions: tuple[tuple[GateFunction, ...], ...]
    """The gate functions of each direction."""
    clip: float
    couples_input_and_forget: bool
    resets_first: bool
    """A GRU that multiplies its state by the reset gate before the candidate's product."""
    has_lengths: bool
    has_peepholes: bool

    @property
    def gate(self) -> Var:
        return Var("gate", GATES[self.cell])

    @property
    def source(self) -> Var:
        """The hidden unit whose state a weight multiplies."""
        return Var("source", self.unit.extent)

    @property
    def states(self) -> tuple[str, ...]:
        return ("h", "c") if self.cell == "lstm" else ("h",)

    @property
    def products(self) -> int:
        """How many times in a step each unit needs a value from every other."""
        return 2 if self.resets_first else 1

    def at(self, values: Mapping[str, int]) -> "Recurrence":
        time, row = (Var(v.name, substitute(v.extent, values)) for v in (self.time, self.row))
        return replace(self, time=time, row=row)

    def domain(self, result: int) -> tuple[Var, ...]:
        """Result 0 is the hidden state at every time, and the others are the final states."""
        return (*(() if result else (self.time,)), self.direction, self.row, self.unit)

    def position(self, result: int) -> Position:
        domain = self.domain(result)
        return Position.at(tuple(var.extent for var in domain), (var.index for var in domain))


@dataclass(eq=False, repr=False)
class State(Term):
    """An element of a recurrent op's result, unrounded. Only the recurrence schedules emit it."""

    result: int
    at: Position
    inputs: Mapping[str, Term]
    """The op's inputs by name, as terms over the variables of its Recurrence."""

    def __post_init__(self) -> None:
        self._depend_on(indices=self.at.axes)
        self.operands += tuple(self.inputs.values())
