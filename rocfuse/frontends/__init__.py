"""Readers that turn other graph formats into the hip dialect."""
