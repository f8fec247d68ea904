"""TOSA to `hip` ops."""
