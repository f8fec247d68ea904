"""Time one dynamic Kokoro Program in f16, from the call to the samples on the host.

    python benchmarks/speech.py --arch sm_90 --prepare programs   compile only; needs no GPU
    python benchmarks/speech.py --programs programs               time only; needs no MLIR

Large weights are noise with the real ones' mean and spread, so that they need not be copied.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from gpu_bench import parse_flags

import rocfuse

MODEL = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
SAMPLE_RATE, TOKENS, SECONDS = 24_000, 64, 4.0
MOST_KEPT = 8192
"""Weights of up to this many elements keep their real values."""


def prepare(arch: str, folder: Path) -> None:
    import onnx
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(*MODEL)
    program = rocfuse.compile(path, arch=arch, dtype="f16")
    program.save(folder / "kokoro.rocfuse", weights=False)
    graph = onnx.load(path).graph
    stored = {x.name: x for x in graph.initializer}
    real = {name: onnx.numpy_helper.to_array(stored[name]) for name in program.manifest.parameters}
    kept = {name: x for name, x in real.items() if x.size <= MOST_KEPT}
    np.savez(folder / "kokoro.npz", allow_pickle=False, **kept)
    moments = {name: [float(x.mean()), float(x.std())] for name, x in real.items()}
    # The last convolution feeds an exponential, which noise would take past f16's range.
    [last] = (x.input[1] for x in graph.node if x.op_type == "Conv" and "conv_post" in x.name)
    moments[last] = [moment / 10 for moment in moments[last]]
    (folder / "kokoro.json").write_text(json.dumps(moments))


def seeded(folder: Path) -> rocfuse.Program:
    program, random = rocfuse.load(folder / "kokoro.rocfuse"), np.random.default_rng(0)
    weights = dict(np.load(folder / "kokoro.npz"))
    for name, (mean, spread) in json.loads((folder / "kokoro.json").read_text()).items():
        if name not in weights:
            noise = random.standard_normal(program.manifest.parameters[name].shape, np.float32)
            weights[name] = noise * spread + mean
    return program.bind(weights)


def measure(program: rocfuse.Program) -> None:
    random = np.random.default_rng(1)
    style, ids = random.normal(scale=0.1, size=(1, 256)), random.integers(43, 130, (1, 200))

    def speak(tokens: int, speed: float) -> tuple[float, float]:
        """Return the seconds of speech, and the milliseconds that making it took."""
        inputs = {"input_ids": ids[:, :tokens], "style": style.astype(np.float32)}
        inputs["speed"] = np.array([speed], np.float32)
        start = time.perf_counter()
        [samples] = program.run(inputs)
        took = time.perf_counter() - start
        if not np.isfinite(samples).all():
            raise SystemExit(f"the samples for {tokens} tokens are not all finite")
        return samples.size / SAMPLE_RATE, took * 1000

    # Durations are whole frames, so this takes the speed that comes nearest from above.
    guess = 10 * speak(TOKENS, 10)[0] / SECONDS
    lengths = ((speak(TOKENS, x)[0], x) for x in guess * np.geomspace(0.7, 1.4, 60))
    seconds, speed = min(x for x in lengths if x[0] >= SECONDS)
    seen = statistics.median(speak(TOKENS, speed)[1] for _ in range(100))
    print(f"{seconds:.2f} s of speech from {TOKENS} tokens: {seen:.2f} ms")
    extra = []
    for tokens in (n for n in range(TOKENS - 10, TOKENS + 11) if n != TOKENS):
        first, *later = (speak(tokens, speed)[1] for _ in range(10))
        extra.append(first - statistics.median(later))
    print(f"a new length adds {statistics.median(extra):.1f} ms, and at most {max(extra):.1f}")


def main() -> None:
    options = parse_flags(argparse.ArgumentParser(description=__doc__))
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.programs or options.prepare or Path(scratch)
        if options.arch:
            folder.mkdir(parents=True, exist_ok=True)
            prepare(options.arch, folder)
        if not options.prepare:
            measure(seeded(folder))


if __name__ == "__main__":
    main()
