"""`rocfuse-opt` as a command. What its passes do to the IR is tested under test/lit."""

import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from rocfuse import Error, mlir
from rocfuse.dialects import constants
from rocfuse.dialects.syntax import directives, printer, reader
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
        (["--pass-pipeline=func.func(compile-kernels)"], "runs on the whole module"),
        (["--pass-pipeline=cse canonicalize"], "cannot read 'cse canonicalize'"),
        (["--pass-pipeline=" + "a(" * 5000], "nests deeper"),
        (["--mlir-elide-elementsattrs-if-larger=-1"], "invalid count value"),
        (["--mlir-timing=perhaps"], "takes true or false"),
        (["--shape", "x=1x2"], "only to an .onnx input"),
        (["--emit-bytecode", "--split-input-file"], "writes one module"),
        (["--mlir-print-ir-after=cse,nothing"], "around the unknown pass 'nothing'"),
        (["--run-reproducer", "--cse"], "takes its passes from the input"),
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
    titles = [line.split()[5] for line in err.splitlines() if "IR Dump After" in line]
    assert titles == ["CSEPass:", "HipFuseRocmlir:", "CSEPass:", "CSEPass:", "CanonicalizerPass:"]
    assert [line.split()[-1] for line in err.splitlines() if "%)" in line] == [
        *("Parser", "cse", "Verifier", *names[1:], "Output", "Total")
    ]
    assert status == 0
    assert out.strip() in err


def test_the_verifier_runs_after_each_pass_unless_it_is_turned_off(run, monkeypatch):
    def spoil(_, module):
        *_, exp, _ = mlir.ops_within(module)
        exp.operands[0] = exp.operands[1]

    monkeypatch.setattr(registry.find("plan-buffers"), "rewrite", spoil)
    status, _, err = run("--plan-buffers", "--verify-each", "--mlir-print-ir-after-failure")
    assert status == 1
    assert "IR Dump After PlanBuffers Failed" in err
    assert "error: 'hip.exp' op needs a !hip.context" in err
    assert run("--plan-buffers", "--verify-each=false")[::2] == (0, "")


def test_a_printer_that_loses_something_fails_the_round_trip(run, monkeypatch):
    monkeypatch.setattr(directives.Dictionary, "write", lambda *_: "")
    status, _, err = run("--verify-roundtrip", source=MODEL.replace(") : ", ") {a.b} : ", 2))
    assert status == 1
    assert "differs after a round trip through custom text" in err


def test_a_reproducer_is_on_disk_while_passes_run_and_stays_only_if_they_fail(run, monkeypatch):
    seen, file = [], Path("crash.mlir")
    monkeypatch.setattr(
        registry.find("plan-buffers"), "rewrite", lambda *_: seen.append(file.read_text())
    )
    flags = [
        "--hip-fuse-rocmlir",
        "--plan-buffers",
        f"--mlir-pass-pipeline-crash-reproducer={file}",
    ]
    assert (run(*flags)[0], file.exists()) == (0, False)
    file.write_text("old")
    assert (run(*flags, "--mlir-pass-pipeline-local-reproducer")[0], file.read_text()) == (0, "old")
    assert ["hip.rocmlir" in text for text in seen] == [False, True]
    assert '"builtin.module(hip-fuse-rocmlir, plan-buffers)"' in seen[0]
    assert '"builtin.module(plan-buffers)"' in seen[1]
    assert "overwrite the module" in run("--mlir-pass-pipeline-crash-reproducer=my model.mlir")[2]


def test_a_reproducer_repeats_an_abort(tmp_path):
    aborting = """import os, resource, sys
from rocfuse.passes.infra import registry
from rocfuse.tools import opt
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
registry.find("plan-buffers").rewrite = lambda *_: os.abort()
sys.exit(opt.main())"""
    (tmp_path / "in.mlir").write_text(MODEL)
    first = "in.mlir -o out.mlir --cse --plan-buffers --mlir-pass-pipeline-crash-reproducer=r.mlir"
    for flags in first, "r.mlir --run-reproducer":
        ended = subprocess.run([sys.executable, "-c", aborting, *flags.split()], cwd=tmp_path)
        assert ended.returncode == -signal.SIGABRT
    assert sorted(x.name for x in tmp_path.iterdir()) == ["in.mlir", "r.mlir"]


def test_a_registered_pipeline_is_dumped_by_its_name(run):
    *_, err = run("--tosa-to-linalg-pipeline", "--dump-pass-pipeline", "--mlir-print-ir-after-all")
    assert "builtin.module(\n  tosa-to-linalg-pipeline\n)" in err
    assert "IR Dump After Pipeline: tosa-to-linalg-pipeline //" in err


def test_a_generated_reproducer_keeps_weights_and_quoted_options(run):
    resources = '{-# dialect_resources: { builtin: { w: "0x040000000000803F" } } #-}'
    constant = "hip.constant {value = dense_resource<w> : tensor<f32>} : tensor<f32>"
    source = f"{MODEL}%w = {constant}\n{resources}"
    flag = '--hip-fuse-rocmlir=arch="gfx942"'
    first = run(flag, "--mlir-generate-reproducer=r.mlir", "--verify-roundtrip", source=source)
    assert "0x040000000000803F" in first[1]
    assert run("--run-reproducer", source=Path("r.mlir").read_text()) == first


def test_weights_are_written_without_being_gathered_in_memory():
    module = reader.parse("", "empty", mlir.new_context())
    with mlir.ir.InsertionPoint(module.body), module.operation.location:
        for _ in range(8):
            constants.create(np.ones(2**14, np.float32))
    pieces = []
    printer.write_module(module, pieces.append)
    assert b"".join(pieces).decode() == printer.print_module(module)
    assert max(map(len, pieces)) < 2**18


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
