"""The ops that the host runs: read-backs, and what `--convert-to-host` makes of dispatches."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from rocfuse import mlir
from rocfuse.dialects import control, state, table
from rocfuse.dialects.attributes import read_attributes, write_attributes
from rocfuse.dialects.definition import Attribute
from rocfuse.dialects.graph import RESHAPES
from rocfuse.mlir import ir
from rocfuse.runtime.format.template import Formula, LaunchForm
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType
from rocfuse.types.state import FAILED

READ_BACK = "rocfuse.read_back"
"""Waits for one i64, which must equal `extent`. A symbol that has no value yet gets it so."""
READ_BACK_ATTRIBUTES = {"extent": Attribute("extent"), "what": Attribute("string", "a value")}
DEFINES_SYMBOLS = frozenset({READ_BACK, control.IF, control.LOOP})
"""These ops give values to the symbols that they are the first to mention."""

BUFFER = "rocfuse.buffer"
"""Memory for launches to write. In the workspace, it starts where the last of `above` ends."""
STAGE = "rocfuse.stage"
"""The launches between two waits, which run as one graph."""
SELECT = "rocfuse.select"
"""Runs the first of its variants whose guard holds, unless all of `results` are empty."""
VARIANT = "rocfuse.variant"
LAUNCH = "rocfuse.launch"
"""Its numbers are formulas, as in the saved Program. Unlike a dispatch, it changes its operands."""
LAUNCH_GROUPS = ("reads", "writes", "scratch")

ROLE = "role"
FALLBACK = "fallback"
"""Marks a variant that replaces the one before it where cooperative launches are not possible."""
_LAUNCH_NUMBERS = {
    **dict.fromkeys(("grid", "block", "flags", "bytes_read", "bytes_written"), 0),
    "dynamic_lds_bytes": 0,
    "repeats": 1,
}
"""A launch leaves out those that have these values."""


def is_host_program(function: ir.Operation) -> bool:
    return any(op.name == STAGE for op in mlir.own_ops(function))


def storage_of(value: ir.Value) -> ir.Value:
    """The value that owns the bytes, behind any reshapes and changes in place."""
    while (op := mlir.defining_op(value)) is not None:
        if op.name != state.STORED and op.name not in RESHAPES:
            break
        value = op.operands[0]
    return value


def read_back(scalar: ir.Value, extent: int, what: str) -> ir.Operation:
    values = {"extent": extent, "what": what}
    return mlir.create(READ_BACK, [scalar], **write_attributes(READ_BACK_ATTRIBUTES, values))


def reading_of(op: ir.Operation) -> tuple[int, str]:
    """A read-back's extent, and what messages call the value."""
    tensor = mlir.describe(op.operands[0].type)
    if tensor is None or (tensor.dtype, tensor.size) != (DType.I64, 1):
        raise Error(f"needs a tensor of one i64, not {op.operands[0].type}")
    values = read_attributes(READ_BACK_ATTRIBUTES, op.attributes)
    return values["extent"], values["what"]


def launch(
    form: LaunchForm,
    reads: Sequence[ir.Value],
    writes: Sequence[ir.Value],
    scratch: Sequence[ir.Value],
    has_faults: bool,
    sets_failed: bool,
) -> ir.Operation:
    """The values take the place of the form's own buffers."""
    numbers = {name: getattr(form, name) for name in _LAUNCH_NUMBERS}
    attributes = {n: _write_formula(x) for n, x in numbers.items() if x != _LAUNCH_NUMBERS[n]}
    marks = {"cooperative": form.cooperative, "faults": has_faults, "failed": sets_failed}
    attributes |= {name: ir.UnitAttr.get() for name, is_set in marks.items() if is_set}
    if form.scalars:
        attributes["scalars"] = write_formulas(form.scalars)
    attributes[table.SEGMENTS] = ir.DenseI32ArrayAttr.get([len(reads), len(writes), len(scratch)])
    kernel = ir.FlatSymbolRefAttr.get(form.kernel)
    return mlir.create(LAUNCH, [*reads, *writes, *scratch], kernel=kernel, **attributes)


def launch_form_of(
    op: ir.Operation, name_of: Callable[[ir.Value], str], faults: str | None
) -> LaunchForm:
    """The inverse of `launch`. `faults` names the words of its dispatch's checks."""
    given, names = op.attributes, map(name_of, op.operands)
    inputs, outputs, partials = (tuple(islice(names, n)) for n in given[table.SEGMENTS])
    numbers: dict[str, Any] = {
        name: given[name].value if name in given else x for name, x in _LAUNCH_NUMBERS.items()
    }
    return LaunchForm(
        kernel=given["kernel"].value,
        inputs=inputs,
        outputs=outputs,
        partials=partials,
        scalars=read_formulas(given.get("scalars")),
        cooperative="cooperative" in given,
        faults=faults if "faults" in given else None,
        failed=FAILED if "failed" in given else None,
        **numbers,
    )


def write_formulas(formulas: Iterable[Formula]) -> ir.Attribute:
    return ir.ArrayAttr.get(list(map(_write_formula, formulas)))


def read_formulas(attribute: ir.Attribute | None) -> tuple[Formula, ...]:
    return tuple(item.value for item in attribute or ())


def _write_formula(formula: Formula) -> ir.Attribute:
    is_i64 = isinstance(formula, int) and -(2**63) <= formula < 2**63
    return mlir.i64(int(formula)) if is_i64 else ir.StringAttr.get(str(formula))
