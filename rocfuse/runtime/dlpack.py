"""DLPack in both directions, for the types and devices that NumPy's own support leaves out."""

import ctypes
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array, DType, Shape, TensorType

CPU, CUDA, CUDA_HOST, ROCM, ROCM_HOST, CUDA_MANAGED = 1, 2, 3, 10, 11, 13
HOST_DEVICES = frozenset({CPU, CUDA_HOST, ROCM_HOST})

NUMPY_TYPES = (np.ndarray, np.generic)

Device = tuple[int, int]
"""A DLPack device type, and the device's number."""


class _Tensor(ctypes.Structure):
    """`DLTensor` of dlpack.h, with its device and data type written out."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    """`DLManagedTensorVersioned`. The older `DLManagedTensor` starts with its `DLTensor`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_READ_ONLY, _COPIED = 1, 2

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_address(capsule: object) -> int:
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))


_FP8_CODES = {DType.F8E4M3FN: 10, DType.F8E4M3FNUZ: 11, DType.F8E5M2: 12, DType.F8E5M2FNUZ: 13}


def _type_code(dtype: DType) -> int:
    if dtype.is_fp8:
        return _FP8_CODES[dtype]
    dtype = dtype.byte if dtype.is_sub_byte else dtype
    return 4 if dtype is DType.BF16 else {"i": 0, "u": 1, "f": 2, "b": 6}[dtype.numpy.kind]


_DTYPES = {
    (_type_code(dtype), 8 * dtype.bytes, 1): dtype for dtype in DType if not dtype.is_sub_byte
}


@dataclass(slots=True)
class Borrowed:
    """Someone else's tensor. Its memory is valid for as long as this object lives."""

    capsule: object
    """This is never marked as consumed, so the producer's own destructor releases the tensor."""
    pointer: int
    device: Device
    dtype: np.dtype[Any]
    shape: Shape
    strides: tuple[int, ...] | None
    """Strides count elements. None means row-major."""
    is_writable: bool

    @property
    def is_contiguous(self) -> bool:
        return self.strides is None or _is_row_major(self.shape, self.strides)

    def to_numpy(self, what: str) -> Array:
        if self.device[0] not in HOST_DEVICES:
            raise Error(f"{what} is on {describe(self.device)}, expected host memory")
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        size = self.dtype.itemsize
        strides = tuple(size * stride for stride in self.strides) if self.strides else None
        bits = _view(self, self.pointer, self.shape, strides, size, self.is_writable)
        return bits.view(self.dtype)


@lru_cache(maxsize=1024)
def _is_row_major(shape: Shape, strides: tuple[int, ...]) -> bool:
    expected = 1
    for extent, stride in zip(shape[::-1], strides[::-1]):
        if extent != 1 and stride != expected:
            return 0 in shape
        expected *= extent
    return True


def describe(device: Device) -> str:
    names = {CUDA: "CUDA device", CUDA_MANAGED: "CUDA device", ROCM: "ROCm device"}
    if device[0] in HOST_DEVICES:
        return "the host"
    return f"{names.get(device[0], f'DLPack device type {int(device[0])}, number')} {device[1]}"


def device_of(tensor: Any, what: str) -> Device:
    if isinstance(tensor, NUMPY_TYPES):
        return CPU, 0
    if not hasattr(tensor, "__dlpack_device__"):
        raise Error(f"{what} must be a NumPy array or a DLPack tensor, not {type(tensor).__name__}")
    try:
        kind, number = tensor.__dlpack_device__()
    except (BufferError, RuntimeError, ValueError) as problem:
        raise Error(f"{what} cannot be shared through DLPack: {problem}") from None
    return kind, number or 0


def borrow(tensor: Any, what: str, stream: int | None = None) -> Borrowed:
    """Reads a producer's tensor; `stream`, in DLPack's numbering, is where it will be used."""
    if not hasattr(tensor, "__dlpack__"):
        raise Error(f"{what} must be a NumPy array or a DLPack tensor, not {type(tensor).__name__}")
    if getattr(tensor, "requires_grad", False):
        tensor = tensor.detach()  # torch will not export a parameter as it is
    if hasattr(tensor, "is_neg") and tensor.is_neg():
        # torch exports such a view's memory and forgets the sign.
        raise Error(f"{what} is a lazily negated view; call its resolve_neg() first")
    try:
        try:
            capsule = tensor.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:
            capsule = tensor.__dlpack__(stream=stream)
        raw, flags = _open(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as problem:
        raise Error(f"{what} cannot be shared through DLPack: {problem}") from None
    dtype = _DTYPES.get((raw.code, raw.bits, raw.lanes))
    if dtype is None:
        raise Error(f"{what} has an unsupported element type (DLPack code {raw.code})")
    rank, strides = raw.ndim, raw.strides  # each reading of a ctypes field makes an object
    return Borrowed(
        capsule,
        (raw.data or 0) + raw.byte_offset,
        (raw.device_type, raw.device_id),
        dtype.numpy,
        tuple(raw.shape[:rank]),
        tuple(strides[:rank]) if strides else None,
        not flags & (_READ_ONLY | _COPIED),
    )


def export(
    owner: object, pointer: int, type: TensorType, device: Device, versioned: bool
) -> object:
    """A capsule for device memory that keeps `owner` alive until its consumer is done.

    A capsule needs a deleter in C: a Python callback would run during exceptions and after the
    interpreter has gone. So NumPy makes the capsule, from an array that is never read, and the
    device and the type are corrected afterwards.
    """
    array = _view(owner, pointer, type.shape, None, type.dtype.bytes, writable=True)
    can_version = versioned and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    capsule = array.__dlpack__(max_version=(1, 0)) if can_version else array.__dlpack__()
    raw, _ = _open(capsule)
    raw.data, raw.code = pointer, _type_code(type.dtype)
    raw.device_type, raw.device_id = device
    return capsule


def _open(capsule: object) -> tuple[_Tensor, int]:
    """The tensor inside a capsule, and its flags."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    managed = _VersionedTensor.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise BufferError(f"version {managed.major} is not supported")
    return managed.tensor, managed.flags


def _view(
    owner: object, pointer: int, shape: Shape, strides: Shape | None, size: int, writable: bool
) -> Array:
    """Unsigned integers of `size` bytes at an address, in an array that holds on to `owner`."""
    interface = {
        "version": 3,
        "data": (pointer, not writable),
        "shape": shape,
        "strides": strides,
        "typestr": f"<u{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
