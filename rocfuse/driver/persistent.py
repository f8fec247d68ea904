"""Giving a Program its persistent kernel, which is made from the kernels that it already has."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.interface import fresh
from rocfuse.dialects.syntax.generic import parse_generic
from rocfuse.lowering.backends import backend_for
from rocfuse.lowering.codegen import kernel_cache
from rocfuse.lowering.codegen.jobs import Job
from rocfuse.lowering.lower import footprints_of
from rocfuse.lowering.persistent.kernel import Member, Shell, persistent_module
from rocfuse.mlir import ir
from rocfuse.runtime.format.manifest import Footprint, Kernel, Manifest, Persistent, Phase
from rocfuse.runtime.format.template import LaunchForm, Template
from rocfuse.storage.cache import Cache
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import SIMDS, architecture, round_up
from rocfuse.targets.products import typical_gpu
from rocfuse.types.state import length_buffer

_THREADS_IN_A_UNIT = 512
"""More would only stand ready for phases that are far off, and poll meanwhile."""
_MOST_PASSED = 256
"""Their addresses take half of the 4 KiB that a kernel's arguments may have."""
_MOST_TILES_TOLD_APART = 1024


def with_persistent_kernel(
    manifest: Manifest, template: Template, fast: bool, cache: Cache | None
) -> Manifest:
    """The manifest stays as it is unless two of its launches can be phases."""
    builder = _Builder(manifest, template, fast, cache)
    names = builder.candidates()
    while sum(len(builder.forms[name]) for name in names) > 1:
        for has_limit in (True, False):
            if built := builder.build(names, has_limit):
                return built
        names.remove(max(names, key=lambda name: manifest.kernels[name].resources.vgprs))
    return manifest


class _Builder:
    def __init__(
        self, manifest: Manifest, template: Template, fast: bool, cache: Cache | None
    ) -> None:
        self._manifest, self._fast, self._cache = manifest, fast, cache
        self._target = architecture(manifest.arch)
        self.forms: dict[str, list[LaunchForm]] = defaultdict(list)
        for form in template.launches():
            self.forms[form.kernel] += [form] * (1 if form.repeats == 1 else 2)
        roles = {name: buffer.role for name, buffer in manifest.buffers.items()}
        lengths = {length_buffer(x.length) for x in manifest.state or () if x.length}
        self._settled = {n for n, role in roles.items() if role in ("weight", "input")} | lengths
        moving = [name for name, role in roles.items() if role in ("input", "output", "carried")]
        self._passed = tuple(moving[:_MOST_PASSED])

    def candidates(self) -> list[str]:
        """The kernels of typical shapes decide what the others may use."""
        kernels = self._manifest.kernels
        fit = {name: own[0].block for name, own in self.forms.items() if self._can_join(own[0])}
        typical = [x.kernel for x in self._manifest.launches if x.kernel in fit]
        if not typical:
            return []
        [(threads, _)] = Counter(fit[name] for name in typical).most_common(1)
        needs = [kernels[name].resources for name in typical if fit[name] == threads]
        vgprs, lds_bytes = max(x.vgprs for x in needs), max(x.lds_bytes for x in needs)
        room = self._resident(vgprs, lds_bytes, threads)
        return [
            name
            for name, used in ((name, kernels[name].resources) for name in fit)
            if fit[name] == threads and self._resident(used.vgprs, used.lds_bytes, threads) >= room
        ]

    def _can_join(self, form: LaunchForm) -> bool:
        """A kernel that leaves no registers for a second wave would starve the other phases."""
        used = self._manifest.kernels[form.kernel].resources
        is_lean = self._target.occupancy(used.vgprs, 0, form.block) > 1
        spills = used.scratch_bytes > backend_for(self._target).harmless_scratch_bytes
        return is_lean and not spills and not form.cooperative

    def _resident(self, vgprs: int, lds_bytes: int, threads: int) -> int:
        """How many workgroups to launch for each pool of LDS."""
        target = self._target
        lds_bytes = round_up(max(lds_bytes + target.reserved_lds_bytes, 1), target.lds_granule)
        by_registers = target.occupancy(vgprs, 0, threads) * SIMDS * target.wave_size // threads
        enough = _THREADS_IN_A_UNIT * target.compute_units_in_a_pool // threads
        return max(1, min(by_registers, target.lds_pool_bytes // lds_bytes, enough))

    def build(self, names: Sequence[str], has_limit: bool) -> Manifest | None:
        """None if it spills. If it `has_limit`, it may not be less resident than its members."""
        manifest, target = self._manifest, self._target
        kernels, threads = [manifest.kernels[name] for name in names], self.forms[names[0]][0].block
        lds_bytes = max(x.resources.lds_bytes for x in kernels)
        resident = self._resident(max(x.resources.vgprs for x in kernels), lds_bytes, threads)
        waves = -(-resident * threads // (target.wave_size * SIMDS)) if has_limit else 0
        name = fresh("persistent", set(manifest.kernels))
        shell = Shell(name, target, threads, lds_bytes, len(self._passed), waves)
        members = [Member(x.target_ir, self._early(x), self._passed_to(x)) for x in kernels]
        with mlir.new_context(), ir.Location.unknown():
            module, dynamic_lds_bytes = persistent_module(shell, members)
            target_ir = module.get_asm(print_generic_op_form=True)
        [code] = kernel_cache.run_jobs([Job(target_ir, target.name, self._fast)], self._cache)
        if isinstance(code, Error):
            raise Error(f"cannot compile the persistent kernel: {code.message}")
        if code.spilled_bytes > backend_for(target).harmless_scratch_bytes:
            return None
        assert code.resources is not None
        used = replace(code.resources, lds_bytes=code.resources.lds_bytes + dynamic_lds_bytes)
        bits = max(x.index_bits for x in kernels)
        kernel = Kernel(name, "persistent", (), "", bits, used, code.binary, "", target_ir, code.cubin)
        units = typical_gpu(target.name).compute_units
        pools = units // target.compute_units_in_a_pool
        workgroups = self._resident(used.vgprs, used.lds_bytes, threads) * pools
        phases = {x.name: Phase(self._early(x), self._footprints(x)) for x in kernels}
        persistent = Persistent(
            name, threads, dynamic_lds_bytes, workgroups, units, self._passed, phases
        )
        return replace(manifest, kernels={**manifest.kernels, name: kernel}, persistent=persistent)

    def _early(self, kernel: Kernel) -> tuple[int, ...]:
        columns = _columns(form.inputs for form in self.forms[kernel.name])
        return tuple(n for n, names in columns.items() if names <= self._settled)

    def _passed_to(self, kernel: Kernel) -> set[int]:
        forms = self.forms[kernel.name]
        columns = _columns((*x.inputs, *x.outputs, *x.partials) for x in forms)
        return {n for n, names in columns.items() if not names.isdisjoint(self._passed)}

    def _footprints(self, kernel: Kernel) -> tuple[Footprint, ...]:
        form = self.forms[kernel.name][0]
        if isinstance(form.grid, str) or not 1 < form.grid <= _MOST_TILES_TOLD_APART:
            return ()
        with mlir.new_context() as context, ir.Location.unknown():
            module = parse_generic(kernel.source, context)
            [function] = dispatch.kernels_in(module.operation)
            if dispatch.symbol(function) != kernel.name:
                return ()  # it finishes another kernel's work
            found = footprints_of(function, fast=self._fast)
            return tuple(x for x in found if x.argument not in self._early(kernel))


def _columns(rows: Iterable[Sequence[str]]) -> Mapping[int, set[str]]:
    return dict(enumerate(map(set, zip(*rows))))
