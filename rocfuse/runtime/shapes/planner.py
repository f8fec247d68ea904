"""The launches of each stage at each set of shapes that it is run at: made once, and kept."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from rocfuse.runtime.arguments import Tensors, listed
from rocfuse.runtime.faults import ShapeError
from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.format.template import Formula, Template
from rocfuse.runtime.shapes.bodies import ControlPlan, plan_control
from rocfuse.runtime.shapes.broadcasting import Download, broadcast_inputs
from rocfuse.runtime.shapes.resolving import LaunchList, Resolver
from rocfuse.runtime.shapes.solving import Reading, Solver, outside
from rocfuse.runtime.shapes.state import Limit, StateLayout
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Shape, TensorType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import of, symbols_in
from rocfuse.types.seeds import without_seed

MAX_PLANS = 256
"""How many are kept for each stage."""


class Planner:
    """Plans hold nothing of a GPU's, so any thread may ask for one, or drop one, at any time."""

    def __init__(self, manifest: Manifest) -> None:
        """`manifest` must have passed `validate`."""
        self.typical = LaunchList.of(manifest)
        """All the stages at the symbols' typical values."""
        self.inputs, self.outputs = self.typical.inputs, self.typical.outputs
        self._broadcasting = manifest.broadcasting
        self.symbols: Mapping[str, Symbol] = {}
        self.solver = Solver((), {})
        self.readings: list[list[Reading]] = [[]]
        """For each stage, the read-backs that end it."""
        self.controls: list[list[ControlPlan]] = [[]]
        """For each stage, the branches and loops that follow its read-backs."""
        self.conditions: list[list[int]] = [[]]
        """For each stage that starts a function, the conditions that `solve` does not check."""
        resolvers = [x and _resolver(manifest, x) for x in (manifest.template, manifest.fallback)]
        self.resolvers = [x or None for x in resolvers]
        """That of the template and that of the fallback, or None for one that is absent."""
        symbols = _symbols_by_stage([x for x in resolvers if x]) if any(resolvers) else {}
        self._plans, self._fallback = (_Plans(x, symbols) if x else None for x in resolvers)
        self.solved_state: Mapping[str, TensorType] = {}
        """The state whose shapes `solve` needs, beside those of the inputs."""
        if (template := manifest.template) is None or self._plans is None:
            self.state = StateLayout(manifest, {}, _plain)
            return
        formulas = self._plans.resolver.formulas
        self.symbols, self._types = formulas.symbols, template.types
        self.inputs, self.outputs = (
            {name: formulas.type(template.types[name]) for name in side}
            for side in (self.inputs, self.outputs)
        )
        self.state = StateLayout(manifest, self.symbols, formulas.expression)
        self.solved_state = self.state.to_solve_with(self.inputs)
        solved = {**self.solved_state, **self.inputs}
        self._open_inputs = [name for name, tensor in solved.items() if tensor.symbols]
        solver = self.solver = Solver(self._read_in_order(template, self._plans, solved), solved)
        self._any_lengths = [self._lengths_ignored_by(n) for n in range(len(template.stages))]
        self.conditions = [list(map(formulas.expression, x.conditions)) for x in template.stages]
        self.conditions[0] = solver.take_conditions(self.conditions[0])
        self._solve = lru_cache(MAX_PLANS)(lambda shapes: solver.solve(dict(shapes)))
        self.typical = self.at({})
        found = self.typical.manifest
        if (_types(found), found.launches) != (_types(manifest), manifest.launches):
            raise Error("invalid program: its launches are not its template's typical ones")

    def _lengths_ignored_by(self, stage: int) -> dict[str, int]:
        """A value for each length that the stage does not depend on, so that one plan serves."""
        resolvers = [x for x in self.resolvers if x and self.state.caches]
        formulas = ((r, x) for r in resolvers for x in {*r.deciding(range(stage, stage + 1))})
        used = {x.name for x in symbols_in(*(r.formulas.expression(x) for r, x in formulas))}
        return {name: self.symbols[name].typical for name in self.state.caches if name not in used}

    def _read_in_order(
        self, template: Template, plans: "_Plans", solved: Mapping[str, TensorType]
    ) -> list[Symbol]:
        """Make the readings and controls, and return the symbols that the inputs have to give."""
        expression = plans.resolver.formulas.expression
        found = [x.extent for stage in template.stages for x in stage.reads]
        found += (x for control in template.controls for x in control.formulas())
        read = symbols_in(*map(expression, {*found}))
        shown = symbols_in(*(n for tensor in solved.values() for n in tensor.shape))
        given = [x for x in template.symbols if x in shown or x not in read]
        self.readings, self.controls = [[] for _ in template.stages], [[] for _ in template.stages]

        def walk(numbers: range, known: set[str]) -> None:
            following = numbers.start
            while (number := following) < numbers.stop:
                for name in sorted({*plans.symbols[range(number, number + 1)]} - known):
                    raise Error(f"invalid program: stage {number} needs {name!r} before it is read")
                for x in template.stages[number].reads:
                    self.readings[number].append(Reading(x, expression(x.extent), known))
                    known |= {symbol.name for symbol in symbols_in(expression(x.extent))}
                following += 1
                for control in template.stages[number].controls:
                    plan = plan_control(control, following, known, expression, walk)
                    self.controls[number].append(plan)
                    known |= plan.exit.symbols
                    following = plan.bodies[-1].stages.stop

        walk(range(len(template.stages)), {x.name for x in given})
        return given

    @property
    def reads_back(self) -> bool:
        """Whether the host waits for the GPU in the course of a run."""
        return any(self.readings) or any(x.form.conditional for own in self.controls for x in own)

    @property
    def has_stages(self) -> bool:
        """Whether it reads back, branches or loops, so that only a run can list its launches."""
        return len(self.readings) > 1 or any(self.readings)

    def type_of(self, buffer: str, values: Mapping[str, int]) -> TensorType:
        """The type of a buffer that is passed to a body, or that comes from one."""
        assert self._plans is not None
        if (form := self._types.get(buffer)) is None:
            return self.typical.manifest.buffers[buffer].type
        try:
            return self._plans.resolver.formulas.at(values).type(form)
        except KeyError as name:
            raise Error(f"invalid program: {buffer!r} needs {name} before it is read") from None

    def evaluate(self, formulas: Iterable[Formula], values: Mapping[str, int]) -> Shape:
        assert self._plans is not None
        return tuple(map(self._plans.resolver.formulas.at(values).__getitem__, formulas))

    def solve(self, shapes: Mapping[str, Shape]) -> Mapping[str, int]:
        """The values that the inputs' shapes give. Their fixed extents must be right."""
        if self._plans is None:
            return {}
        return self._solve(tuple([(name, shapes[name]) for name in self._open_inputs]))

    def stage(self, number: int, values: Mapping[str, int]) -> LaunchList:
        if self._plans is None:
            return self.typical
        if lengths := self._any_lengths[number]:
            values = {**values, **lengths}
        return self._plans.at(range(number, number + 1), values)

    def limits(self, values: Mapping[str, int]) -> list[Limit]:
        """The lengths at which a run of one stage on the same inputs has the same launches."""
        if not self.state.caches:
            return []
        shown = symbols_in(*(n for tensor in self.inputs.values() for n in tensor.shape))
        free = self._any_lengths[0].keys() - {symbol.name for symbol in shown}
        gaps = [of(self.symbols[x]) - values[x] for x in self.state.caches if x not in free]
        return self.state.limits(values, [*self.solver.conditions, *gaps, *(-x for x in gaps)])

    def exactly(self, plan: LaunchList, values: Mapping[str, int]) -> LaunchList:
        """A stage's plan, with the shapes and the traffic of the caches' true lengths."""
        return self._plans.at(plan.stages, values) if self._plans and self.state.caches else plan

    def symbols_of(self, stage: int) -> Sequence[str]:
        """The symbols that a stage's launches depend on."""
        names = self._plans.symbols[range(stage, stage + 1)] if self._plans else ()
        return [name for name in names if name not in self._any_lengths[stage]]

    def plan(self, shapes: Mapping[str, Shape]) -> LaunchList:
        """All the stages for inputs of these shapes. What is read back is taken to be typical."""
        return self._whole(self.solve(shapes))

    def broadcast(self, inputs: Tensors, download: Download | None = None) -> dict[str, Any] | None:
        """The inputs with their extents of 1 repeated where that is needed, or else None."""
        types = without_seed(self.inputs)
        return broadcast_inputs(self._broadcasting, types, inputs, download)

    def at(self, values: Mapping[str, int]) -> LaunchList:
        """All the stages. Symbols that are left out are typical."""
        for name, value in values.items():
            if (symbol := self.symbols.get(name)) is None:
                raise Error(f"no symbol {name!r} (the program's symbols: {listed(self.symbols)})")
            if not symbol.least <= value <= symbol.most:
                raise Error(f"{outside(symbol)}, not {value}")
        return self._whole(values)

    def _whole(self, values: Mapping[str, int]) -> LaunchList:
        if self._plans is None:
            return self.typical
        whole = {name: values.get(name, symbol.typical) for name, symbol in self.symbols.items()}
        return self._plans.at(self._plans.resolver.whole, whole)

    def fallback(self, plan: LaunchList) -> LaunchList:
        """The same work without cooperative launches, if the Program has such a form."""
        if self._fallback is None:
            return plan
        other = self._fallback.at(plan.stages, plan.values)
        if other.given != plan.given:
            raise Error("invalid program: its fallback has other inputs or outputs")
        return other


def spelled(values: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in sorted(values.items()))


def _plain(formula: Formula) -> int:
    if isinstance(formula, str):
        raise Error(f"invalid program: it has no symbols for {formula!r}")
    return formula


def _types(manifest: Manifest) -> dict[str, tuple[str, TensorType]]:
    return {name: (buffer.role, buffer.type) for name, buffer in manifest.buffers.items()}


class _Plans:
    """A stage is planned again only if one of its own symbols has a new value."""

    def __init__(self, resolver: Resolver, symbols: Mapping[range, Sequence[str]]) -> None:
        self.resolver, self.symbols = resolver, symbols
        self._kept = lru_cache(MAX_PLANS * len(resolver.whole))(self._resolve)

    def at(self, stages: range, values: Mapping[str, int]) -> LaunchList:
        return self._kept(stages, *[values[name] for name in self.symbols[stages]])

    def _resolve(self, stages: range, *numbers: int) -> LaunchList:
        values = dict(zip(self.symbols[stages], numbers))
        try:
            return self.resolver.at(values, stages)
        except Error as problem:
            if not values:
                raise
            reason = problem.message.removeprefix("invalid program: ")
            raise ShapeError(f"the program cannot run with {spelled(values)}: {reason}") from None


def _resolver(manifest: Manifest, template: Template) -> Resolver:
    try:
        return Resolver(manifest, template)
    except Error as problem:
        raise Error(f"invalid program: {problem.message}") from None


def _symbols_by_stage(resolvers: Sequence[Resolver]) -> dict[range, list[str]]:
    """A stage's fallback is planned from the stage's own values, so these cover both forms."""
    whole = resolvers[0].whole
    symbols = {whole: list(resolvers[0].formulas.symbols)}
    for stages in (range(n, n + 1) for n in whole if len(whole) > 1):
        extents = (r.formulas.expression(x) for r in resolvers for x in {*r.formulas_in(stages)})
        symbols[stages] = [symbol.name for symbol in symbols_in(*extents)]
    return symbols
