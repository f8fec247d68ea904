"""Turns constant and packed values into a Program's parameters, literals and packing steps."""

from collections import Counter
from collections.abc import Iterable

from rocfuse import mlir
from rocfuse.dialects import constants, dispatch, table
from rocfuse.dialects.definition import Op
from rocfuse.frontends.model import Model
from rocfuse.mlir import ir
from rocfuse.passes.rewrites import replay
from rocfuse.runtime.format.manifest import Baked, PackingStep
from rocfuse.runtime.weights import Owned, fingerprint
from rocfuse.support.traversal import bottom_up
from rocfuse.types.datatypes import TensorType


class WeightTable:
    """Names `values`, each constant or packed, and collects what makes them at load time.

    `names` gives each value's buffer name, which is never in `reserved`. A parameter's name is its
    `source_name`; if that is reserved, its buffer is a packing step that renames it. No array is
    copied: each is a view that keeps its MLIR context or the model's bytes alive.
    """

    def __init__(
        self, values: Iterable[ir.Value], model: Model | None = None, reserved: Iterable[str] = ()
    ) -> None:
        self.parameters = Owned()
        self.literals = Owned()
        self.steps: list[PackingStep] = []
        self._read_file = model.read if model and model.path else None
        self._reserved = frozenset(reserved)
        self._views: dict[ir.Value, Op] = {}
        self._names: dict[ir.Value, str] = {}
        self._files: dict[tuple[str, int, TensorType], str] = {}
        self._packed: dict[str, str] = {}
        self._suffixes: Counter[str] = Counter()

        wanted = list(dict.fromkeys(values))
        order = list(bottom_up(wanted, self._sources))
        # The model chose its parameters' names, so invented ones must keep out of their way.
        self._taken = {*self._reserved, *filter(None, map(_source_name, order))}
        for value in order:
            self._names[value] = self._pack(value) if value in self._views else self._read(value)
        self.names = {value: self._buffer(value) for value in wanted}

    @property
    def parameter_types(self) -> dict[str, TensorType]:
        return {name: TensorType.of(array) for name, array in self.parameters.items()}

    def _sources(self, value: ir.Value) -> list[ir.Value]:
        if constants.constant_op(value) is not None:
            return []
        operation = mlir.defining_op(value)
        if operation is None or not replay.can_replay(op := table.view(operation)):
            raise mlir.error_at(value.location, "the value cannot be computed when weights load")
        self._views[value] = op
        return replay.replayed_inputs(op)

    def _pack(self, value: ir.Value) -> str:
        op = self._views[value]
        inputs = [self._names[x] for x in replay.replayed_inputs(op)]
        # The branches of a model may each pack the same weight in the same way.
        if (key := repr(replay.steps(op, inputs, "", scratch=""))) in self._packed:
            return self._packed[key]
        name = self._packed[key] = self._fresh(f"{inputs[0].partition('@')[0]}@packed")
        self.steps += replay.steps(op, inputs, name, scratch=self._fresh(f"{name}.part"))
        return name

    def _read(self, value: ir.Value) -> str:
        operation: ir.Operation = constants.constant_op(value)
        array = constants.read(operation, self._read_file)
        name = _source_name(value) or self._name_in_file(operation)
        if name is None:
            name = self._fresh("literal")
            self.literals[name] = array
            return name
        first = TensorType.of(self.parameters.setdefault(name, array))
        if first != TensorType.of(array):
            raise mlir.error_at(
                operation.location, f"weight '{name}' is both a {first} and a {value.type}"
            )
        earlier = self.parameters[name]
        is_same = earlier.__array_interface__ == array.__array_interface__
        if not is_same and fingerprint(earlier) != fingerprint(array):
            raise mlir.error_at(operation.location, f"weight '{name}' has two different values")
        return name

    def _name_in_file(self, operation: ir.Operation) -> str | None:
        attributes = operation.attributes
        if "value" in attributes:
            return None
        file, offset = attributes["location"].value, attributes["offset"].value
        key = (file, offset, mlir.type_of(operation.result))
        if key not in self._files:
            hint = attributes["symbol_name_hint"] if "symbol_name_hint" in attributes else None  # noqa: SIM401
            hinted = hint.value if isinstance(hint, ir.StringAttr) else ""
            self._files[key] = self._fresh(hinted or f"{file}+{offset}")
        return self._files[key]

    def _buffer(self, value: ir.Value) -> str:
        name = self._names[value]
        if name not in self._reserved:
            return name
        alias = self._fresh(f"{name}@weight")
        self.steps.append(PackingStep(alias, "reshape", (name,), mlir.type_of(value)))
        return alias

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._suffixes[stem] += 1
            name = f"{stem}.{self._suffixes[stem]}"
        self._taken.add(name)
        return name


def baked_weights(module: ir.Operation) -> dict[str, Baked]:
    """The named weights that the importer used up, and those that are copied into kernels."""
    arrays = constants.baked_values(module)
    for kernel in dispatch.kernels_in(module):
        for op in mlir.ops_in(mlir.body_of(kernel)):
            name = constants.parameter_name(op) if op.name in constants.CONSTANT_OPS else None
            if name is not None and (array := constants.inline_value(op.result)) is not None:
                arrays[name] = array
    return {name: fingerprint(array) for name, array in arrays.items()}


def _source_name(value: ir.Value) -> str | None:
    operation = constants.constant_op(value)
    return None if operation is None else constants.parameter_name(operation)
