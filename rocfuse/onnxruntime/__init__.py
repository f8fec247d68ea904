"""onnxruntime, with an `InferenceSession` that runs on rocfuse. Every other name is its own."""

from typing import Any

from rocfuse.support.errors import Error

try:
    import onnxruntime
except ImportError as problem:
    raise Error(f"{problem}: pip install 'rocfuse[onnxruntime]'") from None

from rocfuse.onnxruntime.session import InferenceSession

__all__ = ["InferenceSession"]


def __getattr__(name: str) -> Any:
    return getattr(onnxruntime, name)
