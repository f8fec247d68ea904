"""Rewrite the parts of the docs that are generated from the code.

Such a part lies between `<!-- generated: WHAT ARGUMENTS -->` and `<!-- end -->`.
"""

import re
import shlex
import textwrap
from collections.abc import Iterable
from pathlib import Path

from rocfuse.dialects.definition import Attribute, Kind
from rocfuse.dialects.ops import formula, opaque
from rocfuse.dialects.table import TABLE
from rocfuse.embedding import parse, to_text
from rocfuse.frontends.hip import expansions
from rocfuse.frontends.tosa.conversion import RULES
from rocfuse.tools import pipeline
from rocfuse.types.datatypes import ALL_TYPES, BYTES, FLOATS, FP8, INTEGERS, MOVABLE, NUMBERS, DType

ROOT = Path(__file__).parents[1]

_PART = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_TYPE_SETS = {ALL_TYPES: "all", NUMBERS: "numbers", FLOATS: "floats", INTEGERS: "integers"}
_TYPE_SETS |= {MOVABLE: "all, fp8", BYTES | FP8: "i8, si8, ui8, fp8"}
_NOISE = {
    r".*(tensor\.empty|ub\.poison).*\n": "",
    r"%\w+: !hip\.context, ": "",
    r"(?<=\w)\(%\w+\)(?= ins| @)": "",
    r" outs\(.*?\)": "",
    r"( \w+\(%[^:)]*) : .*?\)": r"\1)",
    r'(perf_config = "[^=]*=)[^"]*': r"\1...",
    r"(= tosa\..*|\"tosa\.const.*) : \(.*\) -> ": r"\1 : ",
    r"(dense<[^>]*>) : tensor<.*?>": r"\1",
    r"dense<\[\[.*?\]\]>": "dense<...>",
    r"\.000000e\+00| : i(32|64)\b": "",
    r"(return .*) : .*": r"\1",
    r'\\7FELF(?:[^"\\]|\\.)*': r"\\7FELF...",
}


def _names(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)) + ".", 100)


def _attribute(name: str, declared: Attribute) -> str:
    default = declared.default
    shown = f'"{default}"' if isinstance(default, str) else str(default).lower()
    return f"`{name}`" if default is None else f"`{name}={shown}`"


def _op_table() -> str:
    lines = []
    for kind in Kind:
        lines += [f"## {kind.value.capitalize()} ops", "", "| Op | Inputs | Attributes | Types |"]
        lines.append("|---|---|---|---|")
        for name, row in sorted(TABLE.items()):
            if row.kind is kind:
                inputs = " ".join(f"`{x}`" for x in row.inputs)
                attributes = " ".join(map(_attribute, row.attributes, row.attributes.values()))
                listed = ", ".join(str(dtype) for dtype in DType if dtype in row.dtypes)
                types = _TYPE_SETS.get(row.dtypes, listed)
                lines.append(f"| `{name}` | {inputs} | {attributes} | {types} |")
        lines.append("")
    return "\n".join(lines).rstrip()


def _hip_ops() -> str:
    """test_op_table.py and test_hip_ops.py fail if one of the lowered ops has no case."""
    rows = {name for name in TABLE if name.startswith("hip.")}
    groups = {
        "Lowered directly": rows,
        "Lowered through other ops": expansions.RULES.keys(),
        "Refused": {row.name for row in opaque.ROWS} - rows - expansions.RULES.keys(),
    }
    lines = ["| Status | Ops |", "|---|---|"]
    for status, names in groups.items():
        lines.append(f"| {status} | `{' '.join(x.removeprefix('hip.') for x in sorted(names))}` |")
    return "\n".join(lines)


def _abridged(text: str) -> str:
    """A module's functions without contexts, destinations and operand types."""
    text = textwrap.dedent("\n".join(text.strip().splitlines()[1:-1]) + "\n")
    for pattern, replacement in _NOISE.items():
        text = re.sub(pattern, replacement, text)

    def renumbered(function: str) -> str:
        order = list(dict.fromkeys(re.findall(r"%\d+", function)))
        return re.sub(r"%\d+", lambda value: f"%{order.index(value[0])}", function)

    return "".join(map(renumbered, re.split(r"(?=func\.func)", text)))


def _before_and_after(file: str, *flags: str) -> str:
    """Around the last of the flags."""
    path = f"examples/passes/{file}"
    module, forms = parse((ROOT / path).read_text()), []
    for flag in flags:
        forms.append(_abridged(to_text(module)))
        name, _, options = flag.removeprefix("--").partition("=")
        pipeline.from_flag(name, options, "gfx942").run(module)
    command = shlex.join(["rocfuse-opt", path, "--arch=gfx942", *flags])
    after = _abridged(to_text(module))
    return f"```mlir\n// {command}\n\n// Before\n{forms[-1]}\n// After\n{after}```"


_GENERATORS = {
    "op-table": _op_table,
    "hip-ops": _hip_ops,
    "tosa-ops": lambda: _names([*RULES, "const_shape"]),
    "formula-functions": lambda: _names(formula.FUNCTIONS.keys() - {"and", "or", "not"}),
    "pass": _before_and_after,
}


def updated(page: str) -> str:
    def regenerated(part: re.Match[str]) -> str:
        what, *arguments = shlex.split(part[2])
        return f"{part[1]}{_GENERATORS[what](*arguments)}\n{part[3]}"

    return _PART.sub(regenerated, page)


if __name__ == "__main__":
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        if (text := updated(path.read_text())) != path.read_text():
            path.write_text(text)
            print(f"updated {path.relative_to(ROOT)}")
