"""Gathering everything that stops a model from being imported into one error."""

from collections.abc import Mapping

from rocfuse.frontends.onnx.initializers import InputsMustBeConstant, NotImportable, inputs_behind
from rocfuse.frontends.symbols import Symbols
from rocfuse.frontends.vocabulary.functions import Origins
from rocfuse.frontends.vocabulary.read_backs import ReadBack
from rocfuse.frontends.vocabulary.shape_folding import MOST_ELEMENTS
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.symbolic import NotFixed, surely, symbols_in

_NAMES_SHOWN = 20


class Problems:
    def __init__(self, symbols: Symbols) -> None:
        self.inputs: Mapping[str, TensorType] = {}
        """The graph's inputs, which a way out may name."""
        self.value = ""
        """The main graph's value that is being worked on, which takes the blame."""
        self._culprits: dict[str, str] = {}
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
        nodes = self._places.setdefault((subject, error.message + self._way_out(error)), {})
        self._culprits.setdefault(self.value, f"{subject} {error.message}")
        if node is not None:
            nodes[node] = None
        if isinstance(error, InputsMustBeConstant):
            self._constants.update(dict.fromkeys(error.names))
        else:
            self._constants_suffice = False

    def _way_out(self, error: Error) -> str:
        if isinstance(error, InputsMustBeConstant):
            flags = " ".join(f"--value {name}=..." for name in error.names[:_NAMES_SHOWN])
            return f"; pin {'it' if len(error.names) == 1 else 'them'} with {flags} or values="
        if isinstance(error, NotFixed):
            owners = {s.name: name for name, x in self.inputs.items() for s in x.symbols}
            if error.symbols and all(symbol.name in owners for symbol in error.symbols):
                names = dict.fromkeys(owners[symbol.name] for symbol in error.symbols)
                return (
                    f"; pin it with {' '.join(f'--shape {name}=...' for name in names)} or shapes="
                )
        return ""

    def nested(self, symbols: Symbols) -> "Problems":
        """Those of a branch or a loop body, which count only once they are given to `extend`."""
        inner = Problems(symbols)
        inner.inputs = self.inputs
        return inner

    def extend(self, other: "Problems") -> None:
        for complaint, nodes in other._places.items():
            self._places.setdefault(complaint, {}).update(nodes)
            self._culprits.setdefault(self.value, " ".join(complaint))
        self._constants |= other._constants
        self._constants_suffice &= other._constants_suffice

    def clear(self) -> None:
        self._places, self._constants, self._constants_suffice = {}, {}, True
        self._culprits = {}

    def error(self) -> Error:
        lines = [
            f"{subject} {complaint}{_listed(list(nodes))}"
            for (subject, complaint), nodes in self._places.items()
        ]
        if len(lines) == 1:
            message = lines[0]
        else:
            message = "\n  ".join(["the model cannot be imported:", *lines])
        is_curable = self._constants_suffice
        error = (
            InputsMustBeConstant(message, names=self._constants)
            if is_curable
            else NotImportable(message)
        )
        error.culprits = self._culprits
        return error


def traced(error: Error, origins: Origins) -> Error:
    """Blame a few integer inputs for the symbols of `error`, if they are read back from those."""
    if not isinstance(error, NotFixed):
        return error
    reads = [x for x in origins if isinstance(x, ReadBack)]
    scalars = {s: x.scalar for x in reversed(reads) for s in symbols_in(x.extent)}
    if not scalars.keys() >= {*error.symbols}:
        return error
    inputs = inputs_behind(scalars[symbol] for symbol in error.symbols)
    are_short = all(
        not x.dtype.is_float and surely(x.size <= MOST_ELEMENTS) for x in inputs.values()
    )
    return InputsMustBeConstant(error.message, names=inputs) if inputs and are_short else error


def _listed(nodes: list[str]) -> str:
    if not nodes:
        return ""
    shown = ", ".join(f"'{name}'" for name in nodes[:_NAMES_SHOWN])
    more = f" and {len(nodes) - _NAMES_SHOWN} more" if len(nodes) > _NAMES_SHOWN else ""
    return f" (node{'s' * (len(nodes) > 1)} {shown}{more})"
