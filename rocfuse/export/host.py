"""The host program as C: a function for the model and for each body, over tables of launches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from rocfuse.export.buffers import Buffers, located
from rocfuse.export.extents import Extents
from rocfuse.export.kernels import Kernels
from rocfuse.export.solving import Equations
from rocfuse.export.stages import FixedWork, Tables, TemplateWork
from rocfuse.export.state import length_rows, state_rows
from rocfuse.export.text import Source, braces, comment, designated, numbers, string
from rocfuse.export.weights import StoredWeights
from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.format.template import Formula, Port
from rocfuse.runtime.shapes.bodies import BodyPlan, ControlPlan
from rocfuse.runtime.shapes.planner import Planner
from rocfuse.runtime.shapes.solving import Binding
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Shape, TensorType
from rocfuse.types.extents.symbolic import symbols_in
from rocfuse.types.extents.values import substitute
from rocfuse.types.limits import MOST_AXES
from rocfuse.types.seeds import SEED
from rocfuse.types.state import FAILED

CONTROLS = {"if": "rocfuse_branch", "loop": "rocfuse_loop"}


class HostPrinter:
    def __init__(
        self, manifest: Manifest, planner: Planner, kernels: Kernels, weights: StoredWeights
    ) -> None:
        self._manifest, self._planner, self._weights = manifest, planner, weights
        self._source, self._extents = Source(), Extents(planner.symbols)
        buffers = Buffers(manifest, self._extents, weights.offsets)
        self._tables = tables = Tables(manifest, self._source, self._extents, buffers, kernels)
        self._template, self._fallback = (
            TemplateWork(tables, template, resolver) if template and resolver else None
            for template, resolver in zip((manifest.template, manifest.fallback), planner.resolvers)
        )
        self._work = self._template or FixedWork(tables)
        self._inputs = dict(sorted(planner.inputs.items(), key=lambda x: x[0] == SEED))
        self._equations = Equations(self._source, self._extents, self._inputs, self._work.number)

    def definitions(self, name: str, layout: str) -> list[str]:
        """All that the model's file has after its includes. `name` is the program's."""
        planner, tables, source = self._planner, self._tables, self._source
        for buffer in (*self._inputs, *planner.outputs, *planner.state.forms):
            self._work.number(buffer)
        values = {
            "layout": f"0x{layout}u",
            "arch": string(self._manifest.arch),
            "run": self._function(
                range(len(planner.readings)), {*planner.solver.steps}, "The model."
            ),
            **self._interface(),
            **self._equations.of_inputs(planner.solver, self._manifest.broadcasting),
            **self._state(),
            # Whatever comes before these adds to them.
            "expression": "expression",
            "expression_count": len(self._extents),
            "types": source.array("rf_type", "types", tables.buffers.type_rows()),
            "buffers": source.array("rf_buffer", "buffers", tables.buffers.rows),
            "kernels": source.array("rf_kernel", "kernels", tables.kernels.rows()),
            "checks": source.array("rf_check", "checks", tables.buffers.check_rows()),
            "fault_bytes": tables.buffers.fault_bytes,
            "reads_back": planner.reads_back,
            "most_launches": tables.most_launches,
            "most_arguments": tables.most_arguments,
            "most_reads": max(map(len, planner.readings)),
            "weight_bytes": self._weights.bytes,
            "weight_sums": braces(*(f"{x:#x}u" for x in self._weights.sums)),
            "identity": string(self._weights.identity),
        }
        return [
            "\n".join(tables.kernels.declarations()),
            self._extents.function(),
            *source.parts,
            f"const rocfuse_program {name} = {designated(values)};",
        ]

    def _interface(self) -> dict[str, object]:
        planner, source = self._planner, self._source
        sides = {"inputs": self._inputs, "outputs": planner.outputs, "states": planner.state.types}
        symbols = (
            braces(string(x.name), string(str(x)), x.least, x.typical, x.most)
            for x in planner.symbols.values()
        )
        return {
            **{k: source.array("rf_parameter", k, self._parameters(x)) for k, x in sides.items()},
            "has_seed": SEED in self._inputs,
            "symbols": source.array("rf_symbol", "symbols", symbols),
        }

    def _state(self) -> dict[str, object]:
        planner, source, number = self._planner, self._source, self._work.number
        lengths = length_rows(planner, self._extents, number)
        return {
            "state_forms": source.array("rf_state", "state_forms", state_rows(planner)),
            "lengths": source.array("rf_length", "lengths", lengths),
            "failed": number(FAILED) if FAILED in planner.state.buffers else "RF_NONE",
        }

    def _parameters(self, tensors: Mapping[str, TensorType]) -> Iterator[str]:
        given = self._planner.solver.steps.keys()
        for name, tensor in tensors.items():
            _require_rank(name, tensor.shape)
            early = (n if given >= _names_in(n) else -1 for n in tensor.shape)
            yield braces(string(name), string(spelled(tensor.shape)), self._extents.list(early))

    def _function(self, stages: range, known: set[str], title: str) -> str:
        """Define the function that runs these stages, and return its name."""
        calls = list(self._calls(stages, known))
        name = f"run_stage_{stages.start}_on"
        lines = [*(f"  RF_TRY({call});" for call in calls[:-1]), f"  return {calls[-1]};", "}"]
        head = f"static rocfuse_status {name}(rocfuse_session *session) {{"
        self._source.parts.append("\n".join([comment(title), head, *lines]))
        return name

    def _calls(self, stages: range, known: set[str]) -> Iterator[str]:
        """The interpreter's steps. `known` has the symbols with values, and gains the others."""
        planner, following = self._planner, stages.start
        conditions = list(planner.conditions[following])

        def call(function: str, type: str, stem: str, value: str) -> str:
            return f"{function}(session, &{self._source.constant(type, stem, value)})"

        def checks() -> Iterator[str]:
            if ready := [x for x in conditions if known >= _names_in(x)]:
                conditions[:] = (x for x in conditions if x not in ready)
                yield call(
                    "rocfuse_require",
                    "rf_conditions",
                    "required",
                    self._equations.conditions(ready),
                )

        yield from checks()
        while (number := following) < stages.stop:
            yield f"rocfuse_launch(session, &{self._stage(number)})"
            if readings := planner.readings[number]:
                rows = (self._equations.reading(x, self._work.number(x.buffer)) for x in readings)
                listed = self._source.array("rf_reading", "readings", rows)
                yield call("rocfuse_read_back", "rf_readings", "read_back", listed)
                known |= _names_in(*(x.extent for x in readings))
                yield from checks()
            following += 1
            for control in planner.controls[number]:
                yield f"{CONTROLS[control.form.kind]}(session, &{self._control(control, known)})"
                known |= control.exit.symbols
                yield from checks()
                following = control.bodies[-1].stages.stop

    def _stage(self, number: int) -> str:
        planner, work = self._planner, self._work.work(number)
        fallback = self._fallback.work(number) if self._fallback else work
        resolver = planner.resolvers[0]
        plan = resolver.stretches[range(number, number + 1)] if resolver else planner.typical
        symbols = (self._extents.symbol_numbers[x] for x in planner.symbols_of(number))
        values = {
            "work": work,
            "fallback": "NULL" if fallback == work else fallback,
            "symbols": numbers(symbols),
            "given": numbers(map(self._work.number, plan.given)),
            "fresh": numbers(map(self._work.number, plan.fresh)),
        }
        return self._source.record("rf_stage", "stage", values)

    def _control(self, control: ControlPlan, known: set[str]) -> str:
        form, bodies = control.form, [self._body(body, known) for body in control.bodies]
        new = (x.step.symbol for _, x in control.exit.readings if x.step)
        least = {symbol.name: symbol.least for symbol in new}
        stacked = form.results[form.carried :] if form.kind == "loop" else ()
        no_rows = [(x, (0, *(substitute(n, least) for n in self._shape(x)[1:]))) for x in stacked]
        values = {
            "count": self._extents.of(self._expression(form.count)),
            "bodies": self._source.array("rf_body", "bodies", bodies),
            "results": self._ports(form.results),
            "exit": self._binding(control.exit, (), form.results),
            "carried": form.carried,
            "is_conditional": form.conditional,
            "no_rows": self._shaped_ports(no_rows),
            "where": string(located(form.where)),
        }
        return self._source.record(
            "rf_control", "loop" if form.kind == "loop" else "branch", values
        )

    def _body(self, body: BodyPlan, known: set[str]) -> str:
        form = body.form
        passed = [self._expression(outer) for outer, _ in form.extents]
        return braces(
            self._function(body.stages, known | body.entry.symbols, f"The body {form.name}."),
            self._binding(body.entry, passed, form.arguments),
            *map(self._ports, (form.operands, form.arguments, form.results)),
        )

    def _binding(self, binding: Binding, passed: Sequence[int], ports: Sequence[Port]) -> str:
        """A binding numbers the extents that are passed, and then the axes of the ports."""
        sources: list[tuple[int | str, int, int]] = [("RF_PASSED", 0, x) for x in passed]
        sources += [(n, axis, 0) for n, x in enumerate(ports) for axis in range(len(x.shape))]
        rows = (self._equations.reading(x, *sources[number]) for number, x in binding.readings)
        return self._source.array("rf_reading", "readings", rows)

    def _ports(self, ports: Iterable[Port]) -> str:
        return self._shaped_ports((port, self._shape(port)) for port in ports)

    def _shaped_ports(self, ports: Iterable[tuple[Port, Shape]]) -> str:
        rows = (braces(self._work.number(x.buffer), self._extents.list(n)) for x, n in ports)
        return self._source.array("rf_port", "ports", rows)

    def _shape(self, port: Port) -> Shape:
        _require_rank(port.buffer, port.shape)
        return tuple(map(self._expression, port.shape))

    def _expression(self, formula: Formula) -> int:
        assert self._template is not None
        return self._template.expression(formula)


def spelled(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


def _names_in(*extents: int) -> set[str]:
    return {symbol.name for symbol in symbols_in(*extents)}


def _require_rank(name: str, shape: Sequence[object]) -> None:
    if len(shape) > MOST_AXES:
        raise Error(f"cannot export {name!r}: it has more than {MOST_AXES} axes")
