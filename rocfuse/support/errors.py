"""The one exception type that bad input raises."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


class Error(Exception):
    """A failure that input can cause. `where` is `file:line:col`, a file or a node, if known."""

    def __init__(self, message: str, where: str | None = None) -> None:
        super().__init__(message, where)
        self.message = message
        self.where = where
        self.parts: Sequence[Error] = ()
        """If it stands for several failures, each of them. The first is the one it describes."""
        self.notes: Sequence[Error] = ()
        """What MLIR added to its diagnostic."""

    def __str__(self) -> str:
        return f"{self.where}: error: {self.message}" if self.where else self.message

    def diagnostic(self, tool: str) -> str:
        """The line that a command prints."""
        return f"{self.where or tool}: error: {self.message}"


def together(errors: Sequence[Error], message: str | None = None) -> Error:
    """One error for several. Unless there is a `message`, it reads as the first does."""
    error = Error(message or errors[0].message, errors[0].where)
    error.parts = errors
    return error


@contextmanager
def memory_errors() -> Iterator[None]:
    """A model can ask for any amount, so running out is a fault of the input."""
    try:
        yield
    except MemoryError as problem:
        raise Error(f"not enough memory. {problem}".strip()) from None


@contextmanager
def reading(
    path: Path | str, damage: tuple[type[Exception], ...] = (), complaint: str = ""
) -> Iterator[None]:
    """Turn the block's failures into an Error at `path`. Those in `damage` get `complaint`."""
    try:
        yield
        return
    except Error as problem:
        message = problem.message
    except OSError as problem:
        message = f"cannot read the file: {problem.strerror or problem}"
    except damage as problem:
        message = f"{complaint}: {problem}"
    raise Error(message, str(path))
