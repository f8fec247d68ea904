"""What is kept between runs: the cache and the tuning database. It needs neither MLIR nor ONNX."""
