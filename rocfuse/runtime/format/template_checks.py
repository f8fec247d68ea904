"""Checks a host program's names and order once, so that only numbers are left for each shape."""

from collections.abc import Mapping

from rocfuse.runtime.format import lifetimes
from rocfuse.runtime.format.manifest import MAX_BLOCK_THREADS, Manifest
from rocfuse.runtime.format.template import Dispatch, LaunchForm, Template
from rocfuse.support.errors import Error

_WRITABLE = ("output", "carried", "workspace")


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
    for stage, numbers in zip(template.stages, template.ranges):
        for number in numbers:
            walk.dispatch(template.dispatches[number], f"dispatch {number}")
        walk.end_stage()
        for read in stage.reads:
            walk.read(read.buffer, "a read-back")
            tensor = template.types.get(read.buffer) or manifest.buffers[read.buffer].type
            if tensor.dtype.value != "i64" or not {1}.issuperset(tensor.shape):
                raise Error(f"a read-back needs one i64 in {read.buffer!r}")
    for name in manifest.types("output").keys() - walk.filled:
        raise Error(f"no launch writes output {name!r}")
    _check_workspace(template)


class _Walk:
    """Follows which buffers hold a value."""

    def __init__(self, template: Template, manifest: Manifest, roles: Mapping[str, str]) -> None:
        self._manifest, self._roles = manifest, roles
        self._empty = {name for name, tensor in template.types.items() if 0 in tensor.shape}
        self._written: set[str] = set()
        self.filled = self._empty | {n for n, role in roles.items() if role in ("input", "weight")}

    def dispatch(self, dispatch: Dispatch, what: str) -> None:
        for variant in dispatch.variants:
            for form in variant.launches:
                self._launch(form, what)
            written = [name for form in variant.launches for name in form.outputs]
            if sorted(written) != sorted(dispatch.results):
                raise Error(f"a variant of {what} does not write each of its results once")
        for name in dispatch.results:
            self._write(name, what)
            self._written.add(name)
        self.filled.update(dispatch.results)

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
