"""Flags and scratch buffers in the manifest, in the archive and on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
from support import programs

from rocfuse import Error
from rocfuse.runtime import timing
from rocfuse.runtime.format.manifest import Buffer
from rocfuse.runtime.program import Program, load
from rocfuse.types.datatypes import DType, TensorType

FLAGS = TensorType((15,), DType.I32)
INPUTS = [programs.random(0)]


def showing_flags(type=FLAGS, **changes):
    """The scaling Program, but that its first output is a copy of its flags."""
    manifest = programs.scaling_manifest()
    *products, copy = manifest.launches
    copy = replace(copy, **{"args": ("flags", *copy.args[1:]), "scratch": ("flags",)} | changes)
    buffers = manifest.buffers | {"flags": Buffer("flags", "flags", type)}
    manifest = replace(manifest, buffers=buffers, launches=(*products, copy))
    return Program(manifest, programs.weights(), programs.LITERALS)


@pytest.mark.slow
def test_flags_are_zeroed_once_and_lie_outside_the_workspace(gpu):
    program = showing_flags()
    for stream in range(3, 6):
        assert program.run(INPUTS, stream=stream)[0].tobytes() == bytes(FLAGS.bytes)
    assert gpu.calls["upload"] == 2 + 3
    assert timing.measure(program, INPUTS).launch_seconds == pytest.approx((3e-6, 3e-6, 5e-6))


def test_flags_are_zeroed_again_after_a_failed_run(gpu, monkeypatch):
    execute = gpu.execute

    def abort_in_the_copy(kernels, stream):
        [(name, args)] = kernels
        if name == "copy":
            gpu.access(stream, writes=[(args[0], FLAGS.bytes)])[0].view(np.int32)[3] = 1
            raise Error("aborted")
        execute(kernels, stream)

    program = showing_flags()
    with monkeypatch.context() as patch, pytest.raises(Error, match="aborted"):
        patch.setattr(gpu, "execute", abort_in_the_copy)
        program.run(INPUTS, stream=3)
    for _ in range(2):
        assert program.run(INPUTS, stream=4)[0].tobytes() == bytes(FLAGS.bytes)
    assert gpu.calls["upload"] == 3 + 3


def test_flags_and_scratch_are_saved_and_reported(tmp_path):
    showing_flags().save(tmp_path / "flags.rocfuse")
    report = load(tmp_path / "flags.rocfuse").report()
    assert report["buffers"]["flags"]["role"] == "flags"
    assert [launch["scratch"] for launch in report["launches"]] == [[], [], ["flags"]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": TensorType((15,), DType.F32)}, "holds flags, which are i32"),
        ({"scratch": ()}, "does not list the flags 'flags' as scratch"),
        ({"scratch": ("flags", "t")}, "scratch 't', which is not an argument"),
        ({"scratch": ("flags", "y")}, "'y' as both output and scratch"),
        ({"args": ("x", 60, "y"), "scratch": ("x",)}, "uses the input 'x' as scratch"),
        ({"outputs": ("y", "flags")}, "writes the flags 'flags'"),
    ],
)
def test_an_invalid_manifest(changes, message):
    with pytest.raises(Error, match=message):
        showing_flags(**changes)
