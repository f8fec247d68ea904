"""What a workload is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import rocfuse
from rocfuse.types.datatypes import DType, TensorType


def _tensors(spellings: str) -> list[TensorType]:
    parts = [spelling.split("x") for spelling in spellings.split()]
    return [TensorType(tuple(map(int, part[:-1])), DType(part[-1])) for part in parts]


def random_tensor(torch: Any, tensor: TensorType) -> Any:
    values = torch.randn(tensor.shape, device="cuda")
    return (
        values > 0 if tensor.dtype.is_bool else values.to(getattr(torch, tensor.dtype.numpy.name))
    )


def random_weight(torch: Any, shape: Sequence[int]) -> Any:
    """Scaled so that a deep network's values neither vanish nor overflow."""
    fan_in = math.prod(shape[1:]) if len(shape) > 1 else 100
    return torch.randn(shape, device="cuda") * fan_in**-0.5


@dataclass(frozen=True)
class Contest:
    """A workload on the GPU, ready for both sides."""

    inputs: list[Any]
    """The Program's."""
    weights: Mapping[str, Any]
    """The Program's, on the host."""
    function: Callable[..., Any]
    arguments: list[Any]
    truth: Any
    precision: str | None = None
    """The type that is computed in, if not the result's."""
    own_peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    formula: str
    input_types: str
    """Such as "8x16xf16 16xf16"."""
    ours: Callable[..., Any]
    """From a `Builder`, the inputs and the weights."""
    theirs: Callable[..., Any]
    """From the `torch` module, the inputs and the weights."""
    weight_types: str = ""
    own_peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Back ends that are timed in place of PyTorch's modes. The first is the one to match."""

    @property
    def inputs(self) -> list[TensorType]:
        return _tensors(self.input_types)

    @property
    def weights(self) -> dict[str, TensorType]:
        return {f"w{n}": tensor for n, tensor in enumerate(_tensors(self.weight_types))}

    def module(self) -> Any:
        """Its weights are placeholders, to be bound when the Program is loaded."""
        from rocfuse.checking.selftest.graphs import graph

        return graph(self.build, *self.inputs)

    def build(self, builder: Any, *inputs: Any, prefix: str = "") -> Any:
        """`prefix` begins the names of its weights."""
        from rocfuse.dialects import constants

        weights = (constants.create(x, prefix + name) for name, x in self.placeholders().items())
        return self.ours(builder, *inputs, *weights)

    def placeholders(self) -> dict[str, Any]:
        return {name: np.zeros(x.shape, x.dtype.numpy) for name, x in self.weights.items()}

    def prepare(self, arch: str, folder: Path, models: Path | None, note: str = "") -> None:
        program = rocfuse.compile(self.module(), arch=arch)
        program.save(folder / f"{self.name}{note}.rocfuse", weights=False)

    def import_peer(self) -> None:
        """Whatever is slow to import, so that it is not done during a turn on the GPU."""

    def contest(self, torch: Any, folder: Path) -> Contest:
        inputs = [random_tensor(torch, tensor) for tensor in self.inputs]
        weights = {
            name: random_weight(torch, tensor.shape).to(getattr(torch, tensor.dtype.numpy.name))
            for name, tensor in self.weights.items()
        }
        function, arguments = partial(self.theirs, torch), [*inputs, *weights.values()]
        with torch.backends.cudnn.flags(enabled=False):
            truth = function(*(x.double() if x.is_floating_point() else x for x in arguments))
        on_host = {name: weight.cpu() for name, weight in weights.items()}
        peers = {name: partial(peer, torch) for name, peer in self.own_peers.items()}
        return Contest(inputs, on_host, function, arguments, truth, own_peers=peers)
