"""How one element of a tensor is computed: index arithmetic, terms and scalar code."""
