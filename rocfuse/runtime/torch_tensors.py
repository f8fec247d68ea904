"""Recognising PyTorch's tensors, whose DLPack methods take longer than launching a graph.

These are only shortcuts. A tensor that they do not know goes through DLPack, with the same result.
"""

import sys
from collections.abc import Hashable, Iterable
from typing import Any

_plain_types: set[type] = set()
"""The types whose methods nobody overrides. It is filled when the first of them is met."""


def _is_plain(kind: type) -> bool:
    if kind.__module__.startswith("torch"):
        torch = sys.modules["torch"]
        _plain_types.update((torch.Tensor, torch.nn.Parameter))
    return kind in _plain_types


def gpu_of(tensor: Any) -> int | None:
    """The number of the GPU that holds a plain PyTorch tensor. None for anything else."""
    kind = type(tensor)
    is_known = (kind in _plain_types or _is_plain(kind)) and tensor.is_cuda
    return tensor.get_device() if is_known else None


def storages(tensors: Iterable[Any]) -> list[object]:
    """What keeps their memory alive. A tensor, and its capsule, let it go if `data` is assigned."""
    torch = sys.modules.get("torch")
    return [x.untyped_storage() for x in tensors if torch and isinstance(x, torch.Tensor)]


def fingerprint(tensors: Iterable[Any], gpu: int, stream: int) -> Hashable | None:
    """All that the checks of some tensors on one GPU depend on, or None if only DLPack can tell.

    DLPack also makes `stream` wait for PyTorch's current stream, so the two must be the same.
    """
    facts = []
    try:
        for x in tensors:
            if type(x) not in _plain_types:
                return None
            facts.append((x.data_ptr(), x.dtype, x.shape, x.is_contiguous(), x.is_neg()))
    except RuntimeError:  # a sparse tensor has no address
        return None
    if not facts or sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu) != stream:
        return None
    return tuple(facts)
