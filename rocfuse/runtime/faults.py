"""Bad data that kernels meet, such as an index out of range, and the error that it becomes.

Each check has a 64-bit word, which is zero until a kernel stores a value that fails there.
"""

from collections.abc import Mapping

from rocfuse.runtime.format.manifest import Manifest
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array

ZERO = -(2**63) + 1
"""The stored form of a bad value of 0, since a zero word means no fault."""


class DataError(Error):
    """An op was given a value that it has no result for. The run went on, within its buffers."""


class ShapeError(Error):
    """A run's extents break what the compiler assumed, which a late stage may be first to show."""


def first_fault(manifest: Manifest, words: Mapping[str, Array]) -> DataError | None:
    """`words` has the buffers of faults, by name. Later faults may only follow from the first."""
    for name, checks in (manifest.checks or {}).items():
        for check, word in zip(checks, words[name].tolist()):
            if word:
                value = 0 if word == ZERO else word
                return DataError(check.complaint.replace("{}", str(value), 1), check.where)
    return None
