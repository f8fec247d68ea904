"""The one exception type that bad input raises."""


class Error(Exception):
    """A failure that input can cause. `where` is `file:line:col`, a file or a node, if known."""

    def __init__(self, message: str, where: str | None = None) -> None:
        super().__init__(message, where)
        self.message = message
        self.where = where

    def __str__(self) -> str:
        return f"{self.where}: error: {self.message}" if self.where else self.message

    def diagnostic(self, tool: str) -> str:
        """The line that a command prints."""
        return f"{self.where or tool}: error: {self.message}"
