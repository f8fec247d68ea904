"""The `hip` dialect: its op table, verifier, syntax and perf-config strings."""
