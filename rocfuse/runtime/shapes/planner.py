"""The plan for each set of shapes that a Program is run at: made once, checked, and kept."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from rocfuse.runtime.arguments import listed
from rocfuse.runtime.format import lifetimes
from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.format.signatures import Declarations
from rocfuse.runtime.format.template import Template
from rocfuse.runtime.format.validation import validate_plan
from rocfuse.runtime.shapes.formulas import ShapeExpressions
from rocfuse.runtime.shapes.resolving import LaunchList, resolve
from rocfuse.runtime.shapes.solving import Solver, outside
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Shape
from rocfuse.types.extents.atoms import Symbol

MAX_PLANS = 256


class Planner:
    """Plans hold nothing of a GPU's, so any thread may ask for one, or drop one, at any time."""

    def __init__(self, manifest: Manifest) -> None:
        """`manifest` must have passed `validate`."""
        self.typical = LaunchList(manifest, {})
        self.inputs, self.outputs = self.typical.inputs, self.typical.outputs
        self.symbols: Mapping[str, Symbol] = {}
        self._manifest = manifest
        if manifest.fallback is not None:
            self._fallback = lru_cache(MAX_PLANS)(_Maker(manifest, manifest.fallback).at)
        if (template := manifest.template) is None:
            return
        maker = _Maker(manifest, template)
        formulas = maker.formulas
        self.symbols = formulas.symbols
        self.inputs, self.outputs = (
            {name: formulas.type(template.types[name]) for name in side}
            for side in (self.inputs, self.outputs)
        )
        solver = Solver(template.symbols, self.inputs)
        self._plan = lru_cache(MAX_PLANS)(
            lambda shapes: maker.at(solver.solve(dict(shapes)).items())
        )
        self.typical = self.at({})
        found = self.typical.manifest
        if (found.buffers, found.launches) != (manifest.buffers, manifest.launches):
            raise Error("invalid program: its launches are not its template's typical ones")

    def plan(self, shapes: Mapping[str, Shape]) -> LaunchList:
        """`shapes` has every input's, with the right fixed extents, and may have outputs' too."""
        if not self.symbols:
            return self.typical
        plan = self._plan(tuple([(name, shapes[name]) for name in self.inputs]))
        for name, tensor in plan.outputs.items():
            if shapes.get(name, tensor.shape) != tensor.shape:
                expected = f"expected {tensor.shape} for {spelled(plan.values)}"
                raise Error(f"output {name!r} has shape {shapes[name]}, {expected}")
        return plan

    def at(self, values: Mapping[str, int]) -> LaunchList:
        """Symbols that are left out are typical."""
        for name, value in values.items():
            if (symbol := self.symbols.get(name)) is None:
                raise Error(f"no symbol {name!r} (the program's symbols: {listed(self.symbols)})")
            if not symbol.least <= value <= symbol.most:
                raise Error(f"{outside(symbol)}, not {value}")
        whole = {name: values.get(name, symbol.typical) for name, symbol in self.symbols.items()}
        return self.plan({name: tensor.at(whole).shape for name, tensor in self.inputs.items()})

    def fallback(self, plan: LaunchList) -> LaunchList:
        """The same work without cooperative launches, if the Program has such a form."""
        if self._manifest.fallback is None:
            return plan
        other = self._fallback(tuple(plan.values.items()))
        if (other.inputs, other.outputs) != (plan.inputs, plan.outputs):
            raise Error("invalid program: its fallback has other inputs or outputs")
        return other


def spelled(values: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in sorted(values.items()))


class _Maker:
    def __init__(self, manifest: Manifest, template: Template) -> None:
        self._manifest, self._template, self._declarations = manifest, template, Declarations()
        try:
            self.formulas = ShapeExpressions(template)
        except Error as problem:
            raise Error(f"invalid program: {problem.message}") from None

    def at(self, pairs: Iterable[tuple[str, int]]) -> LaunchList:
        values = dict(pairs)
        try:
            plan = resolve(self._manifest, self._template, self.formulas.at(values))
            validate_plan(plan.manifest)
            lifetimes.check_order(plan.manifest)
            self._declarations.check(plan.manifest)
        except Error as problem:
            if not values:
                raise
            reason = problem.message.removeprefix("invalid program: ")
            raise Error(f"the program cannot run with {spelled(values)}: {reason}") from None
        return plan
