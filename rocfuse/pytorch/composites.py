"""Tracing in our own way the operators that PyTorch takes apart before any decomposition."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_AUTOGRAD = torch._C.DispatchKey.Autograd
_ONE_HOT = torch.ops.aten.one_hot.default


@contextmanager
def traced_as(operator: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """Overrides the operator in the Python dispatcher, which only tracing uses."""
    thread, before = threading.get_ident(), dict(operator.py_kernels)

    def dispatch(key: Any, *arguments: Any, **keywords: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(*arguments, **keywords)
        return before.get(key, partial(operator._op_dk, key))(*arguments, **keywords)

    for key in (COMPOSITE, _AUTOGRAD) if _AUTOGRAD in before else (COMPOSITE,):
        operator.py_kernels[key] = partial(dispatch, key)
    operator._dispatch_cache.clear()
    try:
        yield
    finally:
        operator.py_kernels.clear()
        operator.py_kernels.update(before)
        operator._dispatch_cache.clear()


def checked(indices: Tensor, extent: int) -> Tensor:
    """The same indices, by way of an op for which any but 0 to `extent - 1` is an error."""
    every = torch.arange(extent, device=indices.device)
    return every.index_select(0, indices.reshape(-1)).view(indices.shape)


def checked_one_hot() -> AbstractContextManager[None]:
    """Make a class out of range an error, as in eager PyTorch. Its tracing would give zeros."""
    return traced_as(_ONE_HOT, _one_hot)


def _one_hot(classes: Tensor, num_classes: int = -1) -> Any:
    if classes.dtype is torch.int64 and num_classes > 0:
        classes = checked(classes, num_classes)
    return _ONE_HOT._op_dk(COMPOSITE, classes, num_classes)
