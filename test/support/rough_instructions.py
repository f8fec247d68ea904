"""Makes the simulator's exp2, log2, reciprocal and rsqrt as wrong as hardware is allowed to be."""

import numpy as np
from support.accuracy import ulp

from rocfuse.checking.simulator import floats
from rocfuse.types.datatypes import DType

# NVIDIA's bounds, which are the wider, in ulps from the correctly rounded result.
_ULPS = {"ex2": 2, "exp2": 2, "lg2": 4, "log": 4, "rcp": 1, "rsq": 2, "rsqrt": 2}

LEANINGS = {
    "none": lambda name, x: 0,
    "up": lambda name, x: 1,
    "down": lambda name, x: -1,
    "either": lambda name, x: np.random.default_rng(list(name.encode())).choice([-1, 1], x.shape),
}


class RoughInstructions:
    """Make one before a Program first runs. `leaning`, a key of LEANINGS, may change later."""

    def __init__(self, monkeypatch):
        self.leaning = "none"
        for op, exact in list(floats._APPROXIMATIONS.items()):
            for name in _ULPS.keys() & op.split("."):
                monkeypatch.setitem(floats._APPROXIMATIONS, op, self._instruction(name, exact))

    def _instruction(self, name, exact):
        def instruction(x):
            truth, direction = exact(x), LEANINGS[self.leaning](name, x)
            nearest = truth.astype(np.float32)
            error = direction * _ULPS[name] * ulp(truth, DType.F32)
            moved = np.where(nearest == 0, nearest, nearest + error)
            if name in ("lg2", "log"):
                return np.where((x > 0.5) & (x < 2), truth + direction * 2.0**-22, moved)
            return moved

        return instruction
