"""Passes over a module of `hip` ops."""
