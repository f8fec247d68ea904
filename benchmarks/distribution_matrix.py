"""Compile every way to share a product's work, with every epilogue, into a selftest bundle.

    python benchmarks/distribution_matrix.py --arch sm_90 matrix.zip   needs no GPU
    rocfuse selftest --bundle matrix.zip                               needs no MLIR

The selftest itself has only enough of these cases for each pair of features to meet.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

from rocfuse.checking.selftest import bundle
from rocfuse.checking.selftest.recipe import compile_case
from rocfuse.checking.selftest.suites import distribution

_VARIANTS = {
    "ragged": (distribution.RAGGED, distribution.every_variant),
    "deep": (distribution.DEEP, distribution.deep_variants),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--arch", required=True)
    parser.add_argument("--sizes", nargs="+", choices=_VARIANTS, default=list(_VARIANTS))
    options = parser.parse_args()
    trials = (
        (f"{name}/{variant}", compile_case(partial(variant.recipe, *size), options.arch))
        for name, (size, variants) in _VARIANTS.items()
        if name in options.sizes
        for variant in variants()
    )
    cases = bundle.write(options.bundle, options.arch, trials).cases
    broken = [f"{case.name}: {case.failure}" for case in cases if case.failure is not None]
    print(f"{options.bundle}: {len(cases)} cases for {options.arch}")
    sys.exit("\n".join(broken) or None)


if __name__ == "__main__":
    main()
