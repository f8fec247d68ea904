"""Finding the weight buffers that two Programs have in common, without packing either's."""

import json
from collections.abc import Hashable, Mapping

import numpy as np

from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.format.packing import raw_bytes
from rocfuse.types.datatypes import Array

_SAMPLE = 64


def common_weights(
    ours: Manifest,
    our_arrays: Mapping[str, Array],
    theirs: Manifest,
    their_arrays: Mapping[str, Array],
) -> dict[str, str]:
    """For each of our buffers that is packed alike from equal arrays, the name of theirs."""
    numbering = _Numbering()
    own, other = numbering.of(ours, our_arrays), numbering.of(theirs, their_arrays)
    by_number = {other[name]: name for name in theirs.types("weight")}
    return {name: by_number[own[name]] for name in ours.types("weight") if own[name] in by_number}


class _Numbering:
    """Gives one number to all arrays and packing results that have the same contents."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._alike: dict[Hashable, list[Array]] = {}

    def of(self, manifest: Manifest, arrays: Mapping[str, Array]) -> dict[str, int]:
        numbers = {name: self._number(self._contents(array)) for name, array in arrays.items()}
        for step in manifest.packing:
            attributes = json.dumps(step.attributes, sort_keys=True, default=dict)
            inputs = (numbers[name] for name in step.inputs)
            numbers[step.result] = self._number((step.op, step.type, attributes, *inputs))
        return numbers

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _contents(self, array: Array) -> Hashable:
        """Comparing is several times as fast as hashing, and most arrays differ at once."""
        look = array.shape, array.dtype, array.flat[:_SAMPLE].tobytes()
        alike = self._alike.setdefault(look, [])
        for number, other in enumerate(alike):
            if np.array_equal(raw_bytes(array), raw_bytes(other)):
                return look, number
        alike.append(array)
        return look, len(alike) - 1
