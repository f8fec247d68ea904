"""Interpolation by a factor so near 1 that it leaves a size as it is.

PyTorch's GPU kernels then copy, where its decompositions shift the pixels by that factor.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rocfuse.pytorch.composites import COMPOSITE, traced_as

_aten = torch.ops.aten
_COPY_EACH_AXIS = _aten.upsample_nearest2d.vec, _aten._upsample_nearest_exact2d.vec
_COPY_THE_WHOLE = (
    _aten.upsample_linear1d.vec,
    _aten.upsample_bilinear2d.vec,
    _aten.upsample_trilinear3d.vec,
    _aten.upsample_bicubic2d.vec,
)


@contextmanager
def copying_kept_sizes() -> Iterator[None]:
    with ExitStack() as stack:
        for operators, wrapper in ((_COPY_EACH_AXIS, _by_axis), (_COPY_THE_WHOLE, _as_a_whole)):
            for operator in operators:
                original = operator.py_kernels.get(COMPOSITE) or partial(operator._op_dk, COMPOSITE)
                stack.enter_context(traced_as(operator, partial(wrapper, original)))
        yield


def _keeps(extent: int, factor: float) -> bool:
    """The factor is asked first, so that no usual one puts a guard on a symbolic extent."""
    return bool(1 <= factor < 2 and extent * factor < extent + 1)


def _by_axis(
    original: Callable[..., Any], x: Tensor, size: Any, factors: Sequence[float] | None
) -> Any:
    if factors:
        factors = [1.0 if _keeps(n, factor) else factor for n, factor in zip(x.shape[2:], factors)]
    return original(x, size, factors)


def _as_a_whole(
    original: Callable[..., Any],
    x: Tensor,
    size: Any,
    aligns_corners: bool,
    factors: Sequence[float] | None = None,
) -> Any:
    if factors and all(map(_keeps, x.shape[2:], factors)):
        factors = [1.0] * len(factors)
    return original(x, size, aligns_corners, factors)
