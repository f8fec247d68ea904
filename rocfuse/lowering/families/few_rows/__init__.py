"""Products of a few rows by packed weights, which go from memory straight to arithmetic."""
