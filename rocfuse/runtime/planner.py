"""The plan for each set of shapes that a Program is run at: made once, checked, and kept."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from rocfuse.datatypes import Shape
from rocfuse.errors import Error
from rocfuse.extents.atoms import Symbol
from rocfuse.runtime import lifetimes
from rocfuse.runtime.arguments import listed
from rocfuse.runtime.formulas import Formulas
from rocfuse.runtime.manifest import Manifest
from rocfuse.runtime.resolving import Plan, resolve
from rocfuse.runtime.signatures import Declarations
from rocfuse.runtime.solving import Solver, outside
from rocfuse.runtime.template import Template
from rocfuse.runtime.validation import validate_plan

MAX_PLANS = 256


class Planner:
    """Plans hold nothing of a GPU's, so any thread may ask for one, or drop one, at any time."""

    def __init__(self, manifest: Manifest) -> None:
        """`manifest` must have passed `validate`."""
        self.typical = Plan(manifest, {})
        self.inputs, self.outputs = self.typical.inputs, self.typical.outputs
        self.symbols: Mapping[str, Symbol] = {}
        if (template := manifest.template) is None:
            return
        try:
            formulas = Formulas(template)
        except Error as problem:
            raise Error(f"invalid program: {problem.message}") from None
        self.symbols = formulas.symbols
        self.inputs, self.outputs = (
            {name: formulas.type(template.types[name]) for name in side}
            for side in (self.inputs, self.outputs)
        )
        maker = _Maker(manifest, template, formulas, Solver(template.symbols, self.inputs))
        self._plan = lru_cache(MAX_PLANS)(maker.plan)
        self.typical = self.at({})
        found = self.typical.manifest
        if (found.buffers, found.launches) != (manifest.buffers, manifest.launches):
            raise Error("invalid program: its launches are not its template's typical ones")

    def plan(self, shapes: Mapping[str, Shape]) -> Plan:
        """`shapes` has every input's, with the right fixed extents, and may have outputs' too."""
        if not self.symbols:
            return self.typical
        plan = self._plan(tuple([(name, shapes[name]) for name in self.inputs]))
        for name, tensor in plan.outputs.items():
            if shapes.get(name, tensor.shape) != tensor.shape:
                expected = f"expected {tensor.shape} for {spelled(plan.values)}"
                raise Error(f"output {name!r} has shape {shapes[name]}, {expected}")
        return plan

    def at(self, values: Mapping[str, int]) -> Plan:
        """Symbols that are left out are typical."""
        for name, value in values.items():
            if (symbol := self.symbols.get(name)) is None:
                raise Error(f"no symbol {name!r} (the program's symbols: {listed(self.symbols)})")
            if not symbol.least <= value <= symbol.most:
                raise Error(f"{outside(symbol)}, not {value}")
        whole = {name: values.get(name, symbol.typical) for name, symbol in self.symbols.items()}
        return self.plan({name: tensor.at(whole).shape for name, tensor in self.inputs.items()})


def spelled(values: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in sorted(values.items()))


@dataclass(frozen=True)
class _Maker:
    manifest: Manifest
    template: Template
    formulas: Formulas
    solver: Solver
    declarations: Declarations = field(default_factory=Declarations)

    def plan(self, shapes: tuple[tuple[str, Shape], ...]) -> Plan:
        values = self.solver.solve(dict(shapes))
        try:
            plan = resolve(self.manifest, self.template, self.formulas.at(values))
            validate_plan(plan.manifest)
            lifetimes.check_order(plan.manifest)
            self.declarations.check(plan.manifest)
        except Error as problem:
            reason = problem.message.removeprefix("invalid program: ")
            raise Error(f"the program cannot run with {spelled(values)}: {reason}") from None
        return plan
