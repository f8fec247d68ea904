"""The cases of the selftest. Each module's `cases` gives names and recipes."""
