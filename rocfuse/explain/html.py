"""The report as one page that needs no network. Its parts are the files in `page/`."""

import base64
import hashlib
import json
import os
from importlib import resources
from string import Template

from rocfuse.explain import stages
from rocfuse.explain.parts import parts_of
from rocfuse.explain.records import Explained
from rocfuse.runtime.format import schema
from rocfuse.support import files

_STYLES = ("style", "graph")
_SCRIPTS = (
    "dom",
    "layers",
    "model",
    "cut",
    "wiring",
    "picture",
    "graph",
    "outline",
    "details",
    "tables",
    "roofline",
    "main",
)
"""They become one module, in this order, and so share a scope."""


def write(path: str | os.PathLike[str], explained: Explained, title: str) -> None:
    style = "\n".join(_part(f"{name}.css") for name in _STYLES)
    script = "\n".join(_part(f"{name}.js") for name in _SCRIPTS)
    # Variants for other values of the symbols have no place on the page.
    launched = {launch.kernel: explained.kernels[launch.kernel] for launch in explained.launches}
    shown = {
        "title": title,
        "kernels": launched,
        "parts": parts_of(explained),
        "stages": stages.stage_texts(explained.stages),
        "caveat": stages.caveat(explained.stages),
    }
    data = json.dumps(schema.encode(explained) | shown, default=schema.encode)
    page = Template(_part("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        # Without a `<`, no name can end the element that holds it.
        data=data.replace("<", r"\u003c"),
    )
    with files.replacing(path, "page") as stream:
        stream.write(page.encode())


def _part(name: str) -> str:
    return (resources.files("rocfuse.explain") / "page" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    """What a content security policy knows an inline style or script by."""
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
