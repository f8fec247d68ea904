"""The inputs that a kernel's candidates are tried on, and the answers that the reference allows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rocfuse.checking.compare import Expectation, compare
from rocfuse.checking.inputs import random_array
from rocfuse.datatypes import Array, TensorType
from rocfuse.errors import Error
from rocfuse.tuning.candidates import Subject

_ENOUGH, _LEAST = 0.99, 0.25
"""Shares of the results that the reference pins to finite values."""


@dataclass(frozen=True)
class Exam:
    inputs: Sequence[Array]
    expected: Sequence[Expectation]

    def fault_in(self, outputs: Sequence[Array]) -> str | None:
        for number, (output, wanted) in enumerate(zip(outputs, self.expected, strict=True)):
            if mismatch := compare(output, wanted):
                return f"in result {number}, {mismatch}"
        return None


def exam_for(subject: Subject) -> Exam:
    """A logarithm or a mask can turn any numbers into NaNs, so tamer ones are the second choice."""
    best, best_share = None, _LEAST
    for is_tame in (False, True):
        generator = np.random.default_rng(0)
        inputs = [_input(x, generator, subject, is_tame) for x in subject.listing.arguments]
        try:
            expected = subject.listing.expect(inputs, fast=subject.kernel.numerics == "fast")
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as problem:
            # The ops of a bundle have met no verifier on this machine.
            raise Error(f"the reference cannot evaluate its ops: {problem!r}") from problem
        if (share := min(map(_telling_share, expected))) > best_share:
            best, best_share = Exam(inputs, expected), share
        if share >= _ENOUGH:
            break
    if best is None:
        raise Error("on random inputs, the reference cannot tell a wrong result from a right one")
    return best


def _input(
    tensor: TensorType, generator: np.random.Generator, subject: Subject, is_tame: bool
) -> Array:
    shape, dtype, scale = tensor.shape, tensor.dtype, subject.input_scale
    values: Array
    if dtype.is_float and is_tame:
        values = generator.uniform(0.1, 1, shape) * scale**2
    elif dtype.is_float:
        values = generator.standard_normal(shape) * scale
    elif is_tame or subject.kind == "attention":
        # As a mask, any other number would leave just one key in sight.
        values = generator.random(shape) < 0.9
    else:
        values = random_array(tensor, generator)
    return np.asarray(values).astype(dtype.numpy)


@np.errstate(all="ignore")
def _telling_share(x: Expectation) -> float:
    return float(np.mean(np.isfinite(x.value) & ~x.unconstrained()))
