"""The two ways in which a run stops early."""


class Fault(Exception):
    """The kernel did something that it must not."""


class Unsupported(Exception):
    """The emulator cannot run the kernel, which may well be right."""
