"""Generate text with a language model that Optimum or onnxruntime-genai exported."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rocfuse.tools.commands.devices import add_device_flag
from rocfuse.tools.display import printable, progress_bar

if TYPE_CHECKING:
    from rocfuse.generation import Generation

_SAMPLING = ("temperature", "top_k", "top_p")
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")
_ENDINGS = {
    "end_token": "the end token",
    "max_new_tokens": "--max-new-tokens",
    "context": "a full cache (see --context)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="what the exporter wrote")
    parser.add_argument("--prompt", metavar="TEXT", required=True, help="the user's message")
    parser.add_argument("--raw", action="store_true", help="continue it, with no chat template")
    parser.add_argument(
        "--max-new-tokens", metavar="N", type=int, help="by default as many as the cache holds"
    )
    add_device_flag(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object at the end")
    group = parser.add_argument_group("sampling; without these it takes the likeliest token")
    group.add_argument("--temperature", metavar="T", type=float, help="by default 1")
    group.add_argument("--top-k", metavar="K", type=int, help="keep the K likeliest tokens")
    group.add_argument("--top-p", metavar="P", type=float, help="keep the fewest that add up to P")
    group.add_argument("--seed", metavar="N", type=int, help="the same seed gives the same text")
    group = parser.add_argument_group("compiling the model")
    group.add_argument("--arch", help="the target, such as gfx1151; by default the GPU's")
    group.add_argument("--dtype", choices=("f16", "bf16"), help="the float type to compute in")
    group.add_argument(
        "--context", metavar="N", type=int, help="tokens in the cache; by default up to 4096"
    )
    group.add_argument("--no-cache", action="store_true", help="do not use the compile cache")


def run(arguments: argparse.Namespace) -> int:
    # `rocfuse --help` imports this module, and must work without the extra.
    from rocfuse.generation import Generator, Sampling

    given = {x: value for x in _SAMPLING if (value := getattr(arguments, x)) is not None}
    is_sampled = given or arguments.seed is not None
    with progress_bar() as progress:
        generator = Generator(
            arguments.folder,
            arguments.arch,
            arguments.device,
            sampling=Sampling(**given) if is_sampled else Sampling(temperature=0),
            dtype=arguments.dtype,
            context=arguments.context,
            cache=not arguments.no_cache,
            progress=progress,
        )
        generation = generator.generate(
            arguments.prompt, arguments.max_new_tokens, raw=arguments.raw, seed=arguments.seed
        )
    with generator.program:
        if not arguments.json:
            _stream(generation)
            return 0
        generation.finish()
    fields = ("text", "tokens", "prompt_tokens", "stop_reason", "prompt_seconds")
    report = {name: getattr(generation, name) for name in (*fields, "tokens_per_second")}
    # The last step read all but two tokens from the cache: its own input and its result.
    past = len(generation.prompt_tokens) + len(generation.tokens) - 2
    launches, moved = generator.cost_of_a_token(max(past, 0))
    print(json.dumps(report | {"launches_per_token": launches, "bytes_per_token": moved}))
    return 0


def _stream(generation: "Generation") -> None:
    is_terminal, encoding = sys.stdout.isatty(), sys.stdout.encoding or "utf-8"
    for piece in generation:
        shown = _CONTROLS.sub(lambda x: printable(x[0]), piece) if is_terminal else piece
        print(shown.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    print()
    parts = [f"{len(generation.prompt_tokens)} prompt tokens", f"{len(generation.tokens)} new"]
    if generation.prompt_seconds is not None:
        parts[0] += f" in {generation.prompt_seconds:.2f} s"
    if generation.tokens_per_second is not None:
        parts[1] += f" at {generation.tokens_per_second:,.2f} tokens/s"
    ending = _ENDINGS[generation.stop_reason or ""]
    print(f"{', then '.join(parts)}; stopped by {ending}", file=sys.stderr)
