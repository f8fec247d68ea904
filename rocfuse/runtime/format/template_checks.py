"""Checks a host program's names and order once, so that only numbers are left for each shape."""

from collections.abc import Container, Mapping, Sequence

from rocfuse.runtime.format import lifetimes
from rocfuse.runtime.format.manifest import MAX_BLOCK_THREADS, Manifest
from rocfuse.runtime.format.template import (
    Body,
    Control,
    Dispatch,
    LaunchForm,
    Port,
    Template,
    TypeForm,
)
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType
from rocfuse.types.limits import DEEPEST_CONTROL_FLOW
from rocfuse.types.state import FAILED

_WRITABLE = ("output", "carried", "workspace", "state")
_FILLED = ("input", "weight", "state")


def check_template(template: Template, manifest: Manifest) -> None:
    try:
        _check(template, manifest)
    except Error as problem:
        raise Error(f"invalid program: {problem.message}") from None


def _check(template: Template, manifest: Manifest) -> None:
    roles = {name: x.role for name, x in manifest.buffers.items() if x.role != "workspace"}
    if template.flags in template.types or roles.pop(template.flags, "flags") != "flags":
        raise Error(f"{template.flags!r} names flags and another buffer")
    if both := roles.keys() & template.above.keys():
        raise Error(f"its template has the {roles[min(both)]} {min(both)!r} in the workspace")
    typed = {name: role for name, role in roles.items() if role in ("input", *_WRITABLE)}
    results = (name for dispatch in template.dispatches for name in dispatch.results)
    for name in (*typed, *template.above, *results):
        if name not in template.types:
            raise Error(f"its template has no type for {name!r}")
    counts = [stage.dispatches for stage in template.stages]
    if min(counts, default=-1) < 0 or sum(counts) != len(template.dispatches):
        raise Error("its stages do not add up to its dispatches")

    walk = _Walk(template, manifest, {**roles, **dict.fromkeys(template.above, "workspace")})
    walk.stages(range(len(template.stages)), 0)
    for name in manifest.types("output").keys() - walk.filled:
        raise Error(f"no launch writes output {name!r}")
    _check_workspace(template)


class _Walk:
    """Follows which buffers hold a value."""

    def __init__(self, template: Template, manifest: Manifest, roles: Mapping[str, str]) -> None:
        self._template, self._manifest, self._roles = template, manifest, roles
        self._ranges = template.ranges
        self._empty = {name for name, tensor in template.types.items() if 0 in tensor.shape}
        self._written: set[str] = set()
        self.filled = self._empty | {n for n, role in roles.items() if role in _FILLED}

    def stages(self, numbers: range, depth: int) -> None:
        """Follow one function, and the bodies that it calls."""
        if not numbers or depth > DEEPEST_CONTROL_FLOW:
            raise Error("a body has no stage, or lies too deep in others")
        at = numbers.start
        while at < numbers.stop:
            stage = self._template.stages[at]
            for number in self._ranges[at]:
                self.dispatch(self._template.dispatches[number], f"dispatch {number}")
            self.end_stage()
            for read in stage.reads:
                self._read_integer(read.buffer, "a read-back")
            at += 1
            for control in stage.controls:
                at = self._control(control, range(at, numbers.stop - 1), depth)

    def _control(self, control: Control, room: range, depth: int) -> int:
        """Its bodies must lie in `room`. Returns the stage that follows them."""
        what, start, outside = f"the {control.kind} at {control.where!r}", room.start, self.filled
        if len(control.bodies) != (2 if control.kind == "if" else 1):
            raise Error(f"{what} has {len(control.bodies)} bodies")
        for body in control.bodies:
            if start + body.stages > room.stop or not self._fits(control, body):
                raise Error(f"{what} does not match its body {body.name!r}")
            for port in body.operands:
                self.read(port.buffer, what)
            self.filled = self._empty | {x for x in outside if self._roles.get(x) == "weight"}
            self._link(body.arguments, ("carried",), what)
            given = self.filled - self._empty
            self.stages(range(start, start + body.stages), depth + 1)
            results = [port.buffer for port in body.results]
            for name in results:
                self.read(name, what)
                if self._roles[name] != "carried" or name in given or results.count(name) > 1:
                    raise Error(f"{what} has a body that does not make its result {name!r}")
            if control.conditional:
                self._read_integer(results[-1], what)
            start, self.filled = start + body.stages, outside
        self._link(control.results, ("carried", "output"), what)
        return start

    def _fits(self, control: Control, body: Body) -> bool:
        def kinds(ports: Sequence[Port]) -> list[tuple[int, DType]]:
            return [(len(port.shape), self._type(port.buffer).dtype) for port in ports]

        taken, given, count = kinds(body.arguments), kinds(body.results), control.carried
        if control.kind == "loop":
            if not 0 <= count <= len(given) - control.conditional or given[:count] != taken[:count]:
                return False
            rows = given[count : len(given) - control.conditional]
            given[count:] = [(rank + 1, dtype) for rank, dtype in rows]
        elif count or control.conditional:
            return False
        return taken == kinds(body.operands) and given == kinds(control.results)

    def _link(self, ports: Sequence[Port], roles: Container[str], what: str) -> None:
        for name in (port.buffer for port in ports):
            self._write(name, what)
            if self._roles[name] not in roles:
                raise Error(f"{what} gives the {self._roles[name]} {name!r} another's place")
            self._written.add(name)
            self.filled.add(name)

    def _read_integer(self, name: str, what: str) -> None:
        self.read(name, what)
        tensor = self._type(name)
        if tensor.dtype is not DType.I64 or not {1}.issuperset(tensor.shape):
            raise Error(f"{what} needs one i64 in {name!r}")

    def _type(self, name: str) -> TypeForm:
        self._role(name)
        return self._template.types.get(name) or TypeForm.of(self._manifest.buffers[name].type)

    def dispatch(self, dispatch: Dispatch, what: str) -> None:
        for variant in dispatch.variants:
            for form in variant.launches:
                self._launch(form, what)
            written = [name for form in variant.launches for name in form.outputs]
            is_idle = not variant.launches and all(self._is_own(x) for x in dispatch.results)
            if sorted(written) != sorted(dispatch.results) and not is_idle:
                raise Error(f"a variant of {what} does not write each of its results once")
        for name in dispatch.results:
            self._write(name, what)
            self._written.add(name)
        self.filled.update(dispatch.results)

    def _is_own(self, name: str) -> bool:
        """Whether the Program's caller never sees the buffer."""
        return self._role(name) in ("workspace", "carried")

    def end_stage(self) -> None:
        """The workspace may move between stages."""
        self.filled -= {x for x in self._written - self._empty if self._roles[x] == "workspace"}

    def read(self, name: str, what: str) -> None:
        self._role(name)
        if name not in self.filled:
            raise Error(f"{what} reads {name!r} before any launch of its stage writes it")

    def _launch(self, form: LaunchForm, what: str) -> None:
        if form.kernel not in self._manifest.kernels:
            raise Error(f"a variant has unknown kernel {form.kernel!r}")
        if not 0 < form.block <= MAX_BLOCK_THREADS:
            raise Error(f"a variant has the block {form.block}")
        if not 0 <= form.dynamic_lds_bytes < 2**31:
            raise Error("a variant has an LDS size out of range")
        if form.faults is not None and form.faults not in (self._manifest.checks or {}):
            raise Error(f"a variant has unknown faults {form.faults!r}")
        if form.failed is not None and (form.failed, self._role(form.failed)) != (FAILED, "state"):
            raise Error(f"a variant has {form.failed!r} in place of {FAILED!r}")
        for name in form.inputs:
            self.read(name, what)
        for name in (*form.outputs, *form.partials):
            self._write(name, what)
        for name in form.partials:
            if self._roles[name] != "workspace" or name in form.outputs:
                raise Error(f"{what} uses the {self._roles[name]} {name!r} as scratch")

    def _write(self, name: str, what: str) -> None:
        if (role := self._role(name)) not in _WRITABLE:
            raise Error(f"{what} writes the {role} {name!r}")
        if name in self._written:
            raise Error(f"{what} writes {name!r} a second time")

    def _role(self, name: str) -> str:
        if name not in self._roles:
            raise Error(f"a variant has unknown buffer {name!r}")
        return self._roles[name]


def _check_workspace(template: Template) -> None:
    """Of two buffers that are in use together, one must lie above the other."""
    placed: set[str] = set()
    for name, beneath in template.above.items():
        if not placed.issuperset(beneath):
            raise Error(f"buffer {name!r} lies above one that has no place yet")
        placed.add(name)
    spans = lifetimes.spans_in(template.dispatches)
    needed = lifetimes.stacked({name: spans[name] for name in template.above if name in spans})
    for name, beneath in needed.items():
        for other in sorted({*beneath} - {*template.above[name]}):
            raise Error(f"buffer {name!r} may overlap {other!r}, which is in use")
