"""The configs that are worth trying for each kind of kernel, and in what order."""
