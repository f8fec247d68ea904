"""What the compiler decided, as data, as a plan file and as a page. Nothing here needs MLIR."""
