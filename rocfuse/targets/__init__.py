"""The GPUs that rocfuse compiles for."""
