"""Emitting one thread's code: control flow, index arithmetic, memory and terms."""
