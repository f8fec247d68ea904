"""The `torch.compile` backend. With a warm cache it imports neither MLIR nor ONNX."""


def allow_rnns() -> None:
    """Lets `torch.compile` trace `nn.LSTM`, `nn.GRU` and `nn.RNN`, each as one op."""
    import torch._dynamo

    from rocfuse.pytorch import rnn_modules

    torch._dynamo.config.allow_rnn = True
    rnn_modules.install()


def wait() -> None:
    """Waits for the GPUs, and raises if a compiled model met bad data, such as a stray index."""
    from rocfuse.pytorch import executors

    executors.wait()
