"""Run kernels on tensors of more than 4 GiB, and check every element against PyTorch.

    python benchmarks/large_tensors.py --arch sm_90                      compile and run
    python benchmarks/large_tensors.py --arch sm_90 --prepare programs   compile only; needs no GPU
    python benchmarks/large_tensors.py --programs programs               run only; needs no MLIR

The data are small random integers, whose sums are exact in any order, so results must be equal.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rocfuse
from rocfuse.types.datatypes import DType, TensorType

F16, F32, I8, I64 = DType.F16, DType.F32, DType.I8, DType.I64
TABLE_ROWS = 262144
CHUNK_ELEMENTS = 2**26
SPARE_BYTES = 3 * 2**30
"""For PyTorch's results on one chunk."""
INTEGER_POISON = -128


@dataclass(frozen=True)
class Case:
    name: str
    inputs: tuple[TensorType, ...]
    ours: Callable[..., Any]
    """From a `Builder` and the inputs."""
    theirs: Callable[..., Any]
    """From `torch`, a slice of the result's first axis and the inputs, to that part of it."""

    def compile(self, arch: str) -> rocfuse.Program:
        from rocfuse.checking.selftest.graphs import graph

        return rocfuse.compile(graph(self.ours, *self.inputs), arch=arch)


def _conv(b: Any, x: Any, w: Any) -> Any:
    ones = {"strides": (1, 1), "pads": (1, 1, 1, 1), "dilations": (1, 1)}
    return b.op("hip.conv", x, w, kernel_shape=(3, 3), group=1, **ones)


def _conv_by_taps(torch: Any, part: slice, x: Any, w: Any) -> Any:
    """As matrix products, since a library's convolution may transform its inputs and round."""
    padded, (height, width) = torch.nn.functional.pad(x[part].float(), (1, 1, 1, 1)), x.shape[2:]
    return sum(
        torch.einsum("nchw,mc->nmhw", padded[..., i : i + height, j : j + width], tap.float())
        for i, row in enumerate(w.unbind(2))
        for j, tap in enumerate(row.unbind(2))
    )


def _weights_gradient(b: Any, x: Any, dy: Any) -> Any:
    window = {"kernel_shape": (3, 3), "strides": (1, 1), "pads": (1, 1, 1, 1), "dilations": (1, 1)}
    return b.op("rocfuse.conv_backward_weights", x, dy, group=1, **window)


def _weights_gradient_by_taps(torch: Any, part: slice, x: Any, dy: Any) -> Any:
    """Its sums run over 37 million pixels, but their signs keep them far below 2^24."""
    total, (height, width) = 0, x.shape[2:]
    for images in _chunks(x):
        padded = torch.nn.functional.pad(x[images].double(), (1, 1, 1, 1))
        slopes = dy[images, part].double().flatten(2)
        taps = (padded[..., i : i + height, j : j + width] for i in range(3) for j in range(3))
        total += torch.stack([(slopes @ tap.flatten(2).mT).sum(0) for tap in taps], -1)
    return torch.unflatten(total, -1, (3, 3))


CASES = (
    Case(
        "elementwise",
        (TensorType((2**32 + 1024,), I8),),
        lambda b, x: b.op("hip.add", x, b.scalar(1, I8)),
        lambda torch, part, x: x[part] + 1,
    ),
    Case(
        "gather",
        (TensorType((TABLE_ROWS, 8960), F32), TensorType((4096,), I64)),
        lambda b, table, rows: b.op("hip.gather", table, rows),
        lambda torch, part, table, rows: table[rows[part]],
    ),
    Case(
        "conv",
        (TensorType((1100, 32, 250, 250), F16), TensorType((32, 32, 3, 3), F16)),
        _conv,
        _conv_by_taps,
    ),
    Case(
        "conv_backward_weights",
        (TensorType((600, 32, 250, 250), F32),) * 2,
        _weights_gradient,
        _weights_gradient_by_taps,
    ),
    Case(
        "transpose",
        (TensorType((65544, 65552), I8),),
        lambda b, x: b.transpose(x, (1, 0)),
        lambda torch, part, x: x[:, part].T,
    ),
    Case(
        "reduction",
        (TensorType((270001, 4100), F32),),
        lambda b, x: b.op("hip.reduce_sum", x, b.integers([1]), keepdims=0),
        lambda torch, part, x: x[part].sum(1),
    ),
)


def bytes_needed(program: rocfuse.Program) -> int:
    tensors = (*program.inputs.values(), *program.outputs.values())
    return sum(tensor.bytes for tensor in tensors) + program.manifest.workspace_bytes + SPARE_BYTES


def _chunks(tensor: Any) -> Iterator[slice]:
    step = max(1, CHUNK_ELEMENTS // tensor[0].numel())
    return (slice(start, start + step) for start in range(0, len(tensor), step))


def _empty(torch: Any, tensor: TensorType) -> Any:
    return torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype.numpy.name), device="cuda")


def _random(torch: Any, tensor: TensorType) -> Any:
    values = _empty(torch, tensor)
    if tensor.dtype is I64:
        values.random_(0, TABLE_ROWS)
        values[:3] = torch.tensor([TABLE_ROWS - 1, 255999, 0])
        return values
    for part in _chunks(values):
        values[part].random_(-8, 9)
    return values


def count_wrong(torch: Any, case: Case, program: rocfuse.Program) -> int:
    torch.manual_seed(0)
    inputs = [_random(torch, tensor) for tensor in case.inputs]
    [tensor] = program.outputs.values()
    result = _empty(torch, tensor)
    result.fill_(float("nan") if tensor.dtype.is_float else INTEGER_POISON)
    program.run(inputs, stream=torch.cuda.current_stream(), outputs=[result])
    return sum(
        int((result[part] != case.theirs(torch, part, *inputs).to(result.dtype)).sum())
        for part in _chunks(result)
    )


def run(folder: Path) -> None:
    import torch

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    failed = []
    for case in CASES:
        with rocfuse.load(folder / f"{case.name}.rocfuse") as program:
            wrong = count_wrong(torch, case, program)
            [result] = program.outputs.values()
            bits = max(kernel.index_bits for kernel in program.manifest.kernels.values())
        torch.cuda.empty_cache()
        sizes = f"{case.inputs[0].bytes / 2**30:.2f} GiB to {result.bytes / 2**30:.2f} GiB"
        print(f"{case.name}: {sizes}, {bits}-bit; {wrong} of {result.size} are wrong", flush=True)
        failed += [case.name] if wrong else []
    if failed:
        raise SystemExit(f"wrong: {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--arch", help="compile for this architecture")
    source.add_argument("--programs", type=Path, help="run the programs prepared in this folder")
    parser.add_argument("--prepare", type=Path, help="save the programs in this folder, and stop")
    options = parser.parse_args()
    if options.prepare and not options.arch:
        parser.error("--prepare needs --arch")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.programs or options.prepare or Path(scratch)
        if options.arch:
            folder.mkdir(parents=True, exist_ok=True)
            for case in CASES:
                case.compile(options.arch).save(folder / f"{case.name}.rocfuse")
        if not options.prepare:
            run(folder)


if __name__ == "__main__":
    main()
