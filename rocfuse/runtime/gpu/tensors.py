"""Taking a caller's streams and device tensors, and refusing those that a kernel cannot use."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rocfuse.runtime import dlpack
from rocfuse.runtime.arguments import RunArguments, check_type
from rocfuse.runtime.format.manifest import ALIGNMENT
from rocfuse.runtime.gpu.driver import DEFAULT_STREAM, Driver
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array, TensorType

_LEGACY_STREAM = 1


def stream_handle(stream: Any) -> int:
    """The driver's handle for None, an integer, or the stream object of another library."""
    if stream is None:
        return DEFAULT_STREAM
    handle = stream
    if hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        _, handle = protocol() if callable(protocol) else protocol
    if not isinstance(handle, int) or isinstance(handle, bool) or not 0 <= handle < 2**64:
        raise Error(
            "a stream must be an integer handle, or an object with cuda_stream or "
            f"__cuda_stream__, not {stream!r}"
        )
    return DEFAULT_STREAM if handle == _LEGACY_STREAM else handle


def borrow_all(call: RunArguments, driver: Driver, stream: int) -> dict[str, dlpack.Borrowed]:
    """The call's device tensors. Their producers make them ready in `stream`'s order."""
    borrowed = {
        name: _borrow(tensor, "input", name, call.input_types[name], driver, stream)
        for name, tensor in call.device_inputs.items()
    }
    for name, tensor in call.device_outputs.items():
        borrowed[name] = _borrow(tensor, "output", name, call.output_types[name], driver, stream)
    if call.device_outputs:
        _refuse_overlaps(borrowed, call.device_outputs)
    return borrowed


def _refuse_overlaps(borrowed: Mapping[str, dlpack.Borrowed], outputs: Collection[str]) -> None:
    """In order of address, a tensor need only be compared with those that have not ended."""
    spans = sorted((x.pointer, _end(x), n, name) for n, (name, x) in enumerate(borrowed.items()))
    unended: list[tuple[int, int, str]] = []
    for start, end, number, name in (span for span in spans if span[0] < span[1]):
        unended = [span for span in unended if span[0] > start]
        for _, other_number, other in unended:
            earlier, later = (other, name) if other_number < number else (name, other)
            if later in outputs:
                role = "output" if earlier in outputs else "input"
                raise Error(f"output {later!r} overlaps {role} {earlier!r}")
        unended.append((end, number, name))


def download(tensor: Any, what: str, driver: Driver, stream: int) -> Array:
    """A copy in host memory of an input that must be broadcast. This waits for the stream."""
    with driver.current():
        if driver.is_capturing(stream):
            raise Error(f"{what} must have its full shape in a run that is being captured")
        view = _usable(tensor, what, None, driver, stream)
        array = np.empty(view.shape, view.dtype)
        if array.size:
            driver.download(array.ctypes.data, view.pointer, array.nbytes, stream)
    return array


def _end(view: dlpack.Borrowed) -> int:
    return view.pointer + math.prod(view.shape) * view.dtype.itemsize


def _borrow(
    tensor: Any, role: str, name: str, type: TensorType, driver: Driver, stream: int
) -> dlpack.Borrowed:
    view = _usable(tensor, what := f"{role} {name!r}", type, driver, stream)
    if role == "output" and not view.is_writable:
        raise Error(f"{what} is read-only")
    return view


def _usable(
    tensor: Any, what: str, type: TensorType | None, driver: Driver, stream: int
) -> dlpack.Borrowed:
    view = dlpack.borrow(tensor, what, stream or driver.dlpack_default_stream)
    kind, number = view.device
    if (dlpack.CUDA if kind == dlpack.CUDA_MANAGED else kind, number) != driver.device:
        here, there = dlpack.describe(driver.device), dlpack.describe(view.device)
        raise Error(f"{what} is on {there}, but the program runs on {here}")
    if type is not None:
        # DLPack would pack such elements, so they travel as the bytes that hold them.
        held = TensorType(type.shape, type.dtype.byte) if type.dtype.is_sub_byte else type
        check_type(view.shape, view.dtype, held, what)
    if not view.is_contiguous:
        raise Error(f"{what} is not contiguous: its strides are {view.strides}")
    if view.pointer % ALIGNMENT and 0 not in view.shape:
        raise Error(f"{what} is not aligned to {ALIGNMENT} bytes: it starts at {view.pointer:#x}")
    if 0 not in view.shape:
        driver.require_own(view.pointer, what)
    return view
