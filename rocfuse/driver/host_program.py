"""A host program's IR in the form that a Program saves."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, starmap

from rocfuse import mlir
from rocfuse.dialects import dispatch, host
from rocfuse.dialects.interface import fresh, graph_inputs, names_in
from rocfuse.mlir import ir
from rocfuse.runtime.format.manifest import Buffer, Check, Role
from rocfuse.runtime.format.template import (
    Dispatch,
    LaunchVariant,
    ReadBack,
    Stage,
    Template,
    TypeForm,
    formula,
)
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import symbols_in


def interface_of(function: ir.Operation) -> tuple[dict[str, ir.Value], dict[str, ir.Value]]:
    """The inputs and the outputs, by name."""
    inputs, results = graph_inputs(function), mlir.ops_in(mlir.body_of(function))[-1].operands
    names = names_in(function, "res_attrs", [*range(len(results))], "output", set(inputs))
    return inputs, dict(zip(names, results))


def values_read(function: ir.Operation) -> Iterator[ir.Value]:
    """All that its launches and read-backs are passed, in order."""
    for op in mlir.ops_within(function):
        if op.name == host.LAUNCH or op.name in host.DEFINES_SYMBOLS:
            yield from op.operands


class HostProgram:
    """Names the buffers of a function that `--plan-buffers` has seen, and lists its steps."""

    def __init__(
        self, function: ir.Operation, weights: Mapping[ir.Value, str], taken: set[str]
    ) -> None:
        """`taken` has the names of the inputs, outputs and weights. It gains those made here."""
        inputs, outputs = interface_of(function)
        self._ops, self._taken = mlir.ops_in(mlir.body_of(function)), taken
        self._names = {host.storage_of(x): name for name, x in (outputs | inputs).items()}
        self._names.update(weights)
        self._types = {name: mlir.type_of(x) for name, x in (inputs | outputs).items()}
        self._interface = list(self._types.values())
        self._flags = fresh("%flags", taken)
        named: dict[Role, Mapping[str, ir.Value]] = {
            "input": inputs,
            "output": outputs,
            "weight": {name: value for value, name in weights.items()},
        }
        self.buffers = {
            name: Buffer(name, role, mlir.type_of(value).typical)
            for role, values in named.items()
            for name, value in values.items()
        }
        """Every buffer but the flags and those in the workspace."""
        self.checks: dict[str, tuple[Check, ...]] = {}
        dispatches: list[tuple[Dispatch, Dispatch]] = []
        stages: list[tuple[int, list[ReadBack]]] = []
        self._read_extents: list[int] = []
        for op in self._ops:
            if op.name == host.STAGE:
                dispatches += map(self._dispatch, selects := mlir.own_ops(op))
                stages.append((len(selects), []))
            elif op.name == host.READ_BACK:
                stages[-1][1].append(self._read_back(op))
        self._stages = tuple(Stage(count, tuple(reads)) for count, reads in stages)
        self.template = self._template([own for own, _ in dispatches])
        has_fallback = any(own != other for own, other in dispatches)
        self.fallback = self._template([x for _, x in dispatches]) if has_fallback else None
        """The same work without cooperative launches."""

    def _template(self, dispatches: Sequence[Dispatch]) -> Template:
        """A buffer that only the other form uses is left out of the workspace."""
        used = {name for x in dispatches for name in x.buffers()}
        rests_on: dict[ir.Value, tuple[str, ...]] = {}
        above = {}
        for op in (x for x in self._ops if x.name == host.BUFFER and _role(x) == "workspace"):
            beneath = tuple(dict.fromkeys(name for x in op.operands for name in rests_on[x]))
            rests_on[op.result] = beneath
            if (name := self._name(op.result)) in used:
                above[name], rests_on[op.result] = beneath, (name,)
        kept = {name: x for name, x in self._types.items() if name in above or name in self.buffers}
        types = {name: TypeForm.of(x) for name, x in kept.items()}
        symbols = _symbols([*(n for x in self._interface for n in x.shape), *self._read_extents])
        return Template(symbols, types, self._flags, tuple(dispatches), above, self._stages)

    def _dispatch(self, select: ir.Operation) -> tuple[Dispatch, Dispatch]:
        """As it is meant to run, and with each fallback in the place of its variant."""
        faults = None
        if checks := tuple(starmap(Check, dispatch.checks_of(select))):
            faults = fresh(f"%faults{len(self.checks)}", self._taken)
            self.checks[faults] = checks
            self.buffers[faults] = Buffer(faults, "faults", TensorType((len(checks),), DType.I64))
        own: list[LaunchVariant] = []
        other: list[LaunchVariant] = []
        for op in mlir.own_ops(select):
            body = mlir.own_ops(op)
            launches = tuple(host.launch_form_of(x, self._name, faults) for x in body)
            variant = LaunchVariant(host.read_formulas(op.attributes.get("guard")), launches)
            if host.FALLBACK in op.attributes:
                other[-1] = variant
            else:
                own.append(variant)
                other.append(variant)
        results = tuple(map(self._name, select.operands))
        return Dispatch(results, tuple(own)), Dispatch(results, tuple(other))

    def _read_back(self, op: ir.Operation) -> ReadBack:
        extent, what = host.reading_of(op)
        self._read_extents.append(extent)
        where = mlir.place(op.location, mlir.portable) or ""
        return ReadBack(self._name(op.operands[0]), formula(extent), what, where)

    def _name(self, value: ir.Value) -> str:
        if value not in self._names:
            name = fresh(f"%{len(self._types) - len(self._interface)}", self._taken)
            self._names[value], self._types[name] = name, mlir.type_of(value)
            if _role(value.owner.operation) == "carried":
                self.buffers[name] = Buffer(name, "carried", self._types[name].typical)
        return self._names[value]


def _role(buffer: ir.Operation) -> str:
    return str(buffer.attributes[host.ROLE].value)


def _symbols(extents: Sequence[int]) -> tuple[Symbol, ...]:
    symbols = symbols_in(*extents)
    for one, other in pairwise(symbols):
        if one.name == other.name:
            raise Error(f"symbol {one.name!r} has two ranges: {one.key} and {other.key}")
    return tuple(symbols)
