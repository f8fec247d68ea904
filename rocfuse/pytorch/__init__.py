"""The `torch.compile` backend. With a warm cache it imports neither MLIR nor ONNX."""


def wait() -> None:
    """Waits for the GPUs, and raises if a compiled model met bad data, such as a stray index."""
    from rocfuse.pytorch import executors

    executors.wait()
