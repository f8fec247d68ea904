"""Which initializers stay parameters, and which are baked into the program."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx

from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.onnx.loading import TensorReader, require_text, type_of
from rocfuse.frontends.vocabulary.operations import cast, unpack
from rocfuse.frontends.vocabulary.tensors import Tensor, result_of
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up
from rocfuse.types.datatypes import Array, DType, TensorType
from rocfuse.types.extents.symbolic import NotFixed, symbols_in

Initializer = onnx.TensorProto | onnx.SparseTensorProto

_INDEX_TYPES = (DType.I64, DType.I32, DType.I1)
_MOST_BAKED_INDICES = 1024


class NotImportable(Error):
    def __init__(
        self, message: str, where: str | None = None, culprits: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message, where)
        self.culprits = dict(culprits or {})
        """The main graph's values that cannot be taken or computed, each with the reason."""


class InputsMustBeConstant(NotImportable):
    """The model would compile if the graph inputs `names` were initializers."""

    def __init__(self, message: str, where: str | None = None, names: Iterable[str] = ()) -> None:
        super().__init__(message, where)
        self.names = tuple(names)


class NotConstant(NotFixed):
    """A value that the compiler needs cannot be folded, though no graph input is to blame."""


def inputs_behind(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    """The graph inputs whose values they depend on."""
    behind = bottom_up(tensors, lambda x: [x.passed] if x.passed else x.operands)
    return {x.name: x for x in behind if x.name and x.weights is None and x.known is None}


def name_of(initializer: Initializer) -> str:
    dense = initializer.values if isinstance(initializer, onnx.SparseTensorProto) else initializer
    require_text(dense.name)
    return dense.name


def stored_in(graph: onnx.GraphProto) -> list[Initializer]:
    return [*graph.initializer, *graph.sparse_initializer]


def _is_fixed_mask(array: Array) -> bool:
    """Whether this shows every key, or is causal. Knowing that lets attention skip tiles."""
    dtype = DType.of(array.dtype)
    if array.ndim < 2 or array.size != array.shape[-2] * array.shape[-1]:
        return False
    matrix = array.reshape(array.shape[-2:])
    first, corner = matrix[0, 0], matrix[0, -1]
    # Two elements rule out a weight, which is then never read.
    if not (first if dtype.is_bool else dtype.is_float and first == 0 and float(corner) <= -9984):
        return False
    diagonal = int((matrix[0] == first).sum()) - 1
    shown = np.tri(*matrix.shape, diagonal, dtype=bool)
    return np.array_equal(matrix, np.where(shown, first, corner))


class Initializers:
    def __init__(self, reader: TensorReader) -> None:
        self.reader = reader
        self.baked: dict[str, Array] = {}
        """The initializers whose values the program depends on, by name."""
        self._loaded: dict[str, tuple[Initializer, Tensor]] = {}

    def tensor(self, initializer: Initializer) -> Tensor:
        # Sibling subgraphs may each have an initializer of the same name.
        name = name_of(initializer)
        while name in self._loaded:
            earlier, tensor = self._loaded[name]
            if earlier is initializer or earlier == initializer:
                return tensor
            name += "'"
        try:
            if isinstance(initializer, onnx.TensorProto):
                declared, array = type_of(initializer), self.reader.read_packed(initializer)
            else:
                array = self.reader.read(initializer)
                declared = TensorType.of(array)
                require(not declared.dtype.is_sub_byte, f"is a sparse tensor of {declared.dtype}")
        except Error as error:
            raise Error(f"reads the initializer '{name}', which {error.message}") from None
        type = TensorType.of(array)
        most_baked = _MOST_BAKED_INDICES if type.dtype in _INDEX_TYPES else 1
        if type.size > most_baked and not _is_fixed_mask(array):
            tensor = Tensor(type, name=name, weights=array)
        else:
            tensor = Tensor(type, array)
            self.baked[name] = array
        if declared.dtype.is_sub_byte:
            tensor = cast(unpack(tensor, declared.dtype.bits, declared.shape), declared.dtype)
        self._loaded[name] = initializer, tensor
        return tensor

    def evaluate(self, wanted: Tensor, role: str) -> Array:
        """A value that the compiler itself needs. The parameters that it comes from are baked."""
        if (known := self._folded(wanted, role).known) is None:
            raise _not_constant(wanted, role)
        return known

    def elements(self, wanted: Tensor, role: str) -> Array:
        """The same, where expressions over the symbols will do."""
        if (elements := self._folded(wanted, role).elements) is None:
            raise _not_constant(wanted, role)
        return elements

    def folded(self, wanted: Tensor) -> Tensor:
        """The same, with its elements known if no data decides them. Then it bakes parameters."""
        if wanted.elements is not None:
            return wanted
        baked = dict(self.baked)
        with suppress(InputsMustBeConstant):
            if (known := self._folded(wanted, "")).elements is not None:
                return known
        self.baked = baked
        return wanted

    def _folded(self, wanted: Tensor, role: str) -> Tensor:
        if wanted.elements is not None:
            return wanted
        sources = list(bottom_up([wanted], lambda x: x.operands))
        if inputs := inputs_behind([wanted]):
            listed = ", ".join(f"'{name}'" for name in inputs)
            message = f"needs a constant for {role}, which depends on the graph input {listed}"
            raise InputsMustBeConstant(message, names=inputs)
        values = {x: x for x in sources}
        for x in sources:
            if x.step is not None and x.elements is None:
                operands = [y and values[y] for y in x.step.inputs]
                values[x] = result_of(replace(x.step, inputs=operands))
            elif x.name is not None and x.weights is not None:
                self.baked[x.name] = x.weights
                values[x] = Tensor(x.type, x.weights)
        return values[wanted]


def _not_constant(wanted: Tensor, role: str) -> Error:
    extents: list[int] = []
    for x in bottom_up([wanted], lambda x: x.operands):
        extents += [*x.shape, *(() if x.expressions is None else x.expressions.flat)]
    symbols = symbols_in(*extents)
    why = f"depends on the symbol '{symbols[0].name}'" if symbols else "only a kernel can compute"
    return NotConstant(f"needs a constant for {role}, which {why}", symbols=symbols)
