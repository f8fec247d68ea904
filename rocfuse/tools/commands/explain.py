"""Show each kernel's ops, cost and resources, and why each other edge is unfused.

Times are modelled for a typical card of the target, not measured.
"""

import argparse
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rocfuse.explain import html, plan_format
from rocfuse.explain.parts import Part, parts_of
from rocfuse.explain.records import Edge, Explained, LaunchFacts, SourceOp, read_report
from rocfuse.explain.stages import caveat, stage_texts
from rocfuse.explain.variants import launch_rows, symbol_rows, variant_rows
from rocfuse.runtime.format.template import Template
from rocfuse.runtime.gpu.devices import DEFAULT_ARCH, arch_for
from rocfuse.runtime.report import report
from rocfuse.runtime.shapes.planner import spelled
from rocfuse.runtime.shapes.resolving import LaunchList
from rocfuse.runtime.timeline import timelines
from rocfuse.support import files
from rocfuse.support.errors import Error
from rocfuse.tools.commands.devices import add_device_flag
from rocfuse.tools.commands.model import add_model_arguments, load_or_compile
from rocfuse.tools.commands.tensors import add_at_flag, gather_inputs, parse_values
from rocfuse.tools.display import counted, print_table, printable, size

_MANY_LAUNCHES = 12
"""Fewer are read more easily than a table of their parts."""
_SMALLEST_PART = 0.03
"""A part is listed if it has this share of the time or of the weights."""
_BAR = 40
"""The characters that stand for a whole persistent launch."""
_UNSET_OPTION = re.compile(r",\w+=(0|-1)(?=,|$)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_at_flag(parser)
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")
    parser.add_argument("--html", metavar="FILE", type=Path, help="write a page for a browser")
    parser.add_argument(
        "--save-plan", metavar="FILE", type=Path, help="write the plan, to edit and give to --plan"
    )
    parser.add_argument(
        "--timeline", action="store_true", help="run a persistent kernel, and show when phases ran"
    )
    add_device_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    asked: dict[files.Kind, Path] = {"page": arguments.html, "plan": arguments.save_plan}
    outputs = {kind: path for kind, path in asked.items() if path}
    values = parse_values(arguments.at)
    if arguments.timeline:
        if outputs or arguments.json:
            raise Error("--timeline takes no --json, --html or --save-plan")
        _print_timelines(arguments)
        return 0
    if arguments.device is not None:
        raise Error("--device is for --timeline")
    if values and outputs:
        raise Error("--html and --save-plan are for the typical values, and take no --at")
    program = load_or_compile(arguments, lambda: DEFAULT_ARCH)
    for kind, path in outputs.items():
        files.claim(path, kind)  # neither is written if the other is refused
    if values:
        _print_plan(program.planner.at(values), program.manifest.template, arguments.json)
        return 0
    facts = program.report()
    if arguments.html:
        html.write(arguments.html, read_report(facts), arguments.model.name)
    if arguments.save_plan:
        plan_format.write(arguments.save_plan, read_report(facts).graph)
    if arguments.json:
        print(json.dumps(facts, indent=2))
    elif outputs:
        print(_summary(read_report(facts)))
    else:
        _print_tables(read_report(facts))
        if program.manifest.template is not None:
            _print_template(program.manifest.template)
    return 0


def _summary(explained: Explained) -> str:
    launches = explained.launches
    moved = sum(launch.bytes_read + launch.bytes_written for launch in launches)
    values = ", ".join(f"{x.name} = {x.typical}" for x in explained.symbols)
    totals = printable(
        f"{explained.arch}{values and ' with '}{values}: "
        f"{counted(len(explained.graph.ops), 'op')} in "
        f"{counted(explained.launch_count, 'launch')} of "
        f"{counted(len(explained.kernels), 'kernel')}, "
        f"{size(moved)} moved, {size(sum(explained.weights))} of weights, "
        f"{size(explained.workspace_bytes)} of workspace, "
        f"{explained.modelled_us:.1f} us modelled on {explained.product.name}"
    )
    return "\n".join(filter(None, (totals, _joined(explained), caveat(explained.stages))))


def _joined(explained: Explained) -> str:
    if not explained.stretches:
        return ""
    ranges = ", ".join(f"{first}-{last}" for first, last in explained.stretches)
    left = explained.launch_count - sum(last - first for first, last in explained.stretches)
    return (
        f"A persistent kernel joins launches {ranges}, which leaves {counted(left, 'launch')}. "
        "Times are modelled for launches apart."
    )


def _print_timelines(arguments: argparse.Namespace) -> None:
    arguments.input, arguments.seed = [], 0
    with load_or_compile(arguments, lambda: arch_for(arguments.device)) as program:
        found = timelines(program, gather_inputs(arguments, program, True), arguments.device)
    for timeline in found:
        scale = _BAR / max(x.ended for x in timeline)
        rows = (
            (number, x.kernel, x.tiles, *(f"{t * 1e6:.1f}" for t in (x.started, x.ended)), bar)
            for number, x in enumerate(timeline)
            for bar in [("." * int(x.started * scale)).ljust(math.ceil(x.ended * scale), "#")]
        )
        print_table((">phase", "kernel", ">tiles", ">from us", ">to us", "when"), rows)
        print()
    print(f"{counted(len(found), 'persistent launch')}, by the clock inside the kernel.")


def _print_tables(explained: Explained) -> None:
    ops = explained.ops
    print(_summary(explained), end="\n\n")
    model = parts_of(explained)
    if len(explained.launches) >= _MANY_LAUNCHES and any(part.children for part in model.children):
        columns = ("part", ">launches", ">modelled us", ">share", ">weights")
        print_table(columns, _part_rows(model, explained))
        print()
    if len(explained.stages) > 1:
        print_table(("stage", ">launches", ">modelled us", "then"), _stage_rows(explained))
        print()
    print_table(
        (">launch", "kernel", ">bytes", ">modelled us", "source ops"),
        (
            (
                _numbers([launch]),
                launch.kernel,
                size(launch.bytes_read + launch.bytes_written),
                f"{launch.modelled_us:.1f}",
                _source_ops(launch, explained),
            )
            for launch in explained.launches
        ),
    )
    print()
    print_table(
        ("kernel", ">launches", ">VGPRs", ">LDS", ">scratch", ">waves/SIMD", "origin", "config"),
        _kernel_rows(explained),
    )
    for recurrence in explained.recurrences:
        op = ops[recurrence.op]
        place = f" at {op.place}" if op.place else ""
        verdict = f"per step, since {recurrence.reason}" if recurrence.reason else "as one launch"
        print("", printable(f"{op.id}{place} runs {verdict}"), sep="\n")
    print(f"\n{counted(len(explained.unfused), 'unfused edge')}")
    by_reason = defaultdict(list)
    for edge in explained.unfused:
        by_reason[edge.reason].append(edge)
    for reason, edges in sorted(by_reason.items(), key=lambda item: -len(item[1])):
        print("", printable(f"{reason} ({len(edges)}): {edges[0].explanation}"), sep="\n")
        print_table((">edges", "from", "to", "the first of them"), _edge_rows(edges, ops))


def _print_template(template: Template) -> None:
    if template.symbols:
        print()
        print_table(("symbol", ">least", ">typical", ">most"), symbol_rows(template))
    if rows := list(variant_rows(template)):
        print()
        print_table(("variant", "launched"), rows)


def _print_plan(plan: LaunchList, template: Template | None, as_json: bool) -> None:
    manifest = plan.manifest
    if as_json:
        # The compiler's notes and modelled times hold only for the typical values.
        facts = report(replace(manifest, explanation={}), template, plan.dispatches)
        print(json.dumps(facts, indent=2))
        return
    launches, workspace = counted(len(manifest.launches), "launch"), size(manifest.workspace_bytes)
    summary = f"{manifest.arch} with {spelled(plan.values)}: {launches}, {workspace} of workspace"
    print(printable(summary), end="\n\n")
    rows = (
        (kernel.name, count, grid, size(moved), kernel.index_bits, _short(kernel.perf_config))
        for kernel, count, grid, moved in launch_rows(manifest)
    )
    print_table(("kernel", ">launches", ">workgroups", ">bytes", ">index bits", "config"), rows)


def _short(config: str) -> str:
    return _UNSET_OPTION.sub("", config).replace(",", " ")


def _numbers(launches: Sequence[LaunchFacts]) -> str:
    """They follow each other."""
    if not launches:
        return "none"
    first, last = launches[0].number, launches[-1].number + launches[-1].repeats - 1
    return f"{first}-{last}" if first < last else str(last)


def _source_ops(launch: LaunchFacts, explained: Explained) -> str:
    listed, op = " ".join(launch.source_ops), explained.main_op(launch)
    if not listed:
        is_output = set(launch.outputs).isdisjoint(explained.inputs)
        return "none: it copies to an output" if is_output else "none: it advances the state"
    return f"{listed} at {op.place}" if op and op.place else listed


def _part_rows(whole: Part, explained: Explained, indent: str = "") -> Iterator[tuple[object, ...]]:
    """The larger parts of `whole`, each with its own below it. Repeats stay folded."""
    for part in whole.children:
        launches = [explained.launches[n] for n in part.launches()]
        time, weights = sum(x.modelled_us for x in launches), explained.weight_bytes(launches)
        share = time / (explained.modelled_us or 1)
        if max(share, weights / (sum(explained.weights) or 1)) < _SMALLEST_PART:
            continue
        name, count = part.label or launches[0].kernel, sum(x.repeats for x in launches)
        copies = f" x{len(part.children)}" if part.kind == "repeat" else ""
        yield indent + name + copies, count, f"{time:.1f}", f"{share:.0%}", size(weights)
        if not copies:
            yield from _part_rows(part, explained, indent + "  ")


def _stage_rows(explained: Explained) -> Iterator[tuple[object, ...]]:
    for stage in stage_texts(explained.stages):
        launches = [x for x in explained.launches if x.stage == stage.number]
        name = f"{'  ' * stage.depth}{stage.number} {stage.role}".rstrip()
        first, *others = stage.ends or [""]
        yield name, _numbers(launches), f"{sum(x.modelled_us for x in launches):.1f}", first
        yield from (("", "", "", end) for end in others)


def _kernel_rows(explained: Explained) -> Iterator[tuple[object, ...]]:
    counts = Counter[str]()
    for launch in explained.launches:
        counts[launch.kernel] += launch.repeats
    for name, kernel in explained.kernels.items():
        memory = size(kernel.lds_bytes), size(kernel.scratch_bytes)
        occupancy = f"{kernel.occupancy}/{explained.product.most_occupancy}"
        config = _short(kernel.perf_config)
        yield name, counts[name], kernel.vgprs, *memory, occupancy, kernel.config_origin, config


def _edge_rows(edges: list[Edge], ops: Mapping[str, SourceOp]) -> Iterator[tuple[object, ...]]:
    """Merge all edges between the same two kinds of op into one row, as a model's layers repeat."""
    alike = defaultdict(list)
    for edge in edges:
        alike[ops[edge.producer].name, ops[edge.consumer].name].append(edge)
    for names, (first, *others) in alike.items():
        consumer = ops[first.consumer]
        place = f" at {consumer.place}" if consumer.place else ""
        yield 1 + len(others), *names, f"{first.producer} -> {first.consumer}{place}"
