"""Finding attention where it is spelled out, and simplifying its operands."""
