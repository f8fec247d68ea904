"""Packed copies of a model's weights, made again when PyTorch shows that a weight has changed."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from rocfuse.pytorch.executors import OnGpu, Simulated
from rocfuse.runtime.weights import Owned

Executor = OnGpu | Simulated


@dataclass(frozen=True)
class _Packed:
    executor: Executor
    stamp: list[tuple[int, int]]
    memory: list[Tensor]
    """Holding these keeps other tensors from reusing a recorded address."""
    watchers: list[weakref.ref[Tensor]]


class FrozenWeights:
    """Modules of one class share compiled code, so each set of weights has its own copy."""

    def __init__(self, names: Sequence[str], load: Callable[[Mapping[str, Tensor]], Executor]):
        self._names, self._load = names, load
        self._packed: dict[tuple[int, ...], _Packed] = {}
        self._captured: list[Executor] = []

    def executor(self, weights: Sequence[Tensor]) -> Executor:
        key, stamp = tuple(map(id, weights)), [(w._version, w.data_ptr()) for w in weights]
        if (packed := self._packed.get(key)) is not None and packed.stamp == stamp:
            return packed.executor
        del packed
        self._forget(key)
        memory, owner = [w.detach() for w in weights], weakref.ref(self)
        executor = self._load(
            Owned({n: w.to("cpu", copy=True) for n, w in zip(self._names, memory)})
        )

        def forget(_: object) -> None:
            if (alive := owner()) is not None:
                alive._forget(key)

        self._packed[key] = _Packed(
            executor, stamp, memory, [weakref.ref(w, forget) for w in weights]
        )
        return executor

    def _forget(self, key: tuple[int, ...]) -> None:
        packed = self._packed.pop(key, None)
        if packed is not None and packed.executor.was_captured:
            self._captured.append(packed.executor)  # a graph may replay its kernels at any time
