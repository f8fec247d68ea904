"""The `torch.compile` backend. With a warm cache it imports neither MLIR nor ONNX."""
