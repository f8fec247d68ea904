"""The main loops of large products, convolutions and attention, beside Triton's. Needs no GPU.

    python benchmarks/gfx_loops.py --triton OTHER_VENV/bin/python
    python benchmarks/gfx_loops.py --only 'gemm_nt*' --arch gfx942 --config numStages=3 --outline

Both compilers' assembly is read by the same rules:

- Where a loop branches, the path counted is the one with the most matrix instructions, then the
  most loads and LDS accesses, then the fewest instructions. So a conditional prefetch counts, and
  a diagonal mask or a conditional rescale does not.
- Of several innermost loops that load and multiply, the main one has the fewest VALU for each
  matrix instruction. That passes over a loop that only serves the diagonal or the edge.
- A trip is the work on one slice of K or one tile of keys, however far the loop is unrolled.
- A 32x32 matrix instruction counts as two. Copies and accumulator moves count as VALU, and a dual
  instruction counts once.
- For int4, VALU is for each weight. With few rows, other waves hide the loads: cover has no guard.

Cover is the fewest matrix instructions between a global load, to registers or to LDS, and the wait
for it. Scratch memory is that of the whole kernel. So are bank conflicts, which are cycles for each
LDS access of one workgroup on the simulator, and so known for rocfuse alone. A figure that misses
its guard is in bold, and the exit status is then 1. These counts predict no time.

In an outline, M is a matrix instruction, G a global load, D one straight to LDS, !(n) a wait that
leaves n loads in flight, r and w LDS reads and writes, x another LDS instruction, | a barrier,
p a change of priority, S a spill or reload, and I a cache invalidation.
"""

import argparse
import importlib.util
import json
import math
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from gfx_quality import sampled_counters
from loops import ours
from loops.cases import CASES, Case, Packed, is_quantized
from loops.counts import Loop, main_loop, unpacking_loop
from loops.listing import loops_with
from tables import is_chosen, new_parser, print_table, save

from rocfuse.dialects.perf_config import TiledConfig

_TARGETS = ("gfx942", "gfx950", "gfx1151", "gfx1201")
_LEAST_COVER = 0.5
_MOST_VALU = {"gemm": (0.3, 0.4), "conv": (1.0, 1.5)}
"""On CDNA and on RDNA. Attention may have as many as Triton's."""
_MOST_FOR_A_WEIGHT = (2.5, 4.5)
"""For one row and for more. On gfx11, a directly fed matrix unit needs each weight twice."""
_MOST_FOR_RECODING = {"gfx942": 2.0, "gfx1151": 6.0}
"""These have no unit for OCP's 8-bit floats, and so recode or widen them on the way to LDS."""
_COLUMNS = ("Cover", "VALU", "Copies", "Scratch bytes", "Invalidations")


@dataclass(frozen=True)
class Side:
    config: str
    loop: Loop

    def figures(self) -> dict[str, str]:
        x = self.loop
        cover, copies = f"{x.cover} of {x.matrix}", f"{x.copies:.3g}"
        shown = cover, f"{x.valu:.2f}", copies, str(x.scratch_bytes), f"{x.invalidations:.3g}"
        return dict(zip(_COLUMNS, shown))


@dataclass(frozen=True)
class Result:
    rocfuse: Side
    triton: Side | None
    conflicts: float
    missed: list[str]
    """The columns whose guards rocfuse misses."""


def _tritons(python: str, case: Case, arch: str) -> Side | None:
    """None where a short loop has been unrolled away. Its kernels here are all 16-bit ones."""
    if is_quantized(case):
        return None
    command = [python, "-m", "loops.triton_kernels", case.name, arch]
    built = json.loads(subprocess.check_output(command, cwd=Path(__file__).parent))
    if not loops_with("matrix", built["assembly"]):
        return None
    return Side(built["config"], main_loop(built["assembly"], built["slice_products"]))


def measure(case: Case, arch: str, config: str | None, triton_python: str | None) -> Result | None:
    """None where a short loop has been unrolled away."""
    built = ours.build(case, arch, config)
    launch, is_tiled = built.manifest.launches[0], isinstance(built.config, TiledConfig)
    assembly = built.assembly()
    if isinstance(case, Packed):
        loop = unpacking_loop(assembly, built.slice_products, built.slice_weights)
    elif loops_with("matrix", assembly):
        loop = main_loop(assembly, built.slice_products)
    else:
        return None
    counters = sampled_counters(built.manifest, launch, [math.prod(launch.grid) // 2])
    conflicts = counters.bank_conflict_cycles / max(counters.lds_accesses, 1)
    triton = _tritons(triton_python, case, arch) if triton_python else None
    if isinstance(case, Packed):
        most_valu = _MOST_FOR_A_WEIGHT[case.m > 1]
    elif case.dtype.startswith("f8") and arch in _MOST_FOR_RECODING:
        most_valu = _MOST_FOR_RECODING[arch]
    elif case.group in _MOST_VALU:
        most_valu = _MOST_VALU[case.group][not arch.startswith("gfx9")]
    else:
        most_valu = triton.loop.valu if triton else math.inf
    misses = {
        "Cover": is_tiled and loop.cover < _LEAST_COVER * loop.matrix,
        "VALU": loop.valu > most_valu,
        "Scratch bytes": loop.scratch_bytes,
        "Invalidations": loop.invalidations,
        "Conflicts": conflicts,
    }
    missed = [column for column, is_missed in misses.items() if is_missed]
    return Result(Side(built.kernel.perf_config, loop), triton, conflicts, missed)


def _row(name: str, result: Result) -> list[str]:
    figures = result.rocfuse.figures() | {"Conflicts": f"{result.conflicts:.2g}"}
    marked = (f"**{x}**" if column in result.missed else x for column, x in figures.items())
    return [name, *marked, *(result.triton.figures().values() if result.triton else ())]


def _show(title: str, side: Side, options: argparse.Namespace) -> None:
    if options.outline or options.listing:
        print(f"{title}, {side.config}, unrolled {side.loop.trips}x")
        lines = [side.loop.outline()] * options.outline + side.loop.instructions * options.listing
        print(*(f"    {line}" for line in lines), sep="\n", end="\n\n", flush=True)


def _options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("--arch", nargs="+", default=_TARGETS)
    parser.add_argument("--config", help="a perf config, or key=value pairs to change the default")
    parser.add_argument(
        "--triton",
        metavar="PYTHON",
        default=sys.executable if importlib.util.find_spec("triton") else None,
        help="an interpreter that has Triton, if this one does not",
    )
    parser.add_argument("--outline", action="store_true", help="print each loop on one line")
    parser.add_argument("--listing", action="store_true", help="print each loop's instructions")
    options = parser.parse_args()
    options.cases = [case for case in CASES if is_chosen(options, case.name, case.group)]
    if not options.cases:
        parser.error(f"--only matches none of {', '.join(case.name for case in CASES)}")
    return options


def main() -> int:
    options, results = _options(), {}
    if not options.triton:
        print("Without --triton, attention's VALU has no guard.\n")
    theirs = [f"Triton's {_COLUMNS[0].lower()}", *_COLUMNS[1:]] if options.triton else []
    for arch in options.arch:
        rows = []
        for case in options.cases:
            result = measure(case, arch, options.config, options.triton)
            if result is None:
                print(f"{arch} {case.name} has no loop.\n")
                continue
            _show(f"{arch} {case.name}", result.rocfuse, options)
            if result.triton:
                _show(f"{arch} {case.name} in Triton", result.triton, options)
            results[f"{arch} {case.name}"] = asdict(result)
            rows.append(_row(case.name, result) + ([] if result.triton else ["-"] * len(theirs)))
        print_table([arch, *_COLUMNS, "Conflicts", *theirs], rows)
    save(options, results)
    failures = sum(bool(result["missed"]) for result in results.values())
    print(f"{failures} of {len(results)} loops miss a guard.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
