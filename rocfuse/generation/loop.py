"""Running a step model token by token, with the GPU one step ahead of the host."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rocfuse.runtime.program import Program
from rocfuse.types.datatypes import Array

TOKENS, NEXT = "rocfuse.tokens", "rocfuse.next"
"""A step model's input and output."""
PAST, NEW = "past", "new"
"""The symbols for the numbers of cached and of new tokens."""


class TokenLoop:
    """Two bound steps take turns, and each reads the token that the other wrote.

    Tokens and seeds lie in host memory that the GPU can use, so a step is one graph and no copy.
    """

    def __init__(self, program: Program, device: str | None, numbers: Mapping[str, float]) -> None:
        """`numbers` are the values of the sampler's inputs."""
        self._program, self._device = program, device
        self._numbers = {
            name: program.mailbox(np.array(x, np.float64), device)[1] for name, x in numbers.items()
        }
        self._tokens, tokens = zip(*(self._integer(1, 1) for _ in range(2)))
        self._seeds, seeds = zip(*(self._integer() for _ in range(2)))
        self._steps = [
            program.bind_tensors(
                {TOKENS: tokens[1 - n], **self._numbers}, {NEXT: tokens[n]}, device, seed=seeds[n]
            )
            for n in range(2)
        ]
        # The simulator would only make the host wait for a step that may not be wanted.
        self._lead = 0 if device == "sim" else 1

    def _integer(self, *shape: int) -> tuple[Array, object]:
        return self._program.mailbox(np.zeros(shape, np.int64), self._device)

    def run(self, prompt: Sequence[int], count: int, seed: int | None) -> Iterator[int]:
        """The `count` tokens after `prompt`. The cache must have room for all but the last."""
        seeds = np.random.default_rng(seed).integers(2**63, size=count).tolist()
        self._prefill(prompt, seeds[0])
        queued = 0
        for number in range(count):
            while queued < min(number + self._lead, count - 1):
                queued += 1
                self._seeds[queued % 2][...] = seeds[queued]
                self._steps[queued % 2].launch()
            if number:
                self._steps[number % 2].wait()
            yield self._tokens[number % 2].item()

    def _prefill(self, prompt: Sequence[int], seed: int) -> None:
        program, chunk = self._program, self._program.symbols[NEW][2]
        program.state.reset()
        for start in range(0, len(prompt), chunk):
            inputs = {TOKENS: np.array([prompt[start : start + chunk]], np.int64), **self._numbers}
            program.run(inputs, self._device, outputs={NEXT: self._tokens[0]}, seed=seed)
