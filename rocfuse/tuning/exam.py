"""The inputs that a kernel's candidates are tried on, and the answers that the reference allows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rocfuse.checking.compare import Expectation, compare
from rocfuse.checking.inputs import random_array
from rocfuse.support.errors import Error
from rocfuse.tuning.candidates import Sample, Subject
from rocfuse.types.datatypes import Array, TensorType

_ENOUGH, _LEAST = 0.99, 0.25
"""Shares of the results that the reference pins to finite values."""


@dataclass(frozen=True)
class TestCase:
    values: Mapping[str, int]
    inputs: Sequence[Array]
    expected: Sequence[Expectation]

    @cached_property
    def telling_share(self) -> float:
        return min((_telling_share(x) for x in self.expected if x.value.size), default=0.0)

    def fault_in(self, outputs: Sequence[Array]) -> str | None:
        for number, (output, wanted) in enumerate(zip(outputs, self.expected, strict=True)):
            if mismatch := compare(output, wanted):
                return f"in result {number}, {mismatch}"
        return None


def cases_for(subject: Subject) -> list[TestCase]:
    """Make a case for each sample. Only the last must be able to tell wrong values from right."""
    cases = [_case(subject, sample) for sample in subject.samples]
    if cases[-1].telling_share <= _LEAST:
        raise Error("on random inputs, the reference cannot tell a wrong result from a right one")
    return cases


def _case(subject: Subject, sample: Sample) -> TestCase:
    """A logarithm or a mask can turn any numbers into NaNs, so tamer ones are the second choice."""
    drafts = []
    for is_tame in (False, True):
        generator = np.random.default_rng(0)
        listing, scale = sample.listing, sample.input_scale
        inputs = [_input(x, generator, subject, scale, is_tame) for x in listing.arguments]
        try:
            expected = listing.expect(inputs, fast=subject.kernel.numerics == "fast")
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as problem:
            # The ops of a bundle have met no verifier on this machine.
            raise Error(f"the reference cannot evaluate its ops: {problem!r}") from problem
        drafts.append(case := TestCase(sample.values, inputs, expected))
        if case.telling_share >= _ENOUGH:
            break
    return max(drafts, key=lambda case: case.telling_share)


def _input(
    tensor: TensorType,
    generator: np.random.Generator,
    subject: Subject,
    scale: float,
    is_tame: bool,
) -> Array:
    shape, dtype = tensor.shape, tensor.dtype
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
