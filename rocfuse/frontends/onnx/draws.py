"""Giving each use of a random node numbers of its own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rocfuse.frontends.vocabulary.functions import Scope
from rocfuse.frontends.vocabulary.tensors import Tensor, integers
from rocfuse.types.seeds import SEED, SEED_TYPE

_SPREAD = 0x9E3779B97F4A7C15 - 2**64
"""2^64 over the golden ratio. Its multiples wrap around to places that are far apart."""


@dataclass(frozen=True)
class Draws:
    seed: Tensor = field(default_factory=lambda: Tensor(SEED_TYPE, name=SEED))
    first_stream: Tensor = field(default_factory=lambda: integers(0))
    """It differs on every trip of the compiled loops around the node."""
    uses: Counter[tuple[str, ...]] = field(default_factory=Counter)
    """The whole model shares these counts."""

    def hidden_inputs(self) -> dict[str, Tensor]:
        """The run's seed, if any node has used it."""
        return {SEED: self.seed} if self.uses[()] else {}

    def inside(self, scope: Scope) -> "Draws":
        """The same for the nodes of a branch or a loop body."""
        seed, first_stream = map(scope.capture, (self.seed, self.first_stream))
        return replace(self, seed=seed, first_stream=first_stream)

    def on_trip(self, number: Tensor) -> "Draws":
        return replace(self, first_stream=(self.first_stream + number + 1) * _SPREAD)

    def source(self, own_seed: float | None, outputs: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The key and the stream for one more use of a node.

        A node with a seed of its own counts only its own uses, such as unrolled trips. So, as in
        onnxruntime, its numbers do not depend on the other nodes.
        """
        owner = () if own_seed is None else tuple(outputs)
        stream = self.first_stream + self.uses[owner]
        self.uses[owner] += 1
        if own_seed is None:
            return self.seed, stream
        return integers(np.float64(own_seed).view(np.int64)), stream
