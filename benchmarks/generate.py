"""Time the token loop of `rocfuse generate` on the clock, beside the GPU's time for its steps.

    python benchmarks/generate.py FOLDER --arch sm_90 --prepare programs   needs no GPU
    python benchmarks/generate.py --programs programs                      needs no MLIR

FOLDER is an export. Its weights are replaced by seeded ones, so that no file of them is needed.
"""

import argparse
import json
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from gpu_bench import Bench, WrongResultError, parse_flags

import rocfuse
from rocfuse.generation import Generator, Sampling
from rocfuse.generation.loop import NEXT, TOKENS

PROMPT, STEPS, ROUNDS = " the" * 512, 128, 5
SAMPLINGS = {
    "greedy": Sampling(0),
    "temperature": Sampling(0.8),
    "top-p": Sampling(0.8, top_p=0.9),
    "top-k-p": Sampling(0.8, 50, 0.9),
}


def prepare(options: argparse.Namespace, folder: Path) -> None:
    """A folder with no end token, and with Programs in the place of the model."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(options.folder / "tokenizer.json", folder)
    (folder / "config.json").write_text("{}")
    (folder / "model.onnx").touch()
    for name in options.only:
        sampling = SAMPLINGS[name]
        generator = Generator(options.folder, options.arch, sampling=sampling, dtype=options.dtype)
        generator.program.save(folder / f"{name}.rocfuse", weights=False)


def seeded(path: Path) -> rocfuse.Program:
    rng = np.random.default_rng(0)

    def weight(shape: tuple[int, ...], dtype: Any) -> Any:
        if dtype.kind in "iu":
            return rng.integers(0, 256, shape, np.uint8).astype(dtype)
        return ((rng.random(shape, np.float32) - 0.5) * 0.05 + (len(shape) == 1)).astype(dtype)

    program = rocfuse.load(path)
    types = program.manifest.parameters
    return program.bind({name: weight(x.shape, x.dtype.numpy) for name, x in types.items()})


def on_the_gpu(torch: Any, generator: Generator, sampling: Sampling) -> float:
    """Microseconds for a step on GPU tensors. All are queued behind a busy kernel."""
    first = generator.generate(PROMPT, 1, raw=True, seed=0).finish().tokens
    token, seed = torch.tensor([first], device="cuda"), torch.tensor(0, device="cuda")
    numbers = {x: torch.tensor(n, dtype=torch.float64).cuda() for x, n in sampling.inputs.items()}
    step = generator.program.bind_tensors(
        {TOKENS: token, **numbers}, {NEXT: token.clone()}, seed=seed
    )
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):
        step.launch()
    torch.cuda._sleep(STEPS * 400_000)
    start.record()
    for _ in range(STEPS - 2):
        step.launch()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end) * 1000 / (STEPS - 2))


def one_by_one(generator: Generator, count: int) -> list[int]:
    """The greedy tokens if the host passes each one on."""
    tokens = generator.generate(PROMPT, 1, raw=True).finish().tokens
    while len(tokens) < count:
        tokens.append(generator.program.run([np.array([tokens[-1:]])])[0].item())
    return tokens


def measure(torch: Any, folder: Path, name: str) -> dict[str, float]:
    generator = Generator(folder, sampling=SAMPLINGS[name])
    with seeded(folder / f"{name}.rocfuse") as generator.program:
        runs = [
            generator.generate(PROMPT, STEPS + 1, raw=True, seed=0).finish() for _ in range(ROUNDS)
        ]
        expected = one_by_one(generator, STEPS + 1) if name == "greedy" else runs[0].tokens
        if any(x.tokens != expected for x in runs):
            raise WrongResultError(f"{name}: the tokens differ from run to run")
        gpu = statistics.median(
            on_the_gpu(torch, generator, SAMPLINGS[name]) for _ in range(ROUNDS)
        )
    wall = statistics.median(1e6 / (x.tokens_per_second or 0) for x in runs)
    prompt = statistics.median(1e3 * (x.prompt_seconds or 0) for x in runs)
    launches, _ = generator.cost_of_a_token(len(runs[0].prompt_tokens))
    print(
        f"{name} on {torch.cuda.get_device_name()}: {launches} launches, {gpu:.0f} us on the GPU, "
        f"{wall:.0f} on the clock ({wall / gpu:.3f}x); the prompt takes {prompt:.1f} ms; "
        f"{len(set(expected))} distinct tokens",
        flush=True,
    )
    return {"launches": launches, "gpu_us": gpu, "wall_us": wall, "prompt_ms": prompt}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="the export to compile")
    parser.add_argument("--dtype", choices=("f16", "bf16"))
    parser.add_argument("--only", nargs="+", choices=SAMPLINGS, default=list(SAMPLINGS))
    options = parse_flags(parser)
    if (options.arch is None) != (options.folder is None):
        parser.error("give a folder and --arch together")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.programs or options.prepare or Path(scratch)
        if options.arch:
            prepare(options, folder)
        if not options.prepare:
            torch = Bench().torch
            results = {name: measure(torch, folder, name) for name in options.only}
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
