"""Run a model or a compiled program, or time it."""

import argparse
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from rocfuse.runtime.faults import DataError
from rocfuse.runtime.gpu.devices import arch_for
from rocfuse.runtime.program import Program
from rocfuse.runtime.timing import Timings, measure
from rocfuse.support import files
from rocfuse.support.errors import Error
from rocfuse.tools.commands import tensors
from rocfuse.tools.commands.devices import add_device_flag
from rocfuse.tools.commands.model import add_model_arguments, add_weights_flag, load_or_compile
from rocfuse.tools.display import bytes_moved, print_table, size
from rocfuse.types.datatypes import Array, TensorType
from rocfuse.types.seeds import SEED

_VALUES_SHOWN = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_weights_flag(parser)
    add_device_flag(parser)
    tensors.add_input_flags(parser)
    parser.add_argument("--random", action="store_true", help="make up the inputs not given")
    parser.add_argument(
        "--bench", action="store_true", help="time each launch and the whole; implies --random"
    )
    parser.add_argument(
        "-o", dest="output", metavar="OUT.npz", type=Path, help="save the outputs, by name"
    )


def run(arguments: argparse.Namespace) -> int:
    allow_random = arguments.random or arguments.bench
    if arguments.bench and arguments.device == "sim":
        raise Error("--bench needs a GPU; the simulator does not model time")
    with load_or_compile(arguments, lambda: arch_for(arguments.device)) as program:
        if arguments.seed is not None and not allow_random and SEED not in program.planner.inputs:
            raise Error("--seed is for random inputs: add --random, as the model has no use for it")
        inputs = tensors.gather_inputs(arguments, program, allow_random)
        if arguments.output is not None:
            files.claim(arguments.output, "results")
        made_up = inputs.keys() - tensors.given_paths(arguments.input, inputs).keys()
        start = program.state.read() if arguments.bench and program.manifest.state else None
        inputs, results = _run(program, inputs, made_up, arguments.device, arguments.seed)
        outputs = dict(zip(program.outputs, results))
        if start is not None:
            program.state.write(start)  # the inputs may suit no other length
        if arguments.bench:
            _print_timings(measure(program, inputs, arguments.device))
        if arguments.output is not None:
            tensors.write_npz(arguments.output, outputs)
        elif not arguments.bench:
            _print_outputs(outputs, program.outputs)
    return 0


def _run(
    program: Program,
    inputs: dict[str, Array],
    made_up: Collection[str],
    device: str | None,
    seed: int | None,
) -> tuple[dict[str, Array], list[Array]]:
    """Return the inputs that were used, and the results. Random integers may be bad indices."""
    integers = [name for name in made_up if inputs[name].dtype.kind in "iu"]
    try:
        return inputs, program.run(inputs, device, seed=seed)
    except DataError as fault:
        for number in (1, 0) if integers else ():
            plain = inputs | {name: np.full_like(inputs[name], number) for name in integers}
            with suppress(DataError):
                results = program.run(plain, device, seed=seed)
                note = f"random integers do not suit {fault.where}, so they are all {number}"
                warnings.warn(note, stacklevel=1)
                return plain, results
        raise


def _print_outputs(outputs: Mapping[str, Array], types: Mapping[str, TensorType]) -> None:
    def first_values(array: Array) -> str:
        values = tensors.plain(array.flat[:_VALUES_SHOWN]).tolist()
        shown = [f"{x:.6g}" if isinstance(x, float) else str(x) for x in values]
        return ", ".join(shown + ["..."] * (array.size > len(shown)))

    rows = (
        (name, TensorType(array.shape, types[name].dtype), first_values(array))
        for name, array in outputs.items()
    )
    print_table(("output", "type", "values"), rows)


def _print_timings(timings: Timings) -> None:
    manifest = timings.manifest

    def figures(moved: int, seconds: float) -> tuple[str, str, str]:
        rate = f"{moved / seconds / 1e9:.1f}" if seconds else "-"
        return f"{seconds * 1e6:.1f}", size(moved), rate

    rows: list[tuple[object, ...]] = [
        (number, launch.kernel, *figures(launch.bytes_read + launch.bytes_written, seconds))
        for number, (launch, seconds) in enumerate(zip(manifest.launches, timings.launch_seconds))
    ]
    rows.append(("", "whole program", *figures(bytes_moved(manifest), timings.total_seconds)))
    print_table((">#", "kernel", ">time (us)", ">moved", ">GB/s"), rows)
    print(f"Medians on {timings.gpu}, with warm caches and without copies to or from the host.")
