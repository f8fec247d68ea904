"""Turns target IR into Code, once, since walking the bindings is slower than running an op."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rocfuse import mlir
from rocfuse.checking.simulator import (
    atomics,
    barriers,
    buffers,
    control,
    copies,
    floats,
    integers,
    matrix,
    memory,
    moves,
    permutes,
    pointers,
    threads,
    transposes,
    waiting,
)
from rocfuse.checking.simulator.addressing import Region
from rocfuse.checking.simulator.chips import Chip
from rocfuse.checking.simulator.code import BATCH, Code, CodeStep, link
from rocfuse.checking.simulator.faults import SimulationFault, Unsupported
from rocfuse.checking.simulator.semantics import (
    Constant,
    Conversion,
    Function,
    Meaning,
    Pure,
    Rule,
    describe,
    integer_attribute,
    integers_attribute,
)
from rocfuse.checking.simulator.values import ValueType, type_of
from rocfuse.dialects.syntax.generic import parse_generic
from rocfuse.mlir import ir

_RULES: dict[str, Rule] = {
    **integers.RULES,
    **floats.RULES,
    **moves.RULES,
    **memory.RULES,
    **pointers.RULES,
    **buffers.RULES,
    **copies.RULES,
    **transposes.RULES,
    **barriers.RULES,
    **threads.RULES,
    **permutes.RULES,
    **matrix.RULES,
    **atomics.RULES,
}
_CHOICES = ("scf.if", "scf.for", "scf.while", "arith.select")
_LDS_ALIGNMENT = 128


@dataclass(frozen=True)
class Translation:
    name: str
    chip: Chip
    parameters: tuple[ValueType, ...]
    """A memref has one extent and a scalar has none."""
    static_lds_bytes: int
    known_block: tuple[int, ...] | None
    known_grid: tuple[int, ...] | None
    code: Code
    faults: tuple[int, ...]
    """The parameters that point to words of faults. Unlike flags, they may be left set."""


def translate(target_ir: str) -> Translation:
    with mlir.new_context() as context, mlir.native_errors():
        module = parse_generic(target_ir, context)
        gpu_module = _only(module.operation, "gpu.module")
        function = _only(gpu_module, "gpu.func")
        name = function.attributes["sym_name"].value
        try:
            chip = _chip_of(gpu_module)
            lds, lds_bytes = _lay_out_lds(gpu_module)
            parameters = tuple(map(type_of, mlir.body_of(function).arguments))
            code = _Translator(chip, lds).translate(function)
        except Unsupported as refusal:
            raise SimulationFault(f"kernel '{name}': {refusal}") from None
        block, grid = (
            tuple(integers_attribute(function, key)) if key in function.attributes else None
            for key in ("known_block_size", "known_grid_size")
        )
        marks = function.attributes.get("arg_attrs") or ()
        faults = tuple(n for n, mark in enumerate(marks) if "rocfuse.faults" in mark)
        return Translation(name, chip, parameters, lds_bytes, block, grid, code, faults)


def _only(parent: ir.Operation, name: str) -> ir.Operation:
    found = [op for op in mlir.ops_in(mlir.body_of(parent)) if op.name == name]
    if len(found) != 1:
        raise SimulationFault(f"target IR must have one {name}, and this has {len(found)}")
    return found[0]


def _chip_of(gpu_module: ir.Operation) -> Chip:
    targets = str(gpu_module.attributes["targets"]) if "targets" in gpu_module.attributes else ""
    names = re.findall(r'chip = "([^":]*)', targets)
    if len(names) != 1:
        raise Unsupported("the gpu.module must have one target that names a chip")
    return Chip.named(names[0])


def _lay_out_lds(gpu_module: ir.Operation) -> tuple[dict[str, Region], int]:
    views, end = {}, 0
    for op in mlir.ops_in(mlir.body_of(gpu_module)):
        if op.name == "memref.global":
            name, memref = op.attributes["sym_name"].value, op.attributes["type"].value
            if not str(memref).endswith((", 3>", "<workgroup>>")):
                raise Unsupported(f"global @{name} is not in LDS")
            itemsize = memref.element_type.width // 8
            size, alignment = (
                memref.shape[0] * itemsize,
                integer_attribute(op, "alignment", itemsize),
            )
            views[name] = Region(f"LDS @{name}", end, size, min(alignment, _LDS_ALIGNMENT))
            end += size + -size % _LDS_ALIGNMENT
    return views, end


class _Translator:
    """Methods that meet a region yield its block, and go on once that has been translated."""

    def __init__(self, chip: Chip, lds: dict[str, Region]) -> None:
        self._chip = chip
        self._lds = lds
        self._presets: dict[int, Any] = {BATCH: None}
        self._levels: list[list[CodeStep]] = [[]]
        """The steps so far of the kernel's body, and of each loop that is still open."""
        self._level_of: dict[int, int] = {}
        self._fresh = itertools.count(BATCH + 1)
        self._numbers: dict[ir.Value, int] = {}
        self._converted: dict[tuple[int, Conversion], int] = {}
        """Conversions made since the last control step, which are sure to have been run."""

    def translate(self, function: ir.Operation) -> Code:
        if len(function.regions[0].blocks) != 1:
            raise Unsupported("a kernel must be one block")
        body = mlir.body_of(function)
        self._presets.update(dict.fromkeys(self._define(body.arguments)))
        unfinished = [self._block(body)]
        while unfinished:
            if (inner := next(unfinished[-1], None)) is None:
                unfinished.pop()
            else:
                unfinished.append(self._block(inner))
        return link(self._levels[0], self._presets)

    def _block(self, block: ir.Block) -> Iterator[ir.Block]:
        for op in mlir.ops_in(block):
            name = op.name
            if name in _CHOICES and any(map(_is_memory, (*op.operands, *op.results))):
                problem = "a choice between memrefs or pointers is not supported"
                raise Unsupported(f"{describe(op)}: {problem}")
            if name == "scf.if":
                yield from self._if(op)
            elif name == "scf.for":
                yield from self._for(op)
            elif name == "scf.while":
                yield from self._while(op)
            elif name not in ("scf.yield", "scf.condition"):
                try:
                    self._emit(op, self._meaning(op, name))
                except Unsupported as refusal:
                    raise Unsupported(f"{describe(op)}: {refusal}") from None

    def _meaning(self, op: ir.Operation, name: str) -> Meaning:
        if name == "memref.get_global":
            return Constant(self._lds[op.attributes["name"].value])
        if name == "llvm.call_intrinsic" and op.attributes["intrin"].value in _RULES:
            name = op.attributes["intrin"].value
        if name not in _RULES:
            raise Unsupported("unknown op")
        foreign = ("rocdl.", "amdgpu.") if self._chip.is_nvidia else ("nvgpu.", "nvvm.")
        if name.startswith(foreign):
            raise Unsupported(f"{self._chip.name} has no such instruction")
        return _RULES[name](op, self._chip)

    def _emit(self, op: ir.Operation, meaning: Meaning) -> None:
        results = self._define(op.results)
        if isinstance(meaning, Constant):
            self._presets.update(dict.fromkeys(results, meaning.value))
            return
        is_pointer = op.name == "llvm.inttoptr"
        operands = self._use([pointers.memref_behind(op)] if is_pointer else op.operands)
        for i, conversion in enumerate(meaning.conversions):
            if conversion is not None:
                operands[i] = self._convert(operands[i], conversion)
        if isinstance(meaning, Pure):
            self._hoist(CodeStep(meaning.function, operands, results))
        else:
            self._append(CodeStep(meaning.function, [BATCH, *operands], results, describe(op)))

    def _convert(self, value: int, conversion: Conversion) -> int:
        if (value, conversion) not in self._converted:
            result = self._converted[value, conversion] = next(self._fresh)
            self._hoist(CodeStep(conversion, [value], [result]))
        return self._converted[value, conversion]

    def _hoist(self, step: CodeStep) -> None:
        """Put a pure step ahead of every loop in which its operands do not change."""
        self._append(step, max(self._level_of.get(value, 0) for value in step.operands))

    def _append(self, step: CodeStep, level: int | None = None) -> None:
        level = len(self._levels) - 1 if level is None else level
        self._levels[level].append(step)
        self._level_of.update(dict.fromkeys(step.results, level))

    def _if(self, op: ir.Operation) -> Iterator[ir.Block]:
        test = self._control(control.enter_then, op.operands)
        yield from self._branch(op.regions[0].blocks[0])
        if len(op.regions[1].blocks):
            test.otherwise = self._control(control.enter_else)
            test = test.otherwise
            yield from self._branch(op.regions[1].blocks[0])
        test.otherwise = self._control(control.leave, results=op.results)

    def _branch(self, block: ir.Block) -> Iterator[ir.Block]:
        yield block
        if values := _yielded(block):
            self._control(control.yield_from_branch, values)

    def _for(self, op: ir.Operation) -> Iterator[ir.Block]:
        body = mlir.body_of(op)
        self._levels.append([])
        enter = partial(control.enter_loop, "unsignedCmp" in op.attributes)
        self._control(enter, op.operands).origin = describe(op)
        test = self._control(control.loop_continues)
        self._control(control.loop_arguments, results=body.arguments)
        yield body
        self._control(control.yield_from_loop, _yielded(body)).otherwise = test
        loop = self._levels.pop()
        self._levels[-1] += loop
        test.otherwise = self._control(control.leave, results=op.results)

    def _while(self, op: ir.Operation) -> Iterator[ir.Block]:
        before, after = (region.blocks[0] for region in op.regions)
        self._levels.append([])
        self._control(waiting.enter, op.operands)
        start = self._control(waiting.before_arguments, results=before.arguments)
        yield before
        test = self._control(waiting.continues, _yielded(before))
        self._control(waiting.after_arguments, results=after.arguments)
        yield after
        self._control(waiting.end_round, _yielded(after)).origin = describe(op)
        self._control(waiting.repeat).otherwise = start
        loop = self._levels.pop()
        self._levels[-1] += loop
        test.otherwise = self._control(control.leave, results=op.results)

    def _control(
        self, function: Function, operands: Iterable[ir.Value] = (), results: Any = ()
    ) -> CodeStep:
        self._converted.clear()
        step = CodeStep(function, [BATCH, *self._use(operands)], self._define(results))
        self._append(step)
        return step

    def _use(self, values: Iterable[ir.Value]) -> list[int]:
        return [self._numbers[value] for value in values]

    def _define(self, values: Sequence[ir.Value]) -> list[int]:
        return [self._numbers.setdefault(values[i], next(self._fresh)) for i in range(len(values))]


def _is_memory(value: ir.Value) -> bool:
    return str(value.type).startswith(("memref", "!llvm.ptr"))


def _yielded(block: ir.Block) -> list[ir.Value]:
    return list(block.operations[len(block.operations) - 1].operands)
