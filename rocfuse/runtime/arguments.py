"""Matching what a caller passes to the tensors that a Program expects."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from rocfuse.runtime import dlpack, torch_tensors
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array, DType, Shape, TensorType
from rocfuse.types.extents.symbolic import Symbolic
from rocfuse.types.seeds import SEED, without_seed

Tensors = Mapping[str, Any] | Sequence[Any]
"""NumPy arrays or DLPack tensors, by name or in the model's order."""


class RunArguments:
    """The tensors of one run, sorted by where they live. Those on the host are checked here."""

    def __init__(
        self,
        input_types: Mapping[str, TensorType],
        output_types: Mapping[str, TensorType],
        inputs: Tensors,
        outputs: Tensors | None,
        seed: object = None,
    ) -> None:
        """`inputs` leaves out the seed, even if `input_types` has it."""
        if SEED in input_types:
            inputs = by_name(inputs, without_seed(input_types), "input") | {SEED: _seed(seed)}
        elif seed is not None:
            _seed(seed)
        self.gpu: int | None = None
        """The number of the GPU that holds the device tensors, if there are any."""
        self.input_types, self.output_types = input_types, output_types
        self.host_inputs, self.device_inputs = self._sort(
            by_name(inputs, input_types, "input"), "input"
        )
        self.outputs = None if outputs is None else by_name(outputs, output_types, "output")
        self.host_outputs: dict[str, Array] = {}
        self.device_outputs: dict[str, Any] = {}
        if self.outputs is not None:
            self.host_outputs, self.device_outputs = self._sort(self.outputs, "output")
            if self.host_outputs:
                self._check_host_outputs()

    def shapes(self, borrowed: Mapping[str, dlpack.Borrowed]) -> dict[str, Shape]:
        """The shapes of all the run's tensors. `borrowed` holds those on the GPU."""
        groups = (self.host_inputs, self.host_outputs, borrowed)
        return {name: tensor.shape for group in groups for name, tensor in group.items()}

    def deliver(self, results: Mapping[str, Array]) -> list[Any]:
        """What `run` returns, given the results that were brought to the host."""
        if self.outputs is None:
            return list(results.values())
        for name, destination in self.host_outputs.items():
            destination[...] = results[name]
        return list(self.outputs.values())

    def _sort(self, tensors: dict[str, Any], role: str) -> tuple[dict[str, Array], dict[str, Any]]:
        types = self.input_types if role == "input" else self.output_types
        on_host, on_gpu = {}, {}
        for name, tensor in tensors.items():
            if (number := torch_tensors.gpu_of(tensor)) is None:
                what = f"{role} {name!r}"
                kind, number = dlpack.device_of(tensor, what)
                if kind in dlpack.HOST_DEVICES:
                    on_host[name] = host_array(tensor, types[name], what, writable=role == "output")
                    continue
            if self.gpu not in (None, number):
                raise Error(f"{role} {name!r} is on GPU {number}, but others are on GPU {self.gpu}")
            self.gpu, on_gpu[name] = number, tensor
        return on_host, on_gpu

    def _check_host_outputs(self) -> None:
        others = {f"input {name!r}": array for name, array in self.host_inputs.items()}
        for name, array in self.host_outputs.items():
            for other, other_array in others.items():
                if np.shares_memory(array, other_array):
                    raise Error(f"output {name!r} overlaps {other}")
            others[f"output {name!r}"] = array


def _seed(seed: object) -> Any:
    """A tensor of 64 bits. Without a seed they are fresh."""
    if seed is None:
        seed = secrets.randbits(64)
    if isinstance(seed, Integral) and 0 <= int(seed) < 2**64:
        return np.array(int(seed), np.uint64).view(np.int64)
    if not hasattr(seed, "__dlpack__"):
        raise Error(f"seed must be an integer from 0 to 2^64 - 1, not {seed!r}")
    return seed


def gpu_holding(inputs: Mapping[str, Any]) -> int | None:
    devices = (dlpack.device_of(tensor, f"input {name!r}") for name, tensor in inputs.items())
    return next((number for kind, number in devices if kind not in dlpack.HOST_DEVICES), None)


def by_name(tensors: Tensors, expected: Mapping[str, TensorType], role: str) -> dict[str, Any]:
    """Return one tensor for each expected name, in order."""
    # Asking the abstract classes is slow, and this is done in every run.
    if type(tensors) in (list, tuple) and len(tensors) == len(expected):
        return dict(zip(expected, tensors))
    if isinstance(tensors, (dict, Mapping)):
        if tensors.keys() != expected.keys():
            faults = {
                "unknown": [name for name in tensors if name not in expected],
                "missing": [name for name in expected if name not in tensors],
            }
            found = "; ".join(f"{k} {role} {listed(v)}" for k, v in faults.items() if v)
            raise Error(f"{found} (the program's {role}s: {listed(expected)})")
        return {name: tensors[name] for name in expected}
    if not isinstance(tensors, Sequence) or isinstance(tensors, str | bytes):
        raise Error(f"{role}s must be a dict by name or a list, not {type(tensors).__name__}")
    if len(tensors) != len(expected):
        count = f"{len(expected)} {role}{'' if len(expected) == 1 else 's'}"
        raise Error(f"expected {count} ({listed(expected)}), got {len(tensors)}")
    return dict(zip(expected, tensors))


def host_array(tensor: Any, expected: TensorType, what: str, writable: bool = False) -> Array:
    """A NumPy view of a tensor in host memory, which must be of the expected type."""
    if isinstance(tensor, dlpack.NUMPY_TYPES):
        array = np.asarray(tensor)
        if not array.dtype.isnative and not writable:
            array = array.astype(array.dtype.newbyteorder("="))
    else:
        array = dlpack.borrow(tensor, what).to_numpy(what)
    check_type(array.shape, array.dtype, expected, what)
    if writable and not array.flags.writeable:
        raise Error(f"{what} is read-only")
    return array.view(expected.dtype.numpy)


def check_type(shape: Shape, dtype: np.dtype[Any], expected: TensorType, what: str) -> None:
    # hip-ep imports an ONNX bool as ui8, so a bool is welcome there.
    if dtype != expected.dtype.numpy and not (expected.dtype is DType.UI8 and dtype == np.bool_):
        raise Error(f"{what} has element type {dtype}, expected {expected.dtype.numpy}")
    if shape != expected.shape and not _may_be(shape, expected.shape):
        extents = ", ".join(map(str, expected.shape)) + "," * (expected.rank == 1)
        raise Error(f"{what} has shape {shape}, expected ({extents})")


def _may_be(shape: Shape, expected: Shape) -> bool:
    """Symbolic extents are left to the planner, which sees all of a run's tensors together."""
    pairs = zip(shape, expected)
    return len(shape) == len(expected) and all(isinstance(m, Symbolic) or n == m for n, m in pairs)


def listed(names: Iterable[object], most: int = 10) -> str:
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest or "none"
