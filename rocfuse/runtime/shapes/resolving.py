"""From a template and values for its symbols to plain buffers and launches.

A model may have a thousand launches, and meet a new shape in every run. So whatever does not depend
on the values is prepared once, and launches that are alike share their arithmetic.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

from rocfuse.runtime.format import signatures, validation
from rocfuse.runtime.format.manifest import Buffer, Launch, Manifest
from rocfuse.runtime.format.template import Dispatch, Formula, LaunchForm, Template, TypeForm
from rocfuse.runtime.shapes.formulas import Evaluation, ShapeExpressions
from rocfuse.runtime.shapes.workspace import offsets_of
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType, TensorType

Key = TypeVar("Key")
Value = TypeVar("Value")

MOST_REPEATS = 2**20
_GIVEN = ("input", "output", "carried", "state")
"""The roles of the buffers whose addresses may change from run to run."""


@dataclass(frozen=True, eq=False)
class LaunchList:
    """What some stages of a Program do at one set of shapes."""

    launches: Sequence[Launch]
    """They may give their traffic as 0. It is costly to work out, so `manifest` alone has it."""
    values: Mapping[str, int]
    stages: range
    offsets: Mapping[str, int]
    """Where each buffer starts in the workspace."""
    workspace_bytes: int
    flag_bytes: int
    flags: Sequence[str]
    """The names by which launches ask for the flags."""
    given: Sequence[str]
    """The inputs, outputs and carried buffers that the stages use."""
    fresh: Mapping[str, TensorType]
    """The outputs and carried buffers that no earlier stage has used."""
    describe: Callable[[], Manifest]
    room_of: Callable[[str], int]
    """The bytes that a buffer in the workspace may fill, at any length of a cache."""
    dispatches: Sequence[int] = ()
    """For each launch, the number of the template's dispatch that it is for."""

    @staticmethod
    def of(manifest: Manifest) -> "LaunchList":
        """The launches that a manifest lists itself."""
        buffers, flags = manifest.buffers, manifest.types("flags")
        return LaunchList(
            manifest.launches,
            {},
            range(1),
            {name: buffers[name].offset for name in manifest.types("workspace")},
            manifest.workspace_bytes,
            sum(tensor.bytes for tensor in flags.values()),
            list(flags),
            [name for name, buffer in buffers.items() if buffer.role in _GIVEN],
            manifest.types("output") | manifest.types("carried"),
            lambda: manifest,
            lambda name: buffers[name].type.bytes,
        )

    def overlap(self, one: str, other: str) -> bool:
        """Whether two buffers share bytes of the workspace."""
        if one not in self.offsets or other not in self.offsets:
            return False
        ends = (self.offsets[name] + self.room_of(name) for name in (one, other))
        return max(self.offsets[one], self.offsets[other]) < min(ends)

    @cached_property
    def manifest(self) -> Manifest:
        """The same as a manifest with no template. A run on a GPU does without it."""
        return self.describe()

    @cached_property
    def inputs(self) -> dict[str, TensorType]:
        return self.manifest.types("input")

    @cached_property
    def outputs(self) -> dict[str, TensorType]:
        return self.manifest.types("output")

    @cached_property
    def cooperative(self) -> list[Launch]:
        return [launch for launch in self.launches if launch.cooperative]


_Test = tuple[tuple[tuple[Formula, ...], ...], tuple[tuple[Formula, ...], ...]]
"""What picks a dispatch's variant: the shapes of its results, and the guards."""


@dataclass(frozen=True)
class Call:
    """A launch form, with its buffers in the kernel's order."""

    form: LaunchForm
    buffers: tuple[str, ...]
    scratch: tuple[str, ...]
    types: tuple[int, ...]
    """The numbers of the types of its inputs, outputs and partials."""
    kind: int
    """Calls of one kind differ only in the names of their buffers."""


@dataclass(frozen=True)
class Stretch:
    """What is known of some consecutive stages before the symbols have values."""

    dispatches: list[tuple[int, int, list[list[Call]]]]
    """Each one's number, that of its test, and the calls of each variant."""
    workspace: list[tuple[str, int, tuple[str, ...]]]
    """Each buffer, the number of its type, and the buffers beneath it."""
    partials: set[str]
    given: list[str]
    fresh: list[str]


class Resolver:
    """This reads only the manifest's kernels and weights, and the roles of its other buffers."""

    def __init__(self, manifest: Manifest, template: Template) -> None:
        self._manifest, self._template = manifest, template
        self.formulas = ShapeExpressions(template, (x.growth for x in manifest.state or ()))
        weights = {name: TypeForm.of(x) for name, x in manifest.types("weight").items()}
        types = _Numbering[TypeForm]()
        self._type_of = {name: types[x] for name, x in {**template.types, **weights}.items()}
        self._room_of = {name: types[template.types[name].reserved] for name in template.above}
        self._types = list(types)
        known = self.formulas.at({})
        fixed = (
            n for n, x in enumerate(self._types) if not any(isinstance(y, str) for y in x.shape)
        )
        self._fixed_sizes = {n: validation.bytes_of(known.type(self._types[n])) for n in fixed}
        tests, self._kinds = _Numbering[_Test](), _Numbering[object]()
        self._dispatches = [
            (number, tests[self._test(x)], [list(map(self._call, v.launches)) for v in x.variants])
            for number, x in enumerate(template.dispatches)
        ]
        self._tests = list(tests)
        self.whole = range(len(template.stages))
        parts = (self.whole, *(range(n, n + 1) for n in self.whole))
        self.stretches = {stages: self._stretch(stages) for stages in dict.fromkeys(parts)}

    def formulas_in(self, stages: range) -> Iterable[Formula]:
        """All that `at` may evaluate for these stages."""
        stretch, template = self.stretches[stages], self._template
        for name in (*stretch.given, *(name for name, _, _ in stretch.workspace)):
            yield from template.types[name].shape
        for number, _, _ in stretch.dispatches:
            yield from template.dispatches[number].formulas()

    def deciding(self, stages: range) -> Iterable[Formula]:
        """Those of `formulas_in` that its launches, its workspace and its fresh buffers follow."""
        stretch, template = self.stretches[stages], self._template
        for name in stretch.fresh:
            yield from template.types[name].shape
        for name, _, _ in stretch.workspace:
            yield from template.types[name].reserved.shape
        for number, test, _ in stretch.dispatches:
            yield from (x for part in self._tests[test] for listed in part for x in listed)
            for x in template.dispatches[number].launches():
                yield from (x.grid, x.flags, x.repeats, *x.scalars)

    def at(self, values: Mapping[str, int], stages: range | None = None) -> LaunchList:
        """`stages` is one stage, or by default all of them."""
        stages = self.whole if stages is None else stages
        stretch, known = self.stretches[stages], self.formulas.at(values)
        sizes = _Memo(lambda number: validation.bytes_of(known.type(self._types[number])))
        sizes.update(self._fixed_sizes)
        picks = _Memo(lambda number: _pick(self._tests[number], known))
        measured: dict[int, tuple[Launch, tuple[int, ...], int]] = {}
        launches: list[Launch] = []
        numbers: list[int] = []
        forms: list[LaunchForm] = []
        unused, flags = set(stretch.partials), None
        for number, test, variants in stretch.dispatches:
            if (pick := picks[test]) is None:
                continue
            if pick == len(variants):
                raise Error(f"invalid program: no variant of dispatch {number} applies")
            for call in variants[pick]:
                form = call.form
                if is_first := call.kind not in measured:
                    measured[call.kind] = self._measure(call, known, sizes, len(launches))
                    if form.flags != 0:
                        flags = max(flags or 0, known[form.flags])
                like, scalars, repeats = measured[call.kind]
                if form.partials:
                    unused.difference_update(form.partials)
                if form.repeats == 1:
                    launches.append(like if is_first else _launch(like, call, scalars))
                    numbers.append(number)
                    forms.append(form)
                else:
                    launches += [_launch(like, call, (n, *scalars)) for n in range(repeats)]
                    numbers += [number] * repeats
                    forms += [form] * repeats
        offsets, size = offsets_of(stretch.workspace, sizes, unused)
        counters = None if flags is None else TensorType((flags,), DType.I32)
        fresh = {name: known.type(self._template.types[name]) for name in stretch.fresh}
        for tensor in (*fresh.values(), TensorType((size,), DType.I8)):
            validation.bytes_of(tensor)
        return LaunchList(
            launches,
            values,
            stages,
            offsets,
            size,
            0 if counters is None else validation.bytes_of(counters),
            [self._template.flags],
            stretch.given,
            fresh,
            partial(self._describe, stretch, launches, forms, known, offsets, size, counters),
            lambda name: sizes[self._room_of[name]],
            numbers,
        )

    def _measure(
        self, call: Call, known: Evaluation, sizes: Mapping[int, int], position: int
    ) -> tuple[Launch, tuple[int, ...], int]:
        """A checked launch, its scalars, and how often it is repeated."""
        form = call.form
        if (repeats := known[form.repeats]) > MOST_REPEATS:
            raise Error(f"kernel {form.kernel!r} would be launched more than {MOST_REPEATS} times")
        scalars = tuple(map(_signed, map(known.__getitem__, form.scalars)))
        launch = Launch(
            form.kernel,
            (known[form.grid], 1, 1),
            (form.block, 1, 1),
            call.buffers + scalars,
            form.outputs,
            0,
            0,
            form.dynamic_lds_bytes,
            call.scratch,
            form.cooperative,
        )
        held = list(map(sizes.__getitem__, call.types))
        try:
            if repeats < bool(form.outputs):
                raise Error(f"is repeated {repeats} times")
            validation.check_numbers(launch, scalars)
            signatures.check_declaration(launch, held, self._manifest.kernels[form.kernel])
        except Error as problem:
            raise Error(f"invalid program: launch {position} {problem.message}") from None
        return launch, scalars, repeats

    def _describe(
        self,
        stretch: Stretch,
        launches: Sequence[Launch],
        forms: Sequence[LaunchForm],
        known: Evaluation,
        offsets: Mapping[str, int],
        size: int,
        counters: TensorType | None,
    ) -> Manifest:
        template, given = self._template, set(stretch.given)
        buffers = {
            name: Buffer(name, x.role, known.type(template.types[name])) if name in given else x
            for name, x in self._manifest.buffers.items()
            if name in given or x.role in ("weight", "faults")
        }
        if counters is not None:
            buffers[template.flags] = Buffer(template.flags, "flags", counters)
        for name in (arg for launch in launches for arg in launch.args):
            if isinstance(name, str) and name not in buffers:
                tensor = known.type(template.types[name])
                buffers[name] = Buffer(name, "workspace", tensor, offsets[name])
        return replace(
            self._manifest,
            buffers=buffers,
            workspace_bytes=size,
            launches=tuple(
                replace(
                    x, bytes_read=known[form.bytes_read], bytes_written=known[form.bytes_written]
                )
                for x, form in zip(launches, forms)
            ),
            template=None,
            fallback=None,
        )

    def _test(self, dispatch: Dispatch) -> _Test:
        shapes = tuple(self._template.types[name].reserved.shape for name in dispatch.results)
        return shapes, tuple(variant.guard for variant in dispatch.variants)

    def _call(self, form: LaunchForm) -> Call:
        scratch = (*form.partials, *([self._template.flags] if form.flags != 0 else []))
        scratch += form.words
        types = tuple(self._type_of[x] for x in (*form.inputs, *form.outputs, *form.partials))
        unnamed = replace(form, inputs=(), outputs=(), partials=(), faults=None)
        kind = self._kinds[unnamed, types, bool(form.outputs)]
        return Call(form, (*form.inputs, *form.outputs, *scratch), scratch, types, kind)

    def _stretch(self, stages: range) -> Stretch:
        template, ranges = self._template, self._template.ranges
        start, stop = ranges[stages[0]].start, ranges[stages[-1]].stop
        earlier, used = (
            {name for dispatch in part for name in dispatch.buffers()}
            for part in (template.dispatches[:start], template.dispatches[start:stop])
        )
        earlier |= template.linked
        roles = {name: x.role for name, x in self._manifest.buffers.items() if x.role in _GIVEN}
        if stages == self.whole:
            used |= roles.keys()
        elif stages.stop == self.whole.stop:
            used |= self._manifest.types("output").keys() - earlier  # those that are always empty
        given = [name for name in roles if name in used]
        forms = (form for x in template.dispatches[start:stop] for form in x.launches())
        return Stretch(
            self._dispatches[start:stop],
            [
                (name, self._room_of[name], tuple(x for x in beneath if x in used))
                for name, beneath in template.above.items()
                if name in used
            ],
            {name for form in forms for name in form.partials},
            given,
            [
                name
                for name in given
                if roles[name] not in ("input", "state") and name not in earlier
            ],
        )


def _pick(test: _Test, known: Evaluation) -> int | None:
    """The first variant that applies, or their count. None if all the results are empty."""
    shapes, guards = test
    value = known.__getitem__
    for shape in shapes:
        if all(map(value, shape)):
            break
    else:
        return None
    for number, guard in enumerate(guards):
        for slack in guard:
            if value(slack) < 0:
                break
        else:
            return number
    return len(guards)


def _launch(like: Launch, call: Call, integers: tuple[int, ...]) -> Launch:
    return Launch(
        like.kernel,
        like.grid,
        like.block,
        call.buffers + integers,
        call.form.outputs,
        0,
        0,
        like.dynamic_lds_bytes,
        call.scratch,
        like.cooperative,
    )


def _signed(scalar: int) -> int:
    """The same 64 bits: a reciprocal is unsigned. One that has more is left to be refused."""
    return scalar - 2**64 if 2**63 <= scalar < 2**64 else scalar


class _Numbering(dict[Key, int]):
    """Gives each distinct key the next number."""

    def __missing__(self, key: Key) -> int:
        return self.setdefault(key, len(self))


class _Memo(dict[int, Value]):
    def __init__(self, compute: Callable[[int], Value]) -> None:
        self._compute = compute

    def __missing__(self, key: int) -> Value:
        value = self[key] = self._compute(key)
        return value
