"""What `rocfuse-opt` says about its passes on standard error, in the words of `mlir-opt`."""

import argparse
import hashlib
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from rocfuse import mlir
from rocfuse.dialects import dispatch, verifier
from rocfuse.dialects.syntax import printer
from rocfuse.mlir import ir
from rocfuse.tools import upstream
from rocfuse.tools.pipeline import Stage

_RULE = f"==={'-' * 73}==="


def printing_options(flags: argparse.Namespace) -> dict[str, Any]:
    return {
        "generic": flags.mlir_print_op_generic,
        "debug_info": flags.mlir_print_debuginfo,
        "local_scope": flags.mlir_print_local_scope,
        "large_elements_limit": flags.mlir_elide_elementsattrs_if_larger,
        "large_resource_limit": flags.mlir_elide_resource_strings_if_larger,
    }


class Instruments:
    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags = flags
        self._seconds: dict[str, float] = defaultdict(float)
        self._statistics: list[tuple[Stage, list[str]]] = []

    def run(self, stage: Stage, module: ir.Module) -> None:
        """Run a pass and then the verifier, whose failure counts as the pass's."""
        flags = self._flags
        if flags.mlir_print_ir_before_all or stage.name in flags.mlir_print_ir_before:
            self._dump("Before {}", stage, _subjects(stage, module))
        is_shown = flags.mlir_print_ir_after_all or stage.name in flags.mlir_print_ir_after
        only_changed = is_shown and flags.mlir_print_ir_after_change
        before = set(map(_fingerprint, _subjects(stage, module))) if only_changed else set()
        try:
            with mlir.located(module.operation.location):
                with self.timed(stage.label):
                    self._run_and_count(stage, module)
                if flags.verify_each:
                    with self.timed("Verifier"):
                        verifier.verify(module)
        except Exception:
            if is_shown or flags.mlir_print_ir_after_failure:
                self._dump("After {} Failed", stage, _subjects(stage, module))
            raise
        if is_shown and not flags.mlir_print_ir_after_failure:
            subjects = _subjects(stage, module)
            changed = [op for op in subjects if not before or _fingerprint(op) not in before]
            self._dump("After {}", stage, changed)

    def _run_and_count(self, stage: Stage, module: ir.Module) -> None:
        if not self._flags.mlir_pass_statistics:
            stage.run(module, self._flags.verify_each)
        elif stage.own is None:
            with upstream.statistics() as lines:
                self._statistics.append((stage, lines))
                upstream.run(stage.element, module, self._flags.verify_each, counts=True)
        else:
            before = _census(module)
            stage.run(module)
            self._statistics.append((stage, _counters(before, _census(module))))

    def _dump(self, when: str, stage: Stage, subjects: Sequence[ir.Operation]) -> None:
        for op in subjects:
            title, text = stage.description
            banner, options = f"{when.format(title)}: {text}", printing_options(self._flags)
            place = ""
            if self._flags.mlir_print_ir_module_scope:
                symbol = f": @{dispatch.symbol(op)}" if "sym_name" in op.attributes else ""
                place = f" ('{op.name}' operation{symbol})"
                while op.parent is not None:
                    op = op.parent
            options["local_scope"] |= op.parent is not None
            print(f"// -----// IR Dump {banner}{place} //----- //", file=sys.stderr, flush=True)
            printer.write_module(op, sys.stderr.buffer.write, **options)
            sys.stderr.buffer.write(b"\n" * (1 if op.parent is not None else 2))
            sys.stderr.buffer.flush()

    @contextmanager
    def timed(self, step: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[step] += time.perf_counter() - start

    def report_statistics(self) -> None:
        """Report the passes that have run since the last call."""
        lines: list[str] = []
        for anchors, entries in groupby(self._statistics, lambda entry: entry[0].anchors):
            lines += (f"{'  ' * depth}'{name}' Pipeline" for depth, name in enumerate(anchors))
            indent = "  " * len(anchors)
            for stage, counters in entries:
                lines += (indent + stage.description[0], *(f"{indent}  {x}" for x in counters))
        self._statistics.clear()
        _report("Pass statistics report", [*lines, ""])

    def report_times(self) -> None:
        total = sum(self._seconds.values())
        lines = [f"  Total Execution Time: {total:.4f} seconds", ""]
        lines.append("  ----Wall Time----  ----Name----")
        for name, taken in (*self._seconds.items(), ("Total", total)):
            lines.append(f"  {taken:8.4f} ({100 * taken / total:5.1f}%)  {name}")
        _report("Execution time report", lines)


def dump_pipeline(stages: Sequence[Stage]) -> None:
    items: list[str] = []
    for anchors, group in groupby(stages, lambda stage: stage.anchors):
        texts = [stage.description[1] for stage in group]
        for name in reversed(anchors):
            texts = [_enclosed(name, ",\n".join(texts))]
        items += texts
    whole = _enclosed("builtin.module", ",\n".join(items))
    print(f"Pass Manager with {len(items)} passes:\n{whole}", file=sys.stderr)


def _enclosed(anchor: str, text: str) -> str:
    return "\n".join([f"{anchor}(", *(f"  {line}" for line in text.splitlines()), ")"])


def _report(title: str, lines: Sequence[str]) -> None:
    heading = f"... {title} ...".center(80).rstrip()
    print("\n".join([_RULE, heading, _RULE, *lines]), file=sys.stderr)


def _subjects(stage: Stage, module: ir.Module) -> list[ir.Operation]:
    """The ops that a pass runs on."""
    ops = [module.operation]
    for name in stage.anchors:
        blocks = (block for op in ops for region in op.regions for block in region.blocks)
        inner = (op for block in blocks for op in mlir.ops_in(block))
        ops = [op for op in inner if op.name == name or (name == "any" and len(op.regions))]
    return ops


def _fingerprint(op: ir.Operation) -> bytes:
    """Local scope leaves out the resources' data, for which their names can stand."""
    options = {"print_generic_op_form": True, "enable_debug_info": True, "use_local_scope": True}
    return hashlib.sha256(op.get_asm(binary=True, **options)).digest()


def _census(module: ir.Module) -> Counter[str]:
    return Counter(op.name for op in mlir.ops_within(module.operation))


def _counters(before: Counter[str], after: Counter[str]) -> list[str]:
    """For each kind of op, how many more or fewer one of our passes leaves."""
    rows = [
        (str(count), f"num-{verb}-{name}", f"Net number of operations {verb}")
        for verb, counts in (("added", after - before), ("removed", before - after))
        for name, count in sorted(counts.items())
    ]
    digits, width = (max((len(row[n]) for row in rows), default=0) for n in (0, 1))
    return [f"(S) {n:>{digits}} {name:{width}} - {meaning}" for n, name, meaning in rows]
