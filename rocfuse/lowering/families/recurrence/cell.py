"""One step of one hidden unit, given the products of its weights and the previous state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rocfuse.dialects.ops.recurrences import PEEPHOLES
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.recurrence import Recurrence
from rocfuse.elements.value import Value, fma, select

Sums = Mapping[int, Value]
"""The sum for each gate."""
States = Mapping[str, Value]
"""The value of each state, by its name in `Recurrence.states`."""

_INPUT, _OUTPUT, _FORGET, _CELL = range(4)
UPDATE, RESET, CANDIDATE = range(3)


@dataclass(frozen=True)
class Cell:
    space: Recurrence
    hardware: Hardware
    is_second_direction: Value
    projected: Sequence[Value]
    bias: Sequence[Value]
    """This is empty if the op has no bias."""
    peepholes: Mapping[str, Value]
    is_live: Value | None
    """This is false past the end of the row's sequence, where the states stop changing."""

    def advance(self, sums: Sums, states: States) -> States:
        step = {"lstm": self._lstm, "gru": self._gru, "rnn": self._rnn}[self.space.cell]
        after = step(sums, states)
        if self.is_live is None:
            return after
        return {name: select(self.is_live, after[name], states[name]) for name in states}

    def reset(self, sums: Sums, h: Value) -> Value:
        """Apply the reset gate to `h`, for a GRU that resets before the candidate's matmul."""
        return self._activated(0, self._total(sums, RESET)) * h

    def _lstm(self, sums: Sums, states: States) -> States:
        def gate(number: int, c: Value) -> Value:
            total = self._total(sums, number)
            if self.peepholes:
                total = fma(self.peepholes[PEEPHOLES[number]], c, total)
            return self._activated(0, total)

        admitted = gate(_INPUT, states["c"])
        kept = 1 - admitted if self.space.couples_input_and_forget else gate(_FORGET, states["c"])
        c = fma(kept, states["c"], admitted * self._activated(1, self._total(sums, _CELL)))
        return {"h": gate(_OUTPUT, c) * self._function(2, c), "c": c}

    def _gru(self, sums: Sums, states: States) -> States:
        if self.space.resets_first:
            total = self._total(sums, CANDIDATE)
        else:
            total = self.projected[CANDIDATE] + self.reset(sums, self._biased(sums, CANDIDATE))
        update = self._activated(0, self._total(sums, UPDATE))
        return {"h": fma(update, states["h"], (1 - update) * self._activated(1, total))}

    def _rnn(self, sums: Sums, _: States) -> States:
        return {"h": self._activated(0, self._total(sums, 0))}

    def _biased(self, sums: Sums, gate: int) -> Value:
        return sums[gate] + self.bias[gate] if self.bias else sums[gate]

    def _total(self, sums: Sums, gate: int) -> Value:
        return self.projected[gate] + self._biased(sums, gate)

    def _activated(self, function: int, total: Value) -> Value:
        if (limit := self.space.clip) != float("inf"):
            total = total.maximum(-limit).minimum(limit)
        return self._function(function, total)

    def _function(self, number: int, x: Value) -> Value:
        first, last = self.space.functions[0][number], self.space.functions[-1][number]
        if first == last:
            return first(self.hardware, x)
        return select(self.is_second_direction, last(self.hardware, x), first(self.hardware, x))
