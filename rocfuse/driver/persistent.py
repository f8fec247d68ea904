"""Giving a Program its persistent kernel, which is made from the kernels that it already has."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.syntax.generic import parse_generic
from rocfuse.lowering.backends import backend_for
from rocfuse.lowering.codegen import kernel_cache
from rocfuse.lowering.codegen.jobs import Job
from rocfuse.lowering.lower import footprints_of
from rocfuse.lowering.persistent.kernel import Shell, persistent_module
from rocfuse.lowering.persistent.phase import Member
from rocfuse.mlir import ir
from rocfuse.runtime.format.manifest import Footprint, Kernel, Manifest, Persistent, Phase
from rocfuse.runtime.format.tasks import MOST_ARGUMENTS, task_words
from rocfuse.runtime.format.template import LaunchForm, Template
from rocfuse.storage.cache import Cache
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import SIMDS, architecture, round_up
from rocfuse.targets.products import typical_gpu
from rocfuse.types.state import length_buffer

_THREADS_IN_A_UNIT = 512
"""Registers are kept for so many. More would only stand ready for phases that are far off."""
_MOST_ROUNDS = 8
"""A launch that fills the GPU more often than this hardly feels its start, and stays apart."""
_MOST_PASSED = 256
"""Their addresses take half of the 4 KiB that a kernel's arguments may have."""
_MOST_TILES_TOLD_APART = 1024
_OWN_REGISTERS, _MOST_SPARE_REGISTERS = 16, 64


def with_persistent_kernel(
    manifest: Manifest, template: Template, fast: bool, cache: Cache | None
) -> Manifest:
    """The manifest stays as it is unless two of its launches can be phases."""
    builder = _Builder(manifest, template, fast, cache)
    names = builder.candidates()
    while sum(1 if x.repeats == 1 else 2 for name in names for x in builder.forms[name]) > 1:
        if built := builder.build(names, is_greedy=True) or builder.build(names, is_greedy=False):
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
            self.forms[form.kernel].append(form)
        roles = {name: buffer.role for name, buffer in manifest.buffers.items()}
        lengths = {length_buffer(x.length) for x in manifest.state or () if x.length}
        self._settled = {n for n, role in roles.items() if role in ("weight", "input")} | lengths
        moving = [name for name, role in roles.items() if role in ("input", "output", "carried")]
        self._passed = tuple(moving[:_MOST_PASSED])

    def candidates(self) -> list[str]:
        """The kernels of typical shapes decide how much the others may use."""
        fit = [name for name, forms in self.forms.items() if self._can_join(forms[0])]
        launched = {launch.kernel for launch in self._manifest.launches}
        if not (typical := [name for name in fit if name in launched]):
            return []
        room = self._resident(typical)
        return [name for name in fit if self._resident([*typical, name]) >= room]

    def build(self, names: Sequence[str], is_greedy: bool) -> Manifest | None:
        """None if it spills. A greedy one holds more early, within its members' occupancy."""
        manifest, target = self._manifest, self._target
        kernels, resident = [manifest.kernels[name] for name in names], self._resident(names)
        threads = self._threads(names)
        waves = -(-resident * threads // (target.wave_size * SIMDS)) if is_greedy else 0
        limit = target.vgprs_per_simd // waves - _OWN_REGISTERS if is_greedy else 0
        numbered = (f"persistent{f'_{n}' * bool(n)}" for n in count())
        name = next(name for name in numbered if name not in manifest.kernels)
        lds_bytes = max(x.resources.lds_bytes for x in kernels)
        arguments = max(self.forms[x][0].argument_count for x in names)
        shell = Shell(name, target, threads, lds_bytes, arguments, len(self._passed), waves)
        with mlir.new_context(), ir.Location.unknown():
            module, dynamic = persistent_module(shell, [self._member(x, limit) for x in kernels])
            target_ir = module.get_asm(print_generic_op_form=True)
        [code] = kernel_cache.run_jobs([Job(target_ir, target.name, self._fast)], self._cache)
        if isinstance(code, Error):
            raise Error(f"cannot compile the persistent kernel: {code.message}")
        if code.spilled_bytes > backend_for(target).harmless_scratch_bytes:
            return None
        assert code.resources is not None
        used = replace(code.resources, lds_bytes=code.resources.lds_bytes + dynamic)
        bits = max(x.index_bits for x in kernels)
        own = Kernel(name, "persistent", (), "", bits, used, code.binary, "", target_ir, code.cubin)
        pools = typical_gpu(target.name).compute_units // target.compute_units_in_a_pool
        phases = {x.name: Phase(self._settled_in(x), self._footprints(x)) for x in kernels}
        most_tiles = _MOST_ROUNDS * resident * pools
        persistent = Persistent(name, threads, dynamic, arguments, most_tiles, self._passed, phases)
        return replace(manifest, kernels={**manifest.kernels, name: own}, persistent=persistent)

    def _can_join(self, form: LaunchForm) -> bool:
        """A kernel that leaves a SIMD no registers for a second wave would starve the others."""
        used = self._manifest.kernels[form.kernel].resources
        is_lean = self._target.occupancy(used.vgprs, 0, form.block) > 1
        spills = used.scratch_bytes > backend_for(self._target).harmless_scratch_bytes
        fits = form.block <= _THREADS_IN_A_UNIT and form.argument_count <= MOST_ARGUMENTS
        return is_lean and fits and not spills and not form.cooperative

    def _threads(self, names: Sequence[str]) -> int:
        """Each word of a task is loaded by a thread of its own."""
        return max(task_words(MOST_ARGUMENTS), *(self.forms[name][0].block for name in names))

    def _resident(self, names: Sequence[str]) -> int:
        """How many workgroups, each fit for any of these kernels, should share a pool of LDS."""
        target, needs = self._target, [self._manifest.kernels[name].resources for name in names]
        threads = self._threads(names)
        lds_bytes = max(1, target.reserved_lds_bytes + max(x.lds_bytes for x in needs))
        by_lds = target.lds_pool_bytes // round_up(lds_bytes, target.lds_granule)
        waves = target.occupancy(max(x.vgprs for x in needs), 0, threads) * SIMDS
        enough = _THREADS_IN_A_UNIT * target.compute_units_in_a_pool
        return max(1, min(by_lds, min(waves * target.wave_size, enough) // threads))

    def _member(self, kernel: Kernel, registers: int) -> Member:
        forms = self.forms[kernel.name]
        columns = _columns((*x.inputs, *x.outputs, *x.partials) for x in forms)
        passed = {
            position: [number for number, name in enumerate(self._passed) if name in names]
            for position, names in enumerate(columns)
        }
        spare = min(max(0, registers - kernel.resources.vgprs), _MOST_SPARE_REGISTERS)
        return Member(kernel.target_ir, forms[0].block, self._settled_in(kernel), passed, spare)

    def _settled_in(self, kernel: Kernel) -> tuple[int, ...]:
        columns = _columns(form.inputs for form in self.forms[kernel.name])
        return tuple(n for n, names in enumerate(columns) if names <= self._settled)

    def _footprints(self, kernel: Kernel) -> tuple[Footprint, ...]:
        grid, settled = self.forms[kernel.name][0].grid, self._settled_in(kernel)
        if isinstance(grid, str) or not 1 < grid <= _MOST_TILES_TOLD_APART:
            return ()
        with mlir.new_context() as context, ir.Location.unknown():
            module = parse_generic(kernel.source, context)
            [function] = dispatch.kernels_in(module.operation)
            if dispatch.symbol(function) != kernel.name:
                return ()  # it finishes another kernel's work
            found = footprints_of(function, fast=self._fast)
            return tuple(x for x in found if x.argument not in settled)


def _columns(rows: Iterable[Sequence[str]]) -> list[set[str]]:
    return [set(column) for column in zip(*rows)]
