"""The command line of `rocfuse-opt`."""

import argparse
import dataclasses
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from rocfuse.passes.infra import registry
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import architecture
from rocfuse.tools import arguments, pipeline

TOOL = "rocfuse-opt"

_SWITCHES = {
    "help": "show this text",
    "version": "show the version",
    "split-input-file": "treat the chunks between '// -----' lines as separate inputs",
    "verify-diagnostics": "check the outcome against the input's expected-error comments",
    "verify-each": "verify the module after each pass; on unless =false",
    "verify-roundtrip": "check that the input reads back as it is from text and bytecode",
    "dump-pass-pipeline": "print the pipeline to standard error",
    "run-reproducer": "run the pipeline that is stored in the input",
    "mlir-pass-pipeline-local-reproducer": "make a crash reproducer of the failing pass alone",
    "emit-bytecode": "write bytecode instead of text",
    "mlir-print-op-generic": "print every op in generic form",
    "mlir-print-debuginfo": "print locations",
    "mlir-print-local-scope": "print attributes and locations in place, without aliases",
    "mlir-print-ir-before-all": "print the IR to standard error before each pass",
    "mlir-print-ir-after-all": "print the IR to standard error after each pass",
    "mlir-print-ir-after-change": "print the IR after a pass only if it has changed",
    "mlir-print-ir-after-failure": "print the IR after a pass only if the pass has failed",
    "mlir-print-ir-module-scope": "print the whole module around a nested pass too",
    "mlir-pass-statistics": "print what each pass has counted to standard error",
    "mlir-timing": "print the time of each step to standard error",
    "mlir-disable-threading": "accepted; passes always run on one thread",
    "allow-unregistered-dialect": "accepted; other dialects' generic ops always pass",
}
_LIMITS = {
    "mlir-elide-elementsattrs-if-larger": "leave out constants of more than N elements",
    "mlir-elide-resource-strings-if-larger": "leave out resources of more than N characters",
}
_PASS_LISTS = {
    "mlir-print-ir-before": "print the IR to standard error before these passes",
    "mlir-print-ir-after": "print the IR to standard error after these passes",
}
_FILES = {
    "mlir-pass-pipeline-crash-reproducer": "if a pass fails, save the input and the pipeline",
    "mlir-generate-reproducer": "save the input and the pipeline",
}
_VALUED = (
    "o",
    "arch",
    "pass-pipeline",
    "shape",
    "symbol",
    "value",
    *_LIMITS,
    *_PASS_LISTS,
    *_FILES,
)
_ALIASES = {"h": "help", "p": "pass-pipeline"}


def _parser() -> arguments.Parser:
    parser = arguments.Parser(
        prog=TOOL,
        usage=f"{TOOL} [FILE] [-o OUT] [OPTIONS] [PASSES]",
        description="Run passes on a module in hip-ep's `hip` dialect.",
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument(
        "input", metavar="FILE", nargs="?", default="-", help="text, bytecode or .onnx; - is stdin"
    )
    parser.add_argument("-o", dest="output", metavar="OUT", default="-", help="- is stdout")
    parser.add_argument("--arch", help="the target of each pass that has one, such as gfx942")
    parser.add_argument(
        "--pass-pipeline", metavar="TEXT", help="such as 'builtin.module(fuse,func.func(cse))'"
    )
    arguments.add_shape_flag(parser)
    for name, text in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    for name, text in _LIMITS.items():
        parser.add_argument(f"--{name}", metavar="N", type=count, help=text)
    for name, text in _PASS_LISTS.items():
        options: dict[str, Any] = {"action": "extend", "type": _names, "default": []}
        parser.add_argument(f"--{name}", metavar="PASS,...", help=text, **options)
    for name, text in _FILES.items():
        parser.add_argument(f"--{name}", metavar="FILE", help=text)
    return parser


def _names(text: str) -> list[str]:
    return text.split(",")


def count(text: str) -> int:
    if not 0 <= int(text) < 2**63:
        raise ValueError(text)
    return int(text)


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[pipeline.Stage]]:
    """As in LLVM's tools, a flag has one dash or two. Any flag that is no option is a pass."""
    options, files, passes = list[str](), list[str](), list[tuple[str, str]]()
    words, switches = iter(argv), {"verify-each": True}
    for word in words:
        name, equals, value = word.removeprefix("-").removeprefix("-").partition("=")
        name = _ALIASES.get(name, name)
        if word == "--":
            files += words
        elif word == "-" or not word.startswith("-"):
            files.append(word)
        elif name in _SWITCHES:
            if value.lower() not in ("", "true", "1", "false", "0"):
                raise Error(f"--{name} takes true or false, not '{value}'")
            switches[name] = value.lower() not in ("false", "0")
        elif name in _VALUED:
            flag = "-o" if name == "o" else f"--{name}"
            value = value if equals else next(words, "")
            if value in ("", "--"):
                raise Error(f"{flag} needs a value")
            options.append(f"{flag}={value}")
            passes += [(name, value)] * (name == "pass-pipeline")
        else:
            passes.append((name, value))
    if len(files) > 1:
        raise Error(f"there can be only one input, but there are {len(files)}: {', '.join(files)}")
    flags = _parser().parse_args([*options, *(f"--{x}" for x, is_on in switches.items() if is_on)])
    flags.input = files[0] if files else "-"
    if flags.arch is not None:
        architecture(flags.arch)
    stages = []
    for name, value in passes:
        if name == "pass-pipeline":
            stages += pipeline.from_pipeline(value, flags.arch)
        else:
            stages.append(pipeline.from_flag(name, value, flags.arch))
    for name in (*flags.mlir_print_ir_before, *flags.mlir_print_ir_after):
        is_known = name in (stage.name for stage in stages) or pipeline.is_pass(name)
        if not is_known:
            raise Error(f"cannot print the IR around the unknown pass '{name}'")
    if flags.run_reproducer and stages:
        raise Error("--run-reproducer takes its passes from the input, so it excludes others")
    for complaint in _without_effect(flags, stages):
        warnings.warn(complaint, stacklevel=1)
    return flags, stages


def _without_effect(flags: argparse.Namespace, stages: list[pipeline.Stage]) -> Iterator[str]:
    if (
        flags.arch is not None
        and not flags.run_reproducer
        and not any(stage.takes_arch for stage in stages)
    ):
        yield "--arch has no effect, since no pass takes its target from it"
    is_after = flags.mlir_print_ir_after_all or flags.mlir_print_ir_after
    if flags.mlir_print_ir_after_change and not is_after:
        yield "--mlir-print-ir-after-change also needs --mlir-print-ir-after or -after-all"
    if flags.mlir_pass_pipeline_local_reproducer and not flags.mlir_pass_pipeline_crash_reproducer:
        yield "a local reproducer also needs --mlir-pass-pipeline-crash-reproducer"
    is_before = flags.mlir_print_ir_before_all or flags.mlir_print_ir_before
    is_dumping = is_before or is_after or flags.mlir_print_ir_after_failure
    for name in _LIMITS if flags.emit_bytecode and not is_dumping else ():
        if getattr(flags, name.replace("-", "_")) is not None:
            yield f"--{name} has no effect on bytecode"


def help_text() -> str:
    lines = [_parser().format_help(), 'passes, run in the order given, as --pass="a=1 b=x,y":']
    for flag, kind in registry.all_passes().items():
        lines += textwrap.wrap(
            registry.summary(kind),
            100,
            initial_indent=f"  --{flag} ".ljust(24),
            subsequent_indent=" " * 24,
        )
        lines += (f"{'':26}{name}={_default(f)}" for name, f in registry.options_of(kind).items())
    lines += ["", "MLIR's own passes, such as --canonicalize and --cse, are flags too.", ""]
    return "\n".join(lines)


def _default(field: dataclasses.Field[object]) -> str:
    value = field.default
    if value is dataclasses.MISSING or value is None:
        return "..."
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(getattr(value, "value", value))
