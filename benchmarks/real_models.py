"""The models that export_models.py writes, what is asked of each, and how that is measured."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from usage import measured

import rocfuse
from rocfuse.types.datatypes import Array

TOLERANCE = {"f32": 1e-4, "f16": 1e-2}
"""Of the largest error, as a share of the largest expected value."""


@dataclass(frozen=True)
class Model:
    name: str
    inputs: dict[str, Array]
    simulated: tuple[tuple[str, str], ...]
    """Pairs of a target and a type."""
    most_launches: float = np.inf
    most_seconds: float = np.inf
    """Of CPU time, for one simulated inference."""
    most_bytes: float = np.inf

    def path(self, folder: Path) -> Path:
        return folder / f"{self.name}.onnx"

    def flags(self, dtype: str) -> list[str]:
        """For `rocfuse compile`."""
        shapes = (f"{name}={'x'.join(map(str, x.shape))}" for name, x in self.inputs.items())
        return [f"--shape={shape}" for shape in shapes] + [f"--dtype={dtype}"] * (dtype != "f32")


def _models() -> tuple[Model, ...]:
    random = np.random.default_rng(0)
    image = random.normal(size=(1, 3, 224, 224)).astype(np.float32)
    tokens, positions = random.integers(0, 30_000, (1, 128)), np.arange(128)[None]
    sound = random.normal(size=(1, 80, 3000)).astype(np.float32)
    sentences = {
        "input_ids": tokens,
        "attention_mask": (positions < 100).astype(np.int64),
        "token_type_ids": (positions > 50).astype(np.int64),
    }
    every_matrix_unit = tuple(
        (arch, dtype) for arch in ("gfx942", "gfx950", "gfx1151", "gfx1201") for dtype in TOLERANCE
    )

    def twice(f16_arch: str) -> tuple[tuple[str, str], ...]:
        return ("gfx942", "f32"), (f16_arch, "f16")

    return (
        Model("resnet18", {"input": image}, every_matrix_unit, 24, 60, 4 * 2**30),
        Model("resnet50", {"pixel_values": image}, twice("gfx1151"), 57),
        Model("minilm", sentences, every_matrix_unit, 44),
        Model("vit", {"pixel_values": image}, twice("gfx1201"), 90),
        Model("distilgpt2", {"input_ids": tokens}, twice("gfx1201"), 47),
        Model("whisper_encoder", {"input_features": sound}, twice("gfx942"), 33),
    )


MODELS = _models()


def compiled(source: Path, program: Path, *flags: str) -> dict[str, Any]:
    """Write `program` with the command line, as a user would, and describe it."""
    usage = measured("rocfuse", "compile", source, "-o", program, "--no-cache", *flags)
    with rocfuse.load(program) as loaded:
        report = loaded.report()
    return {
        "launches": len(report["launches"]),
        "bytes": sum(x["bytes_read"] + x["bytes_written"] for x in report["launches"]),
        "workspace": report["workspace_bytes"],
        "outputs": sum(x["bytes"] for x in report["buffers"].values() if x["role"] == "output"),
        "kernels": len(report["kernels"]),
        "spilling": [name for name, x in report["kernels"].items() if x["scratch_bytes"]],
        "compile_seconds": usage.cpu_seconds,
    }


def verified(model: Model, folder: Path, arch: str, dtype: str) -> dict[str, Any]:
    """Compile, and simulate where the model asks for it. `problems` lists what fell short."""
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch) / "model.rocfuse"
        found = compiled(model.path(folder), program, f"--arch={arch}", *model.flags(dtype))
        limits = {"launches": model.most_launches}
        if (arch, dtype) in model.simulated:
            found |= _simulated(model, folder, program)
            limits |= {
                "error": TOLERANCE[dtype],
                "simulated_seconds": model.most_seconds,
                "simulated_bytes": model.most_bytes,
            }
    found["problems"] = [f"{kernel} spills" for kernel in found["spilling"]] + [
        f"{key} is {found[key]:g}, over {limit:g}"
        for key, limit in limits.items()
        if not found[key] <= limit  # so that a NaN fails
    ]
    return found


def _simulated(model: Model, folder: Path, program: Path) -> dict[str, float]:
    outputs, flags = program.with_name("outputs.npz"), []
    for name, array in model.inputs.items():
        np.save(path := program.with_name(f"{name}.npy"), array)
        flags.append(f"--input={name}={path}")
    usage = measured("rocfuse", "run", program, "--device=sim", "-o", outputs, *flags)
    with np.load(outputs) as saved:
        [actual] = saved.values()
    expected = _on_onnxruntime(model, folder)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return {
        "error": float(np.abs(actual - expected).max() / np.abs(expected).max()),
        "simulated_seconds": usage.cpu_seconds,
        "simulated_bytes": usage.peak_bytes,
    }


def _on_onnxruntime(model: Model, folder: Path) -> Array:
    import onnxruntime  # only verifying needs it

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    [expected] = onnxruntime.InferenceSession(model.path(folder), options).run(None, model.inputs)
    return np.asarray(expected)
