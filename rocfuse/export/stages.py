"""The launches of each stage as C tables.

A dispatch is a form and a list of buffers, so that equal layers share everything but that list.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rocfuse.export.buffers import Buffers
from rocfuse.export.extents import Extents
from rocfuse.export.kernels import Kernels
from rocfuse.export.text import Source, braces, fields, numbers
from rocfuse.runtime.format.manifest import Launch, Manifest, Role
from rocfuse.runtime.format.template import Dispatch, Formula, Template
from rocfuse.runtime.shapes.resolving import Call, Resolver
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType, TensorType


@dataclass
class Tables:
    """What the printers of one model share."""

    manifest: Manifest
    source: Source
    extents: Extents
    buffers: Buffers
    kernels: Kernels
    most_launches: int = 0
    most_arguments: int = 0

    def work(self, dispatches: Iterable[str], slots: Iterable[str], launches: int) -> str:
        self.most_launches = max(self.most_launches, launches)
        arrays = (
            self.source.array("rf_dispatch", "dispatches", dispatches),
            self.source.array("rf_slot", "workspace", slots),
        )
        return "&" + self.source.constant("rf_work", "work", braces(*arrays))

    def dispatch(
        self, results: str, variants: Iterable[tuple[str, Sequence[str]]], buffers: Iterable[int]
    ) -> str:
        """Each variant is its guard and its launches."""
        rows = (
            braces(guard, f"ARRAY(rf_launch, {', '.join(launches)})" if launches else "NONE")
            for guard, launches in variants
        )
        form = braces(results, self.source.array("rf_variant", "variants", rows))
        return braces("&" + self.source.constant("rf_form", "form", form), numbers(buffers))


class FixedWork:
    """The launches that a manifest with no template lists itself."""

    def __init__(self, tables: Tables) -> None:
        self._tables, self._manifest = tables, tables.manifest

    def number(self, name: str) -> int:
        buffer, buffers = self._manifest.buffers[name], self._tables.buffers
        offset = buffers.offsets.get(name, buffer.offset if buffer.role == "workspace" else 0)
        return buffers.number(name, buffer.role, buffer.type, offset)

    def work(self, stage: int) -> str:
        dispatches = list(map(self._dispatch, self._manifest.launches))
        slots = (braces(self.number(name), "NONE") for name in self._manifest.types("workspace"))
        return self._tables.work(dispatches, slots, len(dispatches))

    def _dispatch(self, launch: Launch) -> str:
        tables, buffers = self._tables, self._manifest.buffers
        names = [x for x in launch.args if isinstance(x, str)]
        scalars = [x for x in launch.args if not isinstance(x, str)]
        if launch.args != (*names, *scalars) or {*launch.grid[1:], *launch.block[1:]} != {1}:
            raise Error(f"cannot export kernel {launch.kernel!r}: it has no form in the kernel ABI")
        flags = (x for x in names if buffers[x].role == "flags")
        counters = (
            tables.buffers.offsets[x] // DType.I32.bytes + buffers[x].type.size for x in flags
        )
        tables.most_arguments = max(tables.most_arguments, len(launch.args))
        row = fields(
            kernel=tables.kernels.number(launch, launch.block[0], len(names)),
            grid=launch.grid[0],
            block=launch.block[0],
            lds_bytes=str(launch.dynamic_lds_bytes),
            buffers=numbers(range(len(names))),
            scalars=numbers(map(tables.extents.scalar, scalars)),
            flags=str(max(counters, default=0)),
            is_cooperative=launch.cooperative,
        )
        return tables.dispatch("NONE", [("NONE", [row])], map(self.number, names))


class TemplateWork:
    """The launches of a template: the Program's own, or its fallback."""

    def __init__(self, tables: Tables, template: Template, resolver: Resolver) -> None:
        self._tables, self._template, self._resolver = tables, template, resolver
        self.expression = resolver.formulas.expression

    def number(self, name: str) -> int:
        buffers, template = self._tables.buffers, self._template
        if name == template.flags:
            return buffers.number(name, "flags", TensorType((), DType.I32))
        listed = self._tables.manifest.buffers.get(name)
        if listed is not None and listed.role in ("weight", "faults"):
            return buffers.number(name, listed.role, listed.type, buffers.offsets[name])
        role: Role = "workspace" if listed is None else listed.role
        form = template.types[name]
        tensor, reserved = map(self._resolver.formulas.type, (form, form.reserved))
        return buffers.number(name, role, tensor, reserved=reserved)

    def work(self, stage: int) -> str:
        stretch = self._resolver.stretches[range(stage, stage + 1)]
        dispatches = [
            self._dispatch(self._template.dispatches[number], variants)
            for number, _, variants in stretch.dispatches
            if self._template.dispatches[number].results
        ]
        slots = (
            braces(self.number(name), numbers(map(self.number, beneath)))
            for name, _, beneath in stretch.workspace
        )
        most = sum(max(map(len, variants), default=0) for _, _, variants in stretch.dispatches)
        return self._tables.work(dispatches, slots, most)

    def extents(self, formulas: Iterable[Formula]) -> str:
        return self._tables.extents.list(map(self.expression, formulas))

    def _dispatch(self, dispatch: Dispatch, variants: Sequence[Sequence[Call]]) -> str:
        used = (name for calls in variants for call in calls for name in call.buffers)
        positions = {name: n for n, name in enumerate(dict.fromkeys([*used, *dispatch.results]))}

        def rows() -> Iterator[tuple[str, list[str]]]:
            for variant, calls in zip(dispatch.variants, variants):
                launches = [self._launch(x, [positions[name] for name in x.buffers]) for x in calls]
                yield self.extents(variant.guard), launches

        results = numbers(positions[name] for name in dispatch.results)
        return self._tables.dispatch(results, rows(), map(self.number, positions))

    def _launch(self, call: Call, positions: Sequence[int]) -> str:
        tables, form, has_steps = self._tables, call.form, call.form.repeats != 1
        tables.most_arguments = max(tables.most_arguments, form.argument_count)
        return fields(
            kernel=tables.kernels.number(form, form.block, len(positions)),
            grid=tables.extents.of(self.expression(form.grid)),
            block=form.block,
            lds_bytes=str(form.dynamic_lds_bytes),
            buffers=numbers(positions),
            scalars=numbers(tables.extents.scalar(self.expression(x)) for x in form.scalars),
            flags=tables.extents.of(self.expression(form.flags)),
            has_steps=has_steps,
            steps=tables.extents.of(self.expression(form.repeats)) if has_steps else "0",
            is_cooperative=form.cooperative,
        )
