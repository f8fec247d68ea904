import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import programs

from rocfuse import Error
from rocfuse.runtime import dlpack
from rocfuse.runtime.format.manifest import Buffer, Manifest
from rocfuse.runtime.program import Program, load
from rocfuse.runtime.weights import read_weights
from rocfuse.types.datatypes import DType, TensorType

X = programs.random(0)
WEIGHTS = {
    "layer.0/w": np.arange(6).reshape(2, 3).astype(DType.BF16.numpy),
    "mask": np.array([True, False]),
    "steps": np.array(3, np.int64),
    "empty": np.zeros((0, 4), np.float16),
}


class HostTensor:
    """Another library's tensor in host memory, from before DLPack had versions."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return dlpack.CPU, 0

    def __dlpack__(self, stream=None):
        if self.array.dtype != DType.BF16.numpy:
            return self.array.__dlpack__()
        type = TensorType.of(self.array)
        return dlpack.export(self, self.array.ctypes.data, type, (dlpack.CPU, 0), versioned=False)


class NegatedView(HostTensor):
    def is_neg(self):
        return True


@pytest.fixture
def unbound():
    types = {name: TensorType.of(array) for name, array in WEIGHTS.items()}
    buffers = {name: Buffer(name, "weight", type) for name, type in types.items()}
    return Program(Manifest("gfx942", buffers, 0, {}, (), types, ()), None, {})


def assert_bound(program):
    for name, array in WEIGHTS.items():
        np.testing.assert_array_equal(program.weight(name), array, strict=True)


def test_the_report():
    program = programs.scaling()
    report = program.report()
    assert json.loads(json.dumps(report)) == report
    assert (report["arch"], report["workspace_bytes"]) == ("gfx942", 316)
    assert report["buffers"]["t"] == {
        "bytes": 60,
        "role": "workspace",
        "shape": [3, 5],
        "dtype": "f32",
        "offset": 256,
    }
    first = report["launches"][0]
    assert (first["args"], first["grid"], first["bytes_read"]) == (
        ["x", "packed", 15, "t"],
        [1, 1, 1],
        120,
    )
    assert [launch.get("modelled_us") for launch in report["launches"]] == [2.5, None, None]
    assert (report["kernels"]["copy"]["vgprs"], report["kernels"]["copy"]["occupancy"]) == (8, 1.0)
    report["options"].clear()
    assert program.report()["options"] == {"fusion": "none"}


def test_what_a_host_needs_to_launch_the_kernels():
    program = programs.scaling()
    assert (list(program.inputs), list(program.outputs)) == (["x"], ["y", "z"])
    assert program.code_object("copy") == programs.PTX
    np.testing.assert_array_equal(program.weight("packed"), 2 * programs.weights()["w"].T)
    with pytest.raises(Error, match=r"no kernel 'add' \(the kernels: 'multiply', 'copy'\)"):
        program.code_object("add")
    with pytest.raises(Error, match="no weight buffer 'w'"):
        program.weight("w")


@pytest.mark.parametrize(
    "inputs, options, message",
    [
        ({"a": X}, {}, r"unknown input 'a'; missing input 'x' \(the program's inputs: 'x'\)"),
        ([X, X], {}, r"expected 1 input \('x'\), got 2"),
        (X, {}, "inputs must be a dict by name or a list, not ndarray"),
        ([X.tolist()], {}, "input 'x' must be a NumPy array or a DLPack tensor, not list"),
        ([X.T], {}, r"input 'x' has shape \(5, 3\), expected \(3, 5\)"),
        ([X.astype(float)], {}, "input 'x' has element type float64, expected float32"),
        ([HostTensor(X.astype(complex))], {}, "input 'x' has an unsupported element type"),
        ([NegatedView(X)], {}, "input 'x' is a lazily negated view"),
        ([X], {"outputs": [X.copy()]}, "expected 2 outputs"),
        ([X], {"outputs": [X.copy(), X[::-1]]}, "output 'z' overlaps input 'x'"),
        ([X], {"outputs": [X.copy(), np.broadcast_to(-X, X.shape)]}, "output 'z' is read-only"),
        ([X], {"device": "cpu"}, "unknown device 'cpu'"),
        ([X], {"device": "cuda"}, 'gfx942 runs on the device "hip" or "sim", not "cuda"'),
    ],
)
def test_bad_arguments(inputs, options, message):
    with pytest.raises(Error, match=message):
        programs.scaling().run(inputs, **options)


def test_the_simulator_runs_a_program():
    program, strided = programs.scaling(), programs.random(1, (5, 3)).T
    strided.flags.writeable = False
    first, outputs = program.run([X], "sim"), [np.empty_like(X), np.empty_like(strided)]
    program.run({"x": strided}, "sim", outputs=outputs)
    programs.assert_scaled(X, first)
    programs.assert_scaled(strided, outputs)


@pytest.mark.parametrize("dtype", [DType.I1, DType.UI8])
def test_bools_reach_the_kernel_as_they_are(dtype):
    numbers = np.arange(120, dtype=np.uint8)
    program = programs.copying(TensorType((60,), dtype))
    (result,) = program.run([numbers.view(np.bool_)[::2]], "sim")
    assert (result.dtype, result.tobytes()) == (dtype.numpy, numbers[::2].tobytes())


def test_binding_from_mappings(unbound):
    assert_bound(unbound.bind(WEIGHTS | {"extra": "ignored"}))
    foreign = {name: HostTensor(array) for name, array in WEIGHTS.items()}
    assert_bound(unbound.bind(foreign | {"mask": HostTensor(np.array([False, True, True])[::-2])}))
    with pytest.raises(Error, match="saved without its weights"):
        unbound.weight("mask")


def test_a_weight_is_the_callers_to_change(unbound):
    program = unbound.bind(WEIGHTS)
    program.weight("mask")[:] = False
    assert program.weight("mask").tolist() == [True, False]


def test_binding_from_files(unbound, tmp_path):
    save_file(WEIGHTS | {"extra": X}, tmp_path / "w.safetensors")
    np.savez(tmp_path / "w.npz", **WEIGHTS, extra=np.array([{}]))
    assert_bound(unbound.bind(tmp_path / "w.safetensors"))
    assert_bound(unbound.bind(str(tmp_path / "w.npz")))


def test_every_bad_weight_is_named(unbound):
    with pytest.raises(Error) as caught:
        unbound.bind({"mask": np.ones(3, bool), "steps": np.int32(3)})
    assert str(caught.value).split("; ") == [
        "missing weights: 'layer.0/w', 'empty'",
        "weight 'mask' has shape (3,), expected (2,)",
        "weight 'steps' has element type int32, expected int64",
    ]


@pytest.mark.parametrize("name", ["w.safetensors", "w.npz"])
def test_damaged_weight_files(unbound, tmp_path, name):
    path = tmp_path / name
    with pytest.raises(Error, match="No such file"):
        unbound.bind(path)
    save_file(WEIGHTS, path) if path.suffix == ".safetensors" else np.savez(path, **WEIGHTS)
    whole, random = path.read_bytes(), np.random.default_rng(0)
    refusals = 0
    for _ in range(300):
        data = bytearray(whole)
        data[random.integers(len(data))] = random.integers(256)
        path.write_bytes(data)
        try:
            unbound.bind(path)
        except Error as problem:
            refusals += problem.where == str(path)
    assert refusals > 100
    with pytest.raises(Error, match=r"must be in a \.safetensors or \.npz file"):
        unbound.bind(tmp_path / "w.pt")


def test_a_manifest_from_the_compiler_is_checked_too():
    manifest = replace(programs.scaling_manifest(), workspace_bytes=300)
    with pytest.raises(Error, match="buffer 't' lies outside the workspace"):
        Program(manifest, None, programs.LITERALS)


def test_loading_needs_no_compiler(tmp_path):
    programs.scaling().save(tmp_path / "p.rocfuse")
    script = """
import sys
sys.modules.update(dict.fromkeys(["flydsl", "onnx", "onnx_ir", "iree", "rich", "elftools"]))
import numpy, rocfuse.runtime.timing
from rocfuse.runtime.program import Error, load
try:
    load(sys.argv[1]).run([numpy.zeros((3, 5), "f4")], device="sim")
except Error as problem:
    print(problem)
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "p.rocfuse"])
    assert b'"sim" device needs the MLIR bindings' in printed


@pytest.mark.parametrize("way", ["array", "dlpack", "safetensors", "npz"])
def test_a_program_does_not_change_with_what_was_bound(way, tmp_path):
    w, path = programs.random(0, (5, 3)), tmp_path / f"w.{way}"
    expected, weights = 2 * w.T, {"w": w if way == "array" else HostTensor(w)}
    if way in ("safetensors", "npz"):
        save_file({"w": w}, path) if way == "safetensors" else np.savez(path, w=w)
        weights = path
    programs.scaling().save(tmp_path / "p")
    made = programs.scaling().bind(weights), load(tmp_path / "p", weights)
    w[:] = 0
    path.write_bytes(b"")
    (tmp_path / "p").write_bytes(b"")
    for program in made:
        np.testing.assert_array_equal(program.weight("packed"), expected)


def test_binding_copies_no_more_than_the_caller_holds():
    tied, zeros = programs.random(0, (5, 3)), np.broadcast_to(np.float32(0), (1 << 20, 1 << 20))
    given = {"a": tied, "b": tied, "zeros": zeros}
    copies = read_weights(given, {name: TensorType.of(x) for name, x in given.items()})
    assert copies["a"] is copies["b"] and copies["zeros"].strides == (0, 0)
    assert not any(np.may_share_memory(copies[name], given[name]) for name in given)
