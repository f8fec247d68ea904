"""A host program's IR in the form that a Program saves."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, starmap

from rocfuse import mlir
from rocfuse.dialects import control, dispatch, host, state
from rocfuse.dialects.conditions import conditions_of
from rocfuse.dialects.interface import fresh, graph_inputs, graph_outputs
from rocfuse.mlir import ir
from rocfuse.runtime.format.manifest import Buffer, Check, Role, StateForm
from rocfuse.runtime.format.template import (
    Body,
    Control,
    Dispatch,
    LaunchVariant,
    Port,
    ReadBack,
    Stage,
    Template,
    TypeForm,
    formula,
)
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.extremes import at_most
from rocfuse.types.extents.symbolic import of, symbols_in


def interface_of(function: ir.Operation) -> tuple[dict[str, ir.Value], dict[str, ir.Value]]:
    """The inputs and the outputs, by name."""
    return graph_inputs(function), graph_outputs(function)


def values_read(function: ir.Operation) -> Iterator[ir.Value]:
    """All that its launches, read-backs and bodies are passed, in order."""
    for op in mlir.ops_within(function):
        if op.name == host.LAUNCH or op.name in host.DEFINES_SYMBOLS:
            yield from map(host.storage_of, op.operands)


class HostProgram:
    """Names the buffers of a function that `--plan-buffers` has seen, and lists its steps."""

    def __init__(
        self, functions: Sequence[ir.Operation], weights: Mapping[ir.Value, str], taken: set[str]
    ) -> None:
        """`functions` are the model's own, and then the branches and loop bodies inside it.

        `taken` has the names of the inputs, outputs and weights. It gains those made here.
        """
        inputs, outputs = interface_of(functions[0])
        self._functions = {dispatch.symbol(x): x for x in functions}
        self._ops = [op for x in functions for op in mlir.own_ops(x)]
        self._taken = taken
        self._names = {host.storage_of(x): name for name, x in (outputs | inputs).items()}
        self._names.update(weights)
        self._types = {name: mlir.type_of(x) for name, x in (inputs | outputs).items()}
        self._interface = list(self._types.values())
        self._flags = fresh("%flags", taken)
        declared = state.declared_in(functions[0])
        kept = {name: x for name, x in inputs.items() if x in declared}
        self.state = tuple(
            _state_form(n, **declared[x]) for n, x in kept.items() if declared[x]["output"]
        )
        self._lengths = symbols_in(*(fields["length"] for fields in declared.values()))
        named: dict[Role, Mapping[str, ir.Value]] = {
            "input": inputs,
            "output": outputs,
            "weight": {name: value for value, name in weights.items()},
        }
        self.buffers = {
            name: Buffer(name, "state" if name in kept else role, mlir.type_of(value).typical)
            for role, values in named.items()
            for name, value in values.items()
        }
        """Every buffer but the flags and those in the workspace."""
        self.checks: dict[str, tuple[Check, ...]] = {}
        self._dispatches: list[tuple[Dispatch, Dispatch]] = []
        self._read_extents: list[int] = [*map(of, self._lengths)]
        self._stages = tuple(self._stages_of(functions[0]))
        dispatches = self._dispatches
        self.template = self._template([own for own, _ in dispatches])
        has_fallback = any(own != other for own, other in dispatches)
        self.fallback = self._template([x for _, x in dispatches]) if has_fallback else None
        """The same work without cooperative launches."""

    def _stages_of(self, function: ir.Operation) -> list[Stage]:
        """Each stage is followed by those of the bodies that it calls."""
        stages: list[Stage] = []
        for op in mlir.own_ops(function):
            if op.name == host.STAGE:
                self._dispatches += map(self._dispatch, selects := mlir.own_ops(op))
                last = len(stages)
                stages.append(Stage(len(selects)))
            elif op.name == host.READ_BACK:
                stages[last] = replace(
                    stages[last], reads=(*stages[last].reads, self._read_back(op))
                )
            elif control.is_control(op):
                controls = (*stages[last].controls, self._control(op, stages))
                stages[last] = replace(stages[last], controls=controls)
        self._read_extents += (slacks := conditions_of(function))
        stages[0] = replace(stages[0], conditions=tuple(map(formula, slacks)))
        return stages

    def _control(self, op: ir.Operation, stages: list[Stage]) -> Control:
        """This adds the stages of its bodies to `stages`."""
        bodies = []
        for call in control.calls_of(op):
            function = self._functions[call.body]
            arguments, results = (self._ports(side.values()) for side in interface_of(function))
            own = control.extents_of(function)
            self._read_extents += own
            stages += (inner := self._stages_of(function))
            extents = tuple(zip(map(formula, call.extents), map(formula, own)))
            operands = self._ports(call.operands)
            bodies.append(Body(call.body, len(inner), extents, operands, arguments, results))
        settings, where = control.settings_of(op), mlir.place(op.location, mlir.portable) or ""
        parts = tuple(bodies), self._ports(op.results), where
        if op.name == control.IF:
            return Control("if", formula(settings["condition"]), *parts)
        count, is_conditional = settings["carried"], bool(settings["conditional"])
        return Control("loop", formula(settings["trips"]), *parts, count, is_conditional)

    def _ports(self, values: Iterable[ir.Value]) -> tuple[Port, ...]:
        ports = []
        for value in values:
            self._read_extents += (shape := mlir.type_of(value).shape)
            ports.append(Port(self._name(host.storage_of(value)), tuple(map(formula, shape))))
        return tuple(ports)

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
        types = {name: self._type_form(x) for name, x in kept.items()}
        symbols = _symbols([*(n for x in self._interface for n in x.shape), *self._read_extents])
        return Template(symbols, types, self._flags, tuple(dispatches), above, self._stages)

    def _type_form(self, tensor: TensorType) -> TypeForm:
        room = at_most(tensor.size, {symbol.name for symbol in self._lengths})
        return replace(TypeForm.of(tensor), room=None if room == tensor.size else formula(room))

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
            source = mlir.defining_op(value)
            if source is None or source.name != host.BUFFER or _role(source) == "carried":
                self.buffers[name] = Buffer(name, "carried", self._types[name].typical)
        return self._names[value]


def _state_form(name: str, output: str, axis: int, length: int, growth: int) -> StateForm:
    symbol = next((x.name for x in symbols_in(length)), None)
    return StateForm(name, output, symbol, axis, formula(growth))


def _role(buffer: ir.Operation) -> str:
    return str(buffer.attributes[host.ROLE].value)


def _symbols(extents: Sequence[int]) -> tuple[Symbol, ...]:
    symbols = symbols_in(*extents)
    for one, other in pairwise(symbols):
        if one.name == other.name:
            raise Error(f"symbol {one.name!r} has two ranges: {one.key} and {other.key}")
    return tuple(symbols)
