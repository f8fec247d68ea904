"""Fits the model of attention to measured times, and says how well it then does.

    python benchmarks/fit_attention.py [--no-fit]

The times in measurements/attention/ are of f16 kernels on an H200, replayed back to back. Each
shape has a sample of configs, with most defaults among them. `held_out.csv` is never fitted to.
"""

import argparse
import csv
import statistics
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from tables import print_table

from rocfuse.dialects.perf_config import AttentionConfig
from rocfuse.elements.spaces import MatmulShape, Scores
from rocfuse.lowering.families.attention.defaults import attention_config
from rocfuse.lowering.families.attention.model import NVIDIA, Constants, modelled_seconds
from rocfuse.targets.architectures import architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.types.datatypes import DType

FOLDER = Path(__file__).parent / "measurements" / "attention"
CARD = typical_gpu("sm_90")
KEYS = ("m", "n", "waves", "layers", "stages", "hold_queries", "split_k", "waves_per_eu")
ASSUMED = ("latency_us",)
LOG_BOUNDS = (-8, 4)
LEVEL_WEIGHT = 0.4
"""Of a shape's mean error. The model does not see masks, and its main job is to rank."""
Times = dict[AttentionConfig, float]
Shapes = list[tuple[MatmulShape, Times]]


def read(path: Path) -> Shapes:
    """A row gives the times of one config with each of several numbers of heads."""
    shapes = defaultdict(dict)
    with path.open() as stream:
        for row in csv.DictReader(stream):
            config = AttentionConfig(fast_exp2=1, **{key: int(row[key]) for key in KEYS})
            lengths = (int(row[key]) for key in ("queries", "keys", "size"))
            problem = (*lengths, row["mask"])
            for heads, us in zip(row["heads"].split(), row["us"].split(), strict=True):
                shapes[int(heads), *problem][config] = float(us) * 1e-6
    return [(_shape(*problem), times) for problem, times in shapes.items()]


def _shape(heads: int, queries: int, keys: int, size: int, mask: str) -> MatmulShape:
    scores = Scores(queries, size, mask == "causal", masks_by_row=mask == "bias")
    return MatmulShape(heads, queries, size, keys, DType.F16, None, scores)


def errors(product: MatmulShape, times: Times, fit: Constants) -> np.ndarray:
    """Logarithms of modelled over measured time."""
    return np.log([modelled_seconds(product, x, CARD, fit) / time for x, time in times.items()])


def fitted(shapes: Shapes) -> Constants:
    free = {name: value for name, value in vars(NVIDIA).items() if name not in ASSUMED}

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        fit, parts = replace(NVIDIA, **dict(zip(free, map(float, np.exp(logarithms))))), []
        for product, times in shapes:
            # The faster configs count for more.
            weights = (min(times.values()) / np.array(list(times.values()))) ** 2
            own = errors(product, times, fit)
            parts.append((own - (1 - LEVEL_WEIGHT) * np.average(own, weights=weights**2)) * weights)
        return np.concatenate(parts)

    start = np.log(list(free.values())).clip(*LOG_BOUNDS)
    best = least_squares(
        residuals, start, bounds=LOG_BOUNDS, loss="soft_l1", f_scale=0.05, ftol=1e-3
    )
    return replace(NVIDIA, **{name: float(f"{x:.3g}") for name, x in zip(free, np.exp(best.x))})


def scores(shapes: Shapes, fit: Constants) -> list[str]:
    wrong = np.expm1(np.abs(np.concatenate([errors(*shape, fit) for shape in shapes])))
    favourites, defaults = [], []
    for product, times in shapes:
        favourite = min(times, key=lambda x, p=product: modelled_seconds(p, x, CARD, fit))
        default = attention_config(product, architecture(CARD.arch), may_split=True)
        favourites.append(times[favourite] / min(times.values()))
        defaults += [times[default] / min(times.values())] if default in times else []
    return [
        *(str(len(shapes)), str(wrong.size), f"{np.median(wrong):.1%}"),
        f"{statistics.geometric_mean(favourites):.3f}",
        f"{statistics.geometric_mean(defaults):.3f} ({len(defaults)} timed)" if defaults else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-fit", action="store_true", help="only score today's constants")
    sets, fit = {path.stem: read(path) for path in sorted(FOLDER.glob("*.csv"))}, NVIDIA
    if not parser.parse_args().no_fit:
        fit = fitted(sets["fitted"])
        for name, value in vars(fit).items():
            print(f"    {name}={value},")
    columns = ("Set", "Shapes", "Times", "Median error", "Favourite / best", "Default / best")
    print_table(columns, ([name, *scores(shapes, fit)] for name, shapes in sets.items()))


if __name__ == "__main__":
    main()
