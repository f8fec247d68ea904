"""`rocfuse-opt` as a command. What its passes do to the IR is tested under test/lit."""

import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

from rocfuse import Error
from rocfuse.passes.infra import registry
from rocfuse.passes.infra.base import Pass
from rocfuse.tools import arguments, opt

T = "tensor<6xf32>"
MODEL = f"""\
func.func @main_graph(%c: !hip.context, %x: {T}) -> {T} {{
  %e = tensor.empty() : {T}
  %y = hip.exp(%c) ins(%x : {T}) outs(%e : {T}) : {T}
  return %y : {T}
}}
"""
BROKEN = MODEL.replace("hip.exp", "hip.not")
COMMAND = [sys.executable, "-m", "rocfuse.tools.opt"]


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(*flags, source=MODEL):
        Path("my model.mlir").write_text(source)
        return (opt.main(["my model.mlir", *flags]), *capfd.readouterr())

    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--no-such-thing"], "unknown option or pass '--no-such-thing'"),
        (["---"], "unknown option"),
        (["--arch", "gfx1"], "unknown architecture 'gfx1'"),
        (["--hip-fuse-rocmlir=arch=gfx1"], "unknown architecture 'gfx1'"),
        (["--arch"], "--arch needs a value"),
        (["--hip-fuse-rocmlir=speed=11"], "has no option 'speed'"),
        (["--hip-fuse-rocmlir=functions={a"], "missing '}'"),
        (["--cse=speed=11"], "no such option speed"),
        (["--canonicalize=max-iterations=x"], "'x' value invalid"),
        (["--pass-pipeline=builtin.module(cse"], "missing ')'"),
        (["--pass-pipeline=builtin.module(func.func(nothing))"], "unknown pass 'nothing'"),
        (["--pass-pipeline=func.func(hip-fuse-rocmlir)"], "runs on the whole module"),
        (["--pass-pipeline=cse canonicalize"], "cannot read 'cse canonicalize'"),
        (["--pass-pipeline=" + "a(" * 5000], "nests deeper"),
        (["--mlir-elide-elementsattrs-if-larger=-1"], "invalid count value"),
        (["--mlir-timing=perhaps"], "takes true or false"),
        (["--shape", "x=1x2"], "only to an .onnx input"),
        (["--emit-bytecode", "--split-input-file"], "writes one module"),
        (["second.mlir"], "only one input"),
    ],
)
def test_a_bad_flag_gives_one_line(run, flags, message):
    status, out, err = run(*flags)
    assert (status, out) == (1, "")
    assert err.startswith("rocfuse-opt: error: ")
    assert message in err
    assert err.count("\n") == 1


def test_bad_input_is_shown_and_leaves_the_output_alone(run):
    Path("out.mlir").write_text("old")
    status, out, err = run("-o", "out.mlir", source=BROKEN)
    assert (status, out, Path("out.mlir").read_text()) == (1, "", "old")
    assert err.splitlines() == [
        "my model.mlir:3:8: error: 'hip.not' op does not take f32; it takes i1, ui8",
        BROKEN.splitlines()[2],
        "       ^",
    ]


def test_unusable_paths(run, capfd):
    assert run("-o", "nowhere/out.mlir")[::2] == (
        1,
        "nowhere/out.mlir: error: cannot write the file: No such file or directory\n",
    )
    assert opt.main(["."]) == 1
    assert capfd.readouterr().err == ".: error: cannot read the file: Is a directory\n"


def test_a_file_can_be_rewritten_in_place(run):
    expected = run("--hip-fuse-rocmlir")[1]
    assert run("-hip-fuse-rocmlir", "-o=my model.mlir") == (0, "", "")
    assert Path("my model.mlir").read_text() == expected


def test_a_failed_chunk_does_not_stop_the_others(run):
    source = "// -----\n".join([MODEL, BROKEN, MODEL])
    status, out, err = run("--split-input-file", source=source)
    assert (status, out.count("hip.exp"), out.count("// -----\n")) == (1, 2, 2)
    assert err.startswith("my model.mlir:9:8: error: ")
    assert run("--split-input-file", "-o", "out.mlir", source=source)[0] == 1
    assert not Path("out.mlir").exists()


@pytest.mark.parametrize(
    ("source", "comment", "message"),
    [
        (BROKEN, "", "3:8: error: unexpected error: 'hip.not' op does not take f32"),
        (BROKEN, "expected-error @+1 {{does not take}}", "3:8: error: unexpected error"),
        (BROKEN, "expected-error @+2 {{does.not}}", "3:8: error: unexpected error"),
        (MODEL, "expected-error @+2 {{oops}}", 'error: expected error "oops" was not produced'),
        (MODEL, "expected-error-re {{a {{(}}}}", "error: invalid regular expression"),
    ],
)
def test_unmet_expectations_fail(run, source, comment, message):
    status, _, err = run("--verify-diagnostics", source=source.replace("\n", f" // {comment}\n", 1))
    assert status == 1
    assert message in err
    assert err.count(": error: ") == 1


@pytest.mark.parametrize(
    ("flags", "arch"),
    [
        (["--hip-fuse-rocmlir"], "gfx1151"),
        (["--hip-fuse-rocmlir", "--arch", "gfx942"], "gfx942"),
        (["-arch=gfx942", "-pass-pipeline", "builtin.module(hip-fuse-rocmlir)"], "gfx942"),
        (["--arch=gfx942", "--hip-fuse-rocmlir=functions=main_graph arch=gfx950"], "gfx950"),
        (["--pass-pipeline=hip-fuse-rocmlir{arch='gfx90a' functions={main_graph}}"], "gfx90a"),
    ],
)
def test_arch_reaches_the_passes(run, flags, arch):
    assert f'rock.arch = "{arch}"' in run(*flags)[1]


def test_dumps_and_times_follow_the_order_of_the_flags(run):
    flags = ["--cse", "--hip-fuse-rocmlir", "--pass-pipeline=func.func(cse),canonicalize"]
    status, out, err = run(*flags, "--mlir-print-ir-after-all", "--mlir-timing")
    names = ["cse", "hip-fuse-rocmlir", "func.func(cse)", "canonicalize"]
    assert [line.split()[5] for line in err.splitlines() if "IR Dump After" in line] == names
    assert [line.split()[-1] for line in err.splitlines() if "%)" in line] == [
        *("Parser", "cse", "Verifier", *names[1:], "Output", "Total")
    ]
    assert status == 0
    assert out.strip() in err


def test_help_and_version(run):
    status, out, _ = run("--help")
    assert status == 0
    for flag, kind in registry.all_passes().items():
        assert f"--{flag} " in out
        assert registry.find(flag) is kind
    assert "functions=main_graph" in out
    assert run("-version")[1].startswith("rocfuse-opt 0.")


def test_an_onnx_model_is_imported(tmp_path, capfd):
    import onnx

    text = '<ir_version: 9, opset_import: ["": 18]> g (float[n, 4] x) => (float[n, 4] y) '
    onnx.save(onnx.parser.parse_model(text + "{ y = Exp(x) }"), tmp_path / "a.onnx")
    assert opt.main([str(tmp_path / "a.onnx"), "--shape", "x=3x4"]) == 0
    assert "hip.exp(%arg0) ins(%arg1 : tensor<3x4xf32>)" in capfd.readouterr().out


def test_shapes():
    assert arguments.parse_shapes(["a=1x128", "b=c=7", "s="]) == {
        "a": (1, 128),
        "b=c": (7,),
        "s": (),
    }
    for flags in (["a"], ["=1"], ["a=1x"], ["a=-1"], ["a=1,2"], ["a=1", "a=1"]):
        with pytest.raises(Error, match="--shape"):
            arguments.parse_shapes(flags)


@dataclass(frozen=True)
class Example(Pass):
    name = "example"
    tile_size: int = 1
    quick: bool = False
    names: tuple[str, ...] = ("a",)
    mode: Literal["exact", "fast"] = "exact"
    ratio: float | None = None

    def rewrite(self, module):
        raise NotImplementedError


def test_options_take_the_types_of_the_fields():
    options = {"tile-size": "8", "quick": "", "names": "x,y", "mode": "fast", "ratio": "0.5"}
    assert registry.create(Example, options) == Example(8, True, ("x", "y"), "fast", 0.5)
    assert registry.create(Example, {"names": "", "quick": "false"}) == Example(names=())
    for name, expected in {"tile_size": "an integer", "quick": "true", "mode": "one of"}.items():
        with pytest.raises(Error, match=f"option '{name}' of pass 'example' takes {expected}"):
            registry.create(Example, {name: "x"})


def started():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(COMMAND, **pipes)


def test_a_closed_pipe_is_quiet():
    with started() as process:
        process.stdout.close()
        process.stdin.write(MODEL.encode())
        process.stdin.close()
        assert (process.stderr.read(), process.wait()) == (b"", 128 + signal.SIGPIPE)


def test_an_interruption_is_quiet():
    with started() as process:
        process.stdin.write(b" " * 2**21)  # more than a pipe holds, so the tool is now reading
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert (process.communicate(), process.returncode) == ((b"", b""), 128 + signal.SIGINT)
