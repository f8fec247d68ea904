"""Gathering everything that stops a model from being imported into one error."""

from rocfuse.frontends.onnx.initializers import InputsMustBeConstant
from rocfuse.frontends.symbols import Symbols
from rocfuse.support.errors import Error

_NAMES_SHOWN = 20


class Problems:
    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._places: dict[tuple[str, str], dict[str, None]] = {}
        self._constants: dict[str, None] = {}
        self._constants_suffice = True

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, subject: str, error: Error, node: str | None = None) -> None:
        """`error`'s message continues a sentence that starts with `subject`.

        If an assumption about the symbols avoids it, the import starts again instead.
        """
        error = self._symbols.assume(error)
        nodes = self._places.setdefault((subject, error.message), {})
        if node is not None:
            nodes[node] = None
        if isinstance(error, InputsMustBeConstant):
            self._constants.update(dict.fromkeys(error.names))
        else:
            self._constants_suffice = False

    def clear(self) -> None:
        self._places, self._constants, self._constants_suffice = {}, {}, True

    def error(self) -> Error:
        lines = [
            f"{subject} {complaint}{_listed(list(nodes))}"
            for (subject, complaint), nodes in self._places.items()
        ]
        if len(lines) == 1:
            message = lines[0]
        else:
            message = "\n  ".join(["the model cannot be imported:", *lines])
        if self._constants_suffice:
            return InputsMustBeConstant(message, names=self._constants)
        return Error(message)


def _listed(nodes: list[str]) -> str:
    if not nodes:
        return ""
    shown = ", ".join(f"'{name}'" for name in nodes[:_NAMES_SHOWN])
    more = f" and {len(nodes) - _NAMES_SHOWN} more" if len(nodes) > _NAMES_SHOWN else ""
    return f" (node{'s' * (len(nodes) > 1)} {shown}{more})"
