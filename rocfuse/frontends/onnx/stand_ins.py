"""Tensors that stand in for the results of a node that failed, so that later rules can still run.

A stand-in has the type that ONNX infers or that the model declares. An extent that neither gives
is a guess. A complaint that a stand-in may have caused is not reported.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import onnx

from rocfuse.frontends.onnx import schemas
from rocfuse.frontends.onnx.initializers import InputsMustBeConstant, NotConstant
from rocfuse.frontends.onnx.loading import dtype_of
from rocfuse.frontends.onnx.node import Value
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.support import isolation
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import Symbolic, of

_GUESS = Symbol("?", 32, 32, 64)
"""All guesses agree, and are of a size that few ops refuse."""
_MOST_INFERENCES = 256
"""Each takes a process, since ONNX's inference can crash on a node that is not valid."""


@dataclass(frozen=True, eq=False)
class Blocked:
    """A value that depends on a node that has been reported."""

    stand_in: Callable[[], Value | None] = lambda: None
    """It is made only if another node reads it."""
    follows_guess: bool = False


Slot = Value | Blocked | None
"""None stands for an optional input that was left out."""


def blocked(slots: Iterable[Slot], doubts: Sequence[Blocked]) -> list[Slot]:
    """Mark `slots` as computed from the stand-ins of `doubts`, if there are any."""
    follows_guess = _is_guessed(doubts)

    def marked(value: Value) -> Blocked:
        return Blocked(lambda: value, follows_guess)

    return [marked(x) if doubts and isinstance(x, Tensor | tuple) else x for x in slots]


def unblocked(slots: Sequence[Slot]) -> list[Value | None] | None:
    """The slots with stand-ins for those that are blocked, or None if one has no stand-in."""
    values = [x.stand_in() if isinstance(x, Blocked) else x for x in slots]
    return values if values.count(None) == slots.count(None) else None


def is_genuine(error: Error, doubts: Sequence[Blocked]) -> bool:
    """Whether a rule would fail so with the real values in place of these stand-ins."""
    if isinstance(error, InputsMustBeConstant) or not doubts:
        return True
    return not _is_guessed(doubts) and not isinstance(error, NotConstant)


def _is_guessed(slots: Iterable[Slot]) -> bool:
    doubts = [x for x in slots if isinstance(x, Blocked)]
    tensors = tensors_in(x.stand_in() for x in doubts)
    return any(x.follows_guess for x in doubts) or any(_GUESS in x.type.symbols for x in tensors)


class StandIns:
    def __init__(self) -> None:
        self._inferences = 0

    def results(
        self,
        node: onnx.NodeProto,
        inputs: Sequence[Slot],
        declared: Mapping[str, onnx.TypeProto],
        opsets: Mapping[str, int],
    ) -> list[Blocked]:
        """What takes the place of each result of `node`."""
        values = unblocked(inputs)
        tensors = tensors_in(values or ())
        if values is not None and all(x.elements is not None for x in tensors):
            return [Blocked() for _ in node.output]  # it might have been folded to any value
        follows_guess = _is_guessed(inputs)
        extents = {str(n): n for x in tensors for n in x.shape if isinstance(n, Symbolic)}
        inferred = cache(lambda: {} if values is None else self._inferred(node, values, opsets))

        def stand_in(name: str) -> Tensor | None:
            found = (x for x in (inferred().get(name), declared.get(name)) if x is not None)
            return next(filter(None, (_tensor(x, extents) for x in found)), None)

        return [Blocked(cache(partial(stand_in, name)), follows_guess) for name in node.output]

    def _inferred(
        self, node: onnx.NodeProto, values: Sequence[Value | None], opsets: Mapping[str, int]
    ) -> dict[str, onnx.TypeProto]:
        domain = schemas.domain_of(node.domain)
        self._inferences += 1
        if self._inferences > _MOST_INFERENCES or not onnx.defs.has(node.op_type, domain):
            return {}
        given = ((name, x) for name, x in zip(node.input, values) if isinstance(x, Tensor))
        types = tuple((name, schemas.type_of(x).SerializeToString()) for name, x in given)
        return _infer_apart(node.SerializeToString(), types, opsets.get(domain, 1))


def _tensor(declared: onnx.TypeProto, extents: Mapping[str, int]) -> Tensor | None:
    if not declared.tensor_type.HasField("shape"):
        return None
    shape = tuple(
        d.dim_value if d.HasField("dim_value") else extents.get(d.dim_param, of(_GUESS))
        for d in declared.tensor_type.shape.dim
    )
    try:
        return Tensor(TensorType(shape, dtype_of(declared.tensor_type.elem_type)))
    except Error:
        return None


def tensors_in(values: Iterable[Slot]) -> list[Tensor]:
    parts = (value if isinstance(value, tuple) else [value] for value in values)
    return [x for part in parts for x in part if isinstance(x, Tensor)]


_Types = tuple[tuple[str, bytes], ...]


@lru_cache(maxsize=_MOST_INFERENCES)
def _infer_apart(node: bytes, types: _Types, opset: int) -> dict[str, onnx.TypeProto]:
    """The answers are kept, as the import starts again with each assumption."""
    try:
        graph = onnx.GraphProto.FromString(isolation.attempt(partial(_infer, node, types, opset)))
    except Error:
        return {}
    return {info.name: info.type for info in graph.output}


def _infer(serialised: bytes, types: _Types, opset: int) -> bytes:
    node = onnx.NodeProto.FromString(serialised)
    schema = onnx.defs.get_schema(node.op_type, opset, schemas.domain_of(node.domain))
    inputs = {name: onnx.TypeProto.FromString(x) for name, x in types}
    results = onnx.shape_inference.infer_node_outputs(schema, node, inputs).items()
    infos = (onnx.helper.make_value_info(name, type) for name, type in results)
    return bytes(onnx.GraphProto(output=infos).SerializeToString())
