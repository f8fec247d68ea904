"""Repeating the inputs that have an extent of 1 where the model broadcasts them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rocfuse.runtime import dlpack
from rocfuse.runtime.arguments import Tensors, by_name, host_array
from rocfuse.runtime.format.manifest import Broadcasting
from rocfuse.runtime.shapes.solving import Solver
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array, Shape, TensorType
from rocfuse.types.extents.symbolic import symbols_in
from rocfuse.types.extents.values import substitute

Download = Callable[[Any, str], Array]
"""Brings a tensor that is on a GPU to the host, given it and what to call it."""


def broadcast_inputs(
    broadcasting: Broadcasting | None,
    types: Mapping[str, TensorType],
    inputs: Tensors,
    download: Download | None = None,
) -> dict[str, Any] | None:
    """The inputs with those repeated, or None if there are none to repeat."""
    if broadcasting is None:
        return None
    given = by_name(inputs, types, "input")
    shapes = {name: _shape_of(tensor, f"input {name!r}") for name, tensor in given.items()}
    if any(len(shapes[name]) != tensor.rank for name, tensor in types.items()):
        return None
    targets = _targets(broadcasting, types, shapes)
    for name, shape in targets.items():
        what, tensor = f"input {name!r}", given[name]
        if download and dlpack.device_of(tensor, what)[0] not in dlpack.HOST_DEVICES:
            tensor = download(tensor, what)
        array = host_array(tensor, replace(types[name], shape=shapes[name]), what)
        given[name] = np.broadcast_to(array, shape)
    return given if targets else None


def _shape_of(tensor: Any, what: str) -> Shape:
    return tuple((tensor if hasattr(tensor, "shape") else dlpack.borrow(tensor, what)).shape)


def _targets(
    broadcasting: Broadcasting, types: Mapping[str, TensorType], shapes: Mapping[str, Shape]
) -> dict[str, Shape]:
    """The shape of each input that must be repeated. The other axes say how far."""
    ones = {
        number: axes
        for number, axes in enumerate(broadcasting.axes)
        if axes and all(shapes[name][axis] == 1 for name, axis in axes)
    }
    others = _with_extents(
        {name: tensor.shape for name, tensor in types.items()},
        {place: 1 for axes in ones.values() for place in axes},
    )
    values = Solver((), {n: replace(types[n], shape=x) for n, x in others.items()}).solve(shapes)
    wanted: dict[tuple[str, int], int] = {}
    for number, axes in list(ones.items()):
        name, axis = axes[0]
        extent = substitute(types[name].shape[axis], values)
        if symbols_in(extent) or extent == 1:
            del ones[number]
        else:
            wanted |= dict.fromkeys(axes, extent)
    for group in broadcasting.not_all_one:
        if ones.keys() >= set(group):
            name, axis = place = ones[group[0]][0]
            raise Error(
                f"axis {axis} of input {name!r} is 1, and cannot be broadcast to {wanted[place]}, "
                "since the model also uses it in another way; compile for that shape"
            )
    return {name: x for name, x in _with_extents(shapes, wanted).items() if x != shapes[name]}


def _with_extents(
    shapes: Mapping[str, Shape], extents: Mapping[tuple[str, int], int]
) -> dict[str, Shape]:
    return {
        name: tuple(extents.get((name, axis), n) for axis, n in enumerate(shape))
        for name, shape in shapes.items()
    }
