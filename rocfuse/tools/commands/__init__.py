"""The subcommands of `rocfuse`. Each has `add_arguments(parser)` and `run(arguments)`."""
