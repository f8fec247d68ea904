"""Files as people have them compile like clean ones, and a failed write spoils no output."""

import re
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import rocfuse
from rocfuse.tools import opt
from rocfuse.tools.main import main

pytestmark = pytest.mark.sweep

T = "tensor<4xf32>"
ADD = f"hip.add(%c) ins(%x, %w : {T}, {T}) outs(%e : {T}) -> {T}"
GENERIC_ADD = f'"hip.add"(%c, %x, %w, %e) : (!hip.context, {T}, {T}, {T}) -> {T}'
VALUES = "dense<[1.0, 2.0, 3.0, 4.0]>"
CLEAN = f"""\
func.func @main_graph(%c: !hip.context, %x: {T} {{onnx.name = "x"}}) -> {T} {{
  %w = hip.constant {{value = {VALUES} : {T}}} : {T}
  %e = tensor.empty() : {T}
  %s = {ADD}
  %y = hip.neg(%c) ins(%s : {T}) outs(%e : {T}) : {T}
  return %y : {T}
}}
"""
X = np.float32([1, 2, 3, 4])
HEX = X.tobytes().hex()
RESOURCE = '{-#\n  dialect_resources: {builtin: {"my w": "0x04000000' + HEX + '"}}\n#-}\n'

FORMS = {
    "mixed syntax": lambda s: s.replace(ADD, GENERIC_ADD),
    "resource": lambda s: s.replace(VALUES, 'dense_resource<"my w">') + RESOURCE,
    "quoted names": lambda s: re.sub(r"(main_graph|value|onnx\.name)", r'"\1"', s),
    "locations": lambda s: (
        '#l = loc("hip.add(%c) 層.py":3:1)\n'
        + re.sub(r"(?m)^(  %.*)", r"\1 loc(#later)", s).replace("}) ->", "} loc(#l)) ->")
        + '#later = loc(callsite("n"(#l) at fused[#l, unknown]))\n'
    ),
    "aliases": lambda s: f"!t = {T}\n" + s.replace(T, "!t"),
    "ops across lines": lambda s: re.sub(r" (ins|outs|->|=) ?", r"\n\1\n", s),
    "comments": lambda s: s.replace("\n", ' // %z = hip.exp(%c) ins("{ Привет שלום 日本 🙂\n'),
    "tabs": lambda s: re.sub(r"(?m)^  | (?=:)", "\t", s),
    "crlf": lambda s: s.replace("\n", "\r\n"),
    "bom": lambda s: "\ufeff" + s,
}


def all_at_once(text):
    for form in FORMS.values():
        text = form(text)
    return text


VARIANTS = {name: form(CLEAN).encode() for name, form in FORMS.items()} | {
    "all at once": all_at_once(CLEAN).encode(),
    "cr": f"// a comment\n{CLEAN}".replace("\n", "\r").encode(),
    "hex": CLEAN.replace(VALUES, f'dense<"0x{HEX}">').encode(),
    "a comment in cp1252": f"// café\n{CLEAN}".encode("cp1252"),
    "joined files": f"\ufeff// a licence\n\ufeff{CLEAN}".encode(),
}


@pytest.fixture(scope="module")
def clean():
    program = rocfuse.compile(CLEAN)
    np.testing.assert_array_equal(program.run({"x": X}, "sim")[0], -2 * X)
    return program


def essence(program):
    weights = [program.weight(name).tobytes() for name in program.manifest.types("weight")]
    return program.inputs, [k.binary for k in program.manifest.kernels.values()], weights


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_clean_file_s_program(variant, clean, tmp_path):
    (folder := tmp_path / "my models (copy 2) é").mkdir()
    model, fused, saved = (folder / name for name in ("a {1}.MLIR", "b c.mlir", "d e.rocfuse"))
    model.write_bytes(VARIANTS[variant])
    assert main(["compile", str(model), "--arch", "gfx942", "-o", str(saved)]) == 0
    assert opt.main([str(model), "--mlir-print-debuginfo", "-o", str(fused)]) == 0
    text = VARIANTS[variant].decode(errors="surrogateescape")
    for program in (rocfuse.load(saved), rocfuse.compile(fused), rocfuse.compile(text)):
        assert essence(program) == essence(clean)


@contextmanager
def disk_full_after(size):
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    "line",
    [
        "rocfuse compile model.mlir --arch gfx942 -o out",
        "rocfuse run model.rocfuse --random --device sim -o out",
        "rocfuse explain model.rocfuse --html out",
        "rocfuse explain model.rocfuse --save-plan out",
        "rocfuse selftest --arch gfx942 --only op/hip.neg --prepare out",
        "rocfuse-opt model.mlir -o out",
        "rocfuse-opt model.mlir --emit-bytecode -o out",
        "rocfuse-opt model.mlir --fuse=save-plan=out",
    ],
)
def test_a_write_that_fails_midway_leaves_the_old_file(line, clean, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("model.mlir").write_text(CLEAN)
    clean.save("model.rocfuse")
    tool, *flags = line.split()
    command = main if tool == "rocfuse" else opt.main
    assert command(flags) == 0
    half = Path("out").stat().st_size // 2
    Path("out").write_text("old")
    with disk_full_after(half):
        status = command(flags)
    assert (status, Path("out").read_text()) == (1, "old")
    assert "out: error: cannot write the file: File too large" in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"model.mlir", "model.rocfuse", "out"}
