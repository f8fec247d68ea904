"""From a template and values for its symbols to plain buffers and launches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from rocfuse.runtime.format.manifest import Buffer, Launch, Manifest
from rocfuse.runtime.format.template import LaunchForm, Template
from rocfuse.runtime.shapes.formulas import Evaluation
from rocfuse.runtime.shapes.workspace import Lifetime, plan_workspace
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType, TensorType

MOST_REPEATS = 2**20
_FIXED = ("weight", "faults")


@dataclass(frozen=True, eq=False)
class LaunchList:
    """What a Program does at one set of shapes."""

    manifest: Manifest
    """This manifest has no template."""
    values: Mapping[str, int]
    dispatches: tuple[int, ...] = ()
    """For each launch, the number of the template's dispatch that it is for."""

    @cached_property
    def inputs(self) -> dict[str, TensorType]:
        return self.manifest.types("input")

    @cached_property
    def outputs(self) -> dict[str, TensorType]:
        return self.manifest.types("output")

    @cached_property
    def cooperative(self) -> list[Launch]:
        return [launch for launch in self.manifest.launches if launch.cooperative]

    @cached_property
    def flag_bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.manifest.types("flags").values())


def resolve(manifest: Manifest, template: Template, known: Evaluation) -> LaunchList:
    """This reads only the manifest's weights and faults, and the roles of its other buffers."""
    chosen = list(_chosen(template, known))
    buffers = {
        name: x if x.role in _FIXED else Buffer(name, x.role, known.type(template.types[name]))
        for name, x in manifest.buffers.items()
        if x.role not in ("workspace", "flags")
    }
    if any(form.flags != 0 for _, form in chosen):
        flags = TensorType((max(known[form.flags] for _, form in chosen),), DType.I32)
        buffers[template.flags] = Buffer(template.flags, "flags", flags)

    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for time, (_, form) in enumerate(chosen):
        for name in (*form.inputs, *form.outputs, *form.partials):
            if name not in buffers:
                first.setdefault(name, time)
                last[name] = time
    types = {name: known.type(template.types[name]) for name in first}
    lifetimes = {name: Lifetime(types[name].bytes, first[name], last[name]) for name in first}
    offsets, size = plan_workspace(lifetimes)
    buffers |= {name: Buffer(name, "workspace", x, offsets[name]) for name, x in types.items()}

    numbered = [(n, x) for n, form in chosen for x in launches_of(form, template.flags, known)]
    launches = tuple(launch for _, launch in numbered)
    plain = replace(
        manifest,
        buffers=buffers,
        workspace_bytes=size,
        launches=launches,
        template=None,
        fallback=None,
    )
    return LaunchList(plain, known.symbols, tuple(number for number, _ in numbered))


def _chosen(template: Template, known: Evaluation) -> Iterator[tuple[int, LaunchForm]]:
    for number, dispatch in enumerate(template.dispatches):
        shapes = (template.types[name].shape for name in dispatch.results)
        if all(0 in [known[n] for n in shape] for shape in shapes):
            continue
        for variant in dispatch.variants:
            if all(known[slack] >= 0 for slack in variant.guard):
                yield from ((number, form) for form in variant.launches)
                break
        else:
            raise Error(f"invalid program: no variant of dispatch {number} applies")


def launches_of(form: LaunchForm, flags: str, known: Evaluation) -> Iterator[Launch]:
    if (repeats := known[form.repeats]) > MOST_REPEATS:
        raise Error(f"kernel {form.kernel!r} would be launched more than {MOST_REPEATS} times")
    scratch = (*form.partials, *([flags] if form.flags != 0 else []))
    scratch += () if form.faults is None else (form.faults,)
    scalars = [_signed(known[x]) for x in form.scalars]
    for repeat in range(repeats):
        number = [repeat] if form.repeats != 1 else []
        yield Launch(
            form.kernel,
            (known[form.grid], 1, 1),
            (form.block, 1, 1),
            (*form.inputs, *form.outputs, *scratch, *number, *scalars),
            form.outputs,
            known[form.bytes_read],
            known[form.bytes_written],
            form.dynamic_lds_bytes,
            scratch,
            form.cooperative,
        )


def _signed(scalar: int) -> int:
    """The same 64 bits: a reciprocal is unsigned. One that has more is left to be refused."""
    return scalar - 2**64 if 2**63 <= scalar < 2**64 else scalar
