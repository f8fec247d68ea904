"""hip-ep's custom syntax, translated to and from the generic form that stock MLIR knows."""
