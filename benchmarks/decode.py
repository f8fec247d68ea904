"""Time a language model's step from one token to the next, after 512 tokens, beside PyTorch.

    python benchmarks/decode.py --arch sm_90 --prepare programs   compile only; needs no GPU
    python benchmarks/decode.py --programs programs               time only; needs no MLIR
    python benchmarks/decode.py --programs programs --compile-peer

Both sides have the same seeded weights and cache, and pick the likeliest token on the GPU. PyTorch
has a static cache and replays a CUDA graph. `--compile-peer` also times it with torch.compile.
`--persistent`, given to both steps, also times rocfuse's step as one launch.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu_bench import ROUNDS, Bench, WrongResultError, parse_flags
from workloads.decoders import CONTEXT, DECODERS, STEPS, Decoder, Peer

import rocfuse

_TOLERANCE = 5e-2
"""PyTorch's 4-bit product takes only bf16."""


def on_the_gpu(torch: Any, step: Callable[[], object]) -> float:
    """Microseconds for a step. All are queued behind a busy kernel, so the host is not timed."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(STEPS * 400_000)
    start.record()
    for _ in range(STEPS):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end) * 1000 / STEPS)


def on_the_clock(torch: Any, step: Callable[[], object]) -> float:
    """Microseconds for a step, if the host waits for each token."""
    stream = torch.cuda.current_stream()
    stream.synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
        stream.synchronize()
    return (time.perf_counter() - start) * 1e6 / STEPS


class Ours:
    def __init__(self, torch: Any, path: Path, peer: Peer) -> None:
        weights = peer.host_weights(rocfuse.load(path).manifest.parameters)
        self.program, self.peer = rocfuse.load(path, weights), peer
        self.logits = torch.empty(self.program.outputs["output0"].shape, device="cuda").half()
        self.rewind()
        self.bound = self.program.bind_tensors([], [self.logits])
        self.stream = torch.cuda.current_stream()

    def rewind(self) -> None:
        self.program.state.write(self.peer.host_state())

    def step(self) -> None:
        self.bound.launch(self.stream)


def measure(
    bench: Bench, decoder: Decoder, path: Path, joined: Path | None, compiles_peer: bool
) -> None:
    torch, rate = bench.torch, bench.card()["copy_gb_per_s"]
    peer = Peer(torch, decoder)
    ours = Ours(torch, path, peer)
    steps = {"rocfuse": ours.step, "eager": peer.captured(compiles=False)}
    if compiles_peer:
        steps["compile"] = peer.captured(compiles=True)
    ours.step()
    for name in list(steps)[1:]:
        peer.rewind()
        steps[name]()
        error = float((ours.logits.float() - peer.logits).norm() / peer.logits.norm())
        if not error <= _TOLERANCE:
            raise WrongResultError(f"the logits differ from those of {name} by {error}")
    owners = {"rocfuse": ours}
    if joined is not None:
        one = owners["persistent"] = Ours(torch, joined, peer)
        steps["persistent"] = one.step
        one.step()
        if not torch.equal(one.logits, ours.logits):
            raise WrongResultError("the logits of one launch differ from those of many")
    samples: dict[tuple[str, Any], list[float]] = {}
    for _, name, timer in itertools.product(range(ROUNDS // 3), steps, (on_the_gpu, on_the_clock)):
        with bench.alone():
            owners.get(name, peer).rewind()
            samples.setdefault((name, timer), []).append(timer(torch, steps[name]))
    times = {key: statistics.median(own) for key, own in samples.items()}
    launches, own = ours.program.manifest.launches, times["rocfuse", on_the_gpu]
    needed = decoder.bytes_of_a_step(CONTEXT)
    moved = sum(x.bytes_read + x.bytes_written for x in launches)
    print(
        f"{decoder.name} on {torch.cuda.get_device_name()}: {len(launches)} launches move "
        f"{moved / needed:.2f}x the weights and cache, at {needed / own / 1000 / rate:.0%} of copy"
    )
    for name in steps:
        gpu, wall = times[name, on_the_gpu], times[name, on_the_clock]
        print(f"  {name}: {gpu:.0f} us ({gpu / own:.2f}x), and {wall:.0f} with a wait", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=DECODERS, default=list(DECODERS))
    parser.add_argument("--compile-peer", action="store_true", help="also time torch.compile")
    parser.add_argument("--persistent", action="store_true", help="also time one launch")
    options = parse_flags(parser)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.programs or options.prepare or Path(scratch)
        for decoder in (DECODERS[name] for name in options.only):
            path = folder / f"{decoder.name}.rocfuse"
            joined = path.with_stem(f"{decoder.name}@persistent") if options.persistent else None
            if options.arch:
                folder.mkdir(parents=True, exist_ok=True)
                decoder.prepare(options.arch, path)
                if joined is not None:
                    decoder.prepare(options.arch, joined, "persistent")
            if not options.prepare:
                measure(Bench(), decoder, path, joined, options.compile_peer)


if __name__ == "__main__":
    main()
