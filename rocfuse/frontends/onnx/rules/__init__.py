"""How each ONNX op is spelled in ops of the table, a family to a file."""
