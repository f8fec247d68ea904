"""Fits the model of tiled products to measured times, and says how well it then does.

    python benchmarks/fit_model.py
    python benchmarks/fit_model.py --prepare MODELS FOLDER
    python benchmarks/fit_model.py --add NAME BUNDLE DATABASE

`--prepare` builds each set's candidates, for `rocfuse tune FOLDER/NAME.zip` to measure. `--add`
then puts them in measurements/NAME.csv, from the database that they were measured into. The times
there are from an H200. The sets in HELD_OUT are never fitted to. The constants for patches are
fitted last, to patches.csv alone, whose convolutions were timed one config at a time.
"""

import argparse
import csv
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from real_models import MODELS
from scipy.optimize import least_squares
from tables import print_table
from workloads import Workload
from workloads.contractions import MEDIUM, WORKLOADS

import rocfuse
from rocfuse.checking.selftest.graphs import graph
from rocfuse.dialects import perf_config
from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.elements.spaces import MatmulShape, Window, WindowAxis
from rocfuse.lowering.families.gemm.defaults import gemm_config
from rocfuse.lowering.families.gemm.model import NVIDIA, Constants, modelled_seconds
from rocfuse.storage.database import Database
from rocfuse.targets.architectures import architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.tuning.bundle import Bundle
from rocfuse.types.datatypes import DType

FOLDER = Path(__file__).parent / "measurements"
HELD_OUT = ("vit",)
ASSUMED = ("fetch_us",)
PATCHES = "patches"
CARD = typical_gpu("sm_90")
KEYS = (
    *("m", "n", "k", "waves", "stages", "split_k"),
    *("stream_k", "workgroups", "fixup_kernel", "group", "layers"),
)
EVERY_KEY = (*KEYS, "async_copy", "patch_width", "patch_channels")
LOG_BOUNDS = (-8, 3)
LEVEL_WEIGHT = 0.4
"""Of a kernel's mean error. The model does not see epilogues, and its main job is to rank."""


@dataclass(frozen=True)
class Kernel:
    product: MatmulShape
    seconds: dict[GemmConfig, float]

    def errors(self, fit: Constants) -> np.ndarray:
        """Logarithms of modelled over measured time."""
        modelled = [modelled_seconds(self.product, config, CARD, fit) for config in self.seconds]
        return np.log(np.array(modelled) / list(self.seconds.values()))

    def residuals(self, fit: Constants) -> np.ndarray:
        """The faster configs count for more."""
        errors, weights = self.errors(fit), 1 / np.array(list(map(self.regret, self.seconds)))
        return (errors - (1 - LEVEL_WEIGHT) * np.average(errors, weights=weights**2)) * weights

    def regret(self, config: GemmConfig) -> float:
        return self.seconds[config] / min(self.seconds.values())


def prepare(models: Path, folder: Path) -> None:
    large = [workload for workload in WORKLOADS if workload.group == "large"]
    tune = partial(rocfuse.tune, arch=CARD.arch, space="full")
    for name, workloads in ("medium", MEDIUM), ("large", large):
        tune(_side_by_side(workloads), prepare=folder / f"{name}.zip")
    for model in (model for model in MODELS if model.name in ("resnet50", "minilm", "vit")):
        shapes = {name: array.shape for name, array in model.inputs.items()}
        tune(model.path(models), prepare=folder / f"{model.name}.zip", dtype="f16", shapes=shapes)


def _side_by_side(workloads: Sequence[Workload]) -> Any:
    def body(builder: Any, *values: Any) -> list[Any]:
        rest = iter(values)
        return [
            x.build(builder, *islice(rest, len(x.inputs)), prefix=f"{number}.")
            for number, x in enumerate(workloads)
        ]

    return graph(body, *(tensor for workload in workloads for tensor in workload.inputs))


def add(name: str, bundle: Bundle, database: Database) -> None:
    path, trials = FOLDER / f"{name}.csv", [x for x in database.trials() if x.status == "passed"]
    lines = path.read_text().splitlines()[1:] if path.exists() else []
    times = dict(line.rsplit(",", 1) for line in lines)
    for number in range(len(bundle.index.candidates)):
        subject, _ = bundle.read(number)
        _, shape, dtype = subject.kernel.summary.split()
        for trial in (x for x in trials if x.key.kernel == subject.kernel.digest):
            if isinstance(config := perf_config.parse(trial.config), GemmConfig):
                row = (number, shape, dtype, *(getattr(config, key) for key in KEYS))
                times[",".join(map(str, row))] = f"{trial.seconds * 1e6:.3f}"
    heading = ",".join(("kernel", "shape", "dtype", *KEYS, "us"))
    path.write_text("\n".join([heading, *sorted(map(",".join, times.items())), ""]))


def read(path: Path) -> list[Kernel]:
    times = defaultdict(dict)
    with path.open() as stream:
        for row in csv.DictReader(stream):
            config = GemmConfig(**{key: int(row[key]) for key in EVERY_KEY if key in row})
            kernel = row["kernel"], row["shape"], row["dtype"], row.get("window")
            times[kernel][config] = float(row["us"]) * 1e-6
    return [Kernel(_product(*kernel[1:]), seconds) for kernel, seconds in times.items()]


def _product(shape: str, dtype: str, window: str | None) -> MatmulShape:
    """A window is its images, its channels, and `outputs:taps:stride:dilation` for each axis."""
    product = MatmulShape(*[1, *map(int, shape.split("x"))][-4:], DType(dtype), None)
    if window is None:
        return product
    images, channels, *spelled = window.split()
    axes = tuple(WindowAxis(*map(int, axis.split(":"))) for axis in spelled)
    return replace(product, window=Window(int(images), int(channels), axes, True, None, None))


def fitted(kernels: list[Kernel], base: Constants, *, for_patches: bool) -> Constants:
    names = (x for x in vars(base) if x not in ASSUMED and x.startswith("patch") == for_patches)
    free = {name: getattr(base, name) for name in names}

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        fit = replace(base, **dict(zip(free, map(float, np.exp(logarithms)))))
        return np.concatenate([kernel.residuals(fit) for kernel in kernels])

    start = np.log(list(free.values())).clip(*LOG_BOUNDS)
    best = least_squares(
        residuals, start, bounds=LOG_BOUNDS, loss="soft_l1", f_scale=0.05, ftol=1e-4
    )
    return replace(base, **{name: float(f"{x:.3g}") for name, x in zip(free, np.exp(best.x))})


def scores(kernels: list[Kernel], fit: Constants) -> list[str]:
    errors = np.expm1(np.abs(np.concatenate([kernel.errors(fit) for kernel in kernels])))
    favourites = [
        x.regret(min(x.seconds, key=lambda c, x=x: modelled_seconds(x.product, c, CARD, fit)))
        for x in kernels
    ]
    defaults = [gemm_config(x.product, architecture(CARD.arch), may_split=True) for x in kernels]
    timed = [x.regret(config) for x, config in zip(kernels, defaults) if config in x.seconds]
    return [
        *(str(len(kernels)), str(errors.size)),
        *(f"{np.quantile(errors, share):.1%}" for share in (0.5, 0.9)),
        f"{statistics.geometric_mean(favourites):.3f}",
        f"{statistics.geometric_mean(timed):.3f}" if len(timed) == len(kernels) else "not timed",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prepare", nargs=2, type=Path, metavar=("MODELS", "FOLDER"))
    parser.add_argument("--add", nargs=3, metavar=("NAME", "BUNDLE", "DATABASE"))
    parser.add_argument("--no-fit", action="store_true", help="only score today's constants")
    arguments = parser.parse_args()
    if arguments.prepare:
        prepare(*arguments.prepare)
        return
    if arguments.add:
        name, bundle, path = arguments.add
        with Database(path) as database:
            add(name, Bundle(Path(bundle)), database)
        return
    sets = {path.stem: read(path) for path in sorted(FOLDER.glob("*.csv"))}
    fit = NVIDIA
    if not arguments.no_fit:
        plain = [x for name in sets if name not in (*HELD_OUT, PATCHES) for x in sets[name]]
        fit = fitted(sets[PATCHES], fitted(plain, fit, for_patches=False), for_patches=True)
        for field in fields(fit):
            print(f"    {field.name}={getattr(fit, field.name)},")
    columns = ("Set", "Kernels", "Times", "Median error", "90th percentile")
    rows = (
        [name + " (held out)" * (name in HELD_OUT), *scores(x, fit)] for name, x in sets.items()
    )
    print_table((*columns, "Favourite / best", "Default / best"), rows)


if __name__ == "__main__":
    main()
