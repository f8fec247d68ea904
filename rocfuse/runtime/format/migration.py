"""Reading what release 0.1.0 stored: format 2, which planned its workspace anew for each shape."""

import math
import re
from dataclasses import replace

from rocfuse.runtime.format import lifetimes
from rocfuse.runtime.format.manifest import ArgumentSize, Declaration, Kernel, Manifest
from rocfuse.runtime.format.template import Stage, Template

_FUNCTION = re.compile(r'"gpu\.func"\(\) <\{[^\n(]*+(?<=function_type = )\(([^()]*+)\)(.*)')
_BUFFER = re.compile(r"memref<(\d{1,20})x[a-z]++(\d{1,3})[^>]*+>")
_KNOWN_EXTENT = re.compile(r"known_(block|grid)_size = array<i32: (\d{1,10}), 1, 1>")
_MARKS = re.compile(r'"gpu\.func"\(\) <\{arg_attrs = \[([^\[\]]*+)\]')
_UNKNOWN_SIZE = "rocfuse.unknown_size"


def upgraded(manifest: Manifest) -> Manifest:
    """Fill in whatever format 2 lacks. The manifest need not have been validated."""
    kernels = {
        name: x if x.declaration else replace(x, declaration=_declaration(x))
        for name, x in manifest.kernels.items()
    }
    template = manifest.template
    if template is not None and not template.stages:
        template = _as_one_stage(template, manifest)
    return replace(manifest, kernels=kernels, template=template)


def _as_one_stage(template: Template, manifest: Manifest) -> Template:
    """The buffers keep the order that they have at the typical values."""
    stored = manifest.buffers
    spans = lifetimes.spans_in(template.dispatches)
    names = [name for name in spans if name not in stored or stored[name].role == "workspace"]

    def height(name: str) -> tuple[float, int]:
        return (stored[name].offset, stored[name].type.size) if name in stored else (math.inf, 0)

    above = lifetimes.stacked({name: spans[name] for name in sorted(names, key=height)})
    return replace(template, above=above, stages=(Stage(len(template.dispatches)),))


def _declaration(kernel: Kernel) -> Declaration | None:
    """Format 2 has these facts only in the kernel's IR, as that release printed it."""
    if (function := _FUNCTION.search(kernel.target_ir)) is None:
        return None
    marks = found[1].split("}") if (found := _MARKS.match(function[0])) else []
    bounded = {number for number, mark in enumerate(marks) if _UNKNOWN_SIZE in mark}
    sizes = (
        ArgumentSize(int(elements) * max(1, int(bits) // 8), number in bounded)
        for number, (elements, bits) in enumerate(_BUFFER.findall(function[1]))
    )
    known = {what: int(extent) for what, extent in _KNOWN_EXTENT.findall(function[2])}
    return Declaration(known.get("grid"), known.get("block"), tuple(sizes))
