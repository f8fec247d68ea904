"""A Program's buffers, their types and their checks for bad data, as C tables."""

from collections.abc import Iterator, Mapping

from rocfuse.export.extents import Extents
from rocfuse.export.text import braces, comment, string
from rocfuse.runtime.format.manifest import ALIGNMENT, Manifest, Role
from rocfuse.runtime.shapes import workspace
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType, TensorType

ROLES = ("input", "output", "state", "carried", "weight", "workspace", "flags", "faults")
"""Those that rocfuse.c has."""
WORD_BYTES = 8


def element_name(dtype: DType) -> str:
    """A `rocfuse_type`. Signless and signed integers are one type, as they are in NumPy."""
    if dtype.is_bool:
        return "ROCFUSE_BOOL"
    if dtype.is_float:
        return f"ROCFUSE_{dtype.name}"
    return f"ROCFUSE_{'U' if dtype.is_unsigned else 'I'}{dtype.bits}"


def located(where: str) -> str:
    """How a message about a node starts."""
    return str(Error("", where or None))


class Buffers:
    """Numbers the buffers. A name may have another type in the fallback, and then two numbers."""

    def __init__(self, manifest: Manifest, extents: Extents, weights: Mapping[str, int]) -> None:
        """`weights` has the offset of each in their file."""
        self._manifest, self._extents = manifest, extents
        faults, self.fault_bytes = _side_by_side(manifest.types("faults"), ALIGNMENT)
        flags, _ = _side_by_side(manifest.types("flags"), workspace.ALIGNMENT)
        self.offsets = {**weights, **faults, **flags}
        """Where each of these buffers starts, in the memory that its role shares."""
        self._numbers: dict[tuple[str, Role, TensorType, int], int] = {}
        self._types: dict[str, int] = {}
        self.rows: list[str] = []

    def number(
        self,
        name: str,
        role: Role,
        tensor: TensorType,
        offset: int = 0,
        reserved: TensorType | None = None,
    ) -> int:
        """`reserved` is the type to make room for, if that is another."""
        if (key := (name, role, tensor, offset)) not in self._numbers:
            if role not in ROLES:
                raise Error(f"cannot export buffer {name!r}, which has the role {role!r}")
            types = map(self._type, (tensor, reserved or tensor))
            number = self._numbers[key] = len(self.rows)
            row = braces(f"RF_{role.upper()}", *types, offset)
            self.rows.append(f"{row} {comment(f'{number}: {name}')}")
        return self._numbers[key]

    def _type(self, tensor: TensorType) -> int:
        row = braces(element_name(tensor.dtype), self._extents.list(tensor.shape))
        return self._types.setdefault(row, len(self._types))

    def type_rows(self) -> Iterator[str]:
        return (f"{row} {comment(str(number))}" for row, number in self._types.items())

    def check_rows(self) -> Iterator[str]:
        for name, checks in (self._manifest.checks or {}).items():
            for word, check in enumerate(checks, self.offsets[name] // WORD_BYTES):
                before, value, after = check.complaint.partition("{}")
                start = string(located(check.where) + before)
                yield braces(word, start, string(after) if value else "NULL")


def _side_by_side(types: Mapping[str, TensorType], alignment: int) -> tuple[dict[str, int], int]:
    offsets, end = {}, 0
    for name, tensor in types.items():
        offsets[name] = end
        end += tensor.bytes + -tensor.bytes % alignment
    return offsets, end
