"""Taking a caller's streams and device tensors, and refusing those that a kernel cannot use."""

from collections.abc import Mapping
from typing import Any

from rocfuse.errors import Error
from rocfuse.runtime import dlpack
from rocfuse.runtime.arguments import Call, check_type
from rocfuse.runtime.gpu.driver import DEFAULT_STREAM, Driver
from rocfuse.runtime.manifest import ALIGNMENT, Buffer

_LEGACY_STREAM = 1


def stream_handle(stream: Any) -> int:
    """The driver's handle for None, an integer, or the stream object of another library."""
    handle = DEFAULT_STREAM if stream is None else stream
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


def borrow_all(
    call: Call, buffers: Mapping[str, Buffer], driver: Driver, stream: int
) -> dict[str, dlpack.Borrowed]:
    """The call's device tensors. Their producers make them ready in `stream`'s order."""
    borrowed: dict[str, dlpack.Borrowed] = {}
    for name, tensor in (call.device_inputs | call.device_outputs).items():
        buffer = buffers[name]
        view = _borrow(tensor, buffer, driver, stream)
        if buffer.role == "output":
            for other_name, other in borrowed.items():
                other_buffer = buffers[other_name]
                end = min(view.pointer + buffer.type.bytes, other.pointer + other_buffer.type.bytes)
                if max(view.pointer, other.pointer) < end:
                    raise Error(f"output {name!r} overlaps {other_buffer.role} {other_name!r}")
        borrowed[name] = view
    return borrowed


def _borrow(tensor: Any, buffer: Buffer, driver: Driver, stream: int) -> dlpack.Borrowed:
    what = f"{buffer.role} {buffer.name!r}"
    view = dlpack.borrow(tensor, what, stream or driver.dlpack_default_stream)
    kind, number = view.device
    if (dlpack.CUDA if kind == dlpack.CUDA_MANAGED else kind, number) != driver.device:
        here, there = dlpack.describe(driver.device), dlpack.describe(view.device)
        raise Error(f"{what} is on {there}, but the program runs on {here}")
    check_type(view.shape, view.dtype, buffer.type, what)
    if not view.is_contiguous:
        raise Error(f"{what} is not contiguous: its strides are {view.strides}")
    if view.pointer % ALIGNMENT and buffer.type.size:
        raise Error(f"{what} is not aligned to {ALIGNMENT} bytes: it starts at {view.pointer:#x}")
    if buffer.role == "output" and not view.is_writable:
        raise Error(f"{what} is read-only")
    return view
