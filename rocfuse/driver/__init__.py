"""From the arguments of `rocfuse.compile` to a Program."""
