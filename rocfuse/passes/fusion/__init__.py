"""Fusion: a planner reads a `Graph` and returns a `Plan`, and one outliner applies any plan."""
