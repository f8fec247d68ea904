"""Which initializers stay parameters, and which are baked into the program."""

from collections.abc import Iterable

import onnx

from rocfuse.datatypes import Array, DType, TensorType
from rocfuse.errors import Error
from rocfuse.frontends.onnx import folding
from rocfuse.frontends.onnx.loading import TensorReader, require_text
from rocfuse.frontends.onnx.tensors import Tensor
from rocfuse.traversal import bottom_up

Initializer = onnx.TensorProto | onnx.SparseTensorProto

_INDEX_TYPES = (DType.I64, DType.I32, DType.I1)
_MOST_BAKED_INDICES = 1024


class InputsMustBeConstant(Error):
    """The model would compile if the graph inputs `names` were initializers."""

    def __init__(self, message: str, where: str | None = None, names: Iterable[str] = ()) -> None:
        super().__init__(message, where)
        self.names = tuple(names)


def name_of(initializer: Initializer) -> str:
    dense = initializer.values if isinstance(initializer, onnx.SparseTensorProto) else initializer
    require_text(dense.name)
    return dense.name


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
            array = self.reader.read(initializer)
        except Error as error:
            raise Error(f"reads the initializer '{name}', which {error.message}") from None
        type = TensorType.of(array)
        if type.size > (_MOST_BAKED_INDICES if type.dtype in _INDEX_TYPES else 1):
            tensor = Tensor(type, name=name, weights=array)
        else:
            tensor = Tensor(type, array)
            self.baked[name] = array
        self._loaded[name] = initializer, tensor
        return tensor

    def evaluate(self, wanted: Tensor, role: str) -> Array:
        """A value that the compiler itself needs. The parameters that it comes from are baked."""
        if wanted.known is not None:
            return wanted.known
        sources = list(bottom_up([wanted], lambda x: x.operands))
        inputs = [x.name for x in sources if x.name and x.weights is None and x.known is None]
        if inputs:
            listed = ", ".join(f"'{name}'" for name in inputs)
            message = f"needs a constant for {role}, which depends on the graph input {listed}"
            raise InputsMustBeConstant(message, names=inputs)
        values: dict[Tensor, Array] = {}
        for x in sources:
            value = x.known
            if x.step is not None:
                value = folding.fold(x.step, [values[operand] for operand in x.operands])
            elif x.name is not None and x.weights is not None:
                value = self.baked[x.name] = x.weights
            if value is None:
                raise Error(f"needs a constant for {role}, which only a kernel can compute")
            values[x] = value
        return values[wanted]
