"""The back end that prints a Program as C, to run with no Python."""
