"""Checking the `hip` and `rocfuse` ops, which MLIR itself knows nothing about."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from rocfuse import mlir
from rocfuse.dialects import control, dispatch, host, state, table
from rocfuse.dialects.constants import EXTENTS, is_resource
from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.extent_attributes import read_extent
from rocfuse.dialects.syntax.directives import OUTS
from rocfuse.dialects.syntax.form import Form, Sizes
from rocfuse.dialects.syntax.forms import FORMS, PREFIXES, unknown_op
from rocfuse.dialects.syntax.unknown import could_gain_clauses, is_opaque, is_unknown
from rocfuse.mlir import ir
from rocfuse.support.errors import Error, together
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.symbolic import symbols_in
from rocfuse.types.extents.text import parse_list

_LOOKS_AROUND = {"hip.constant"} | {
    name for name, row in table.TABLE.items() if any("!" in operand for operand in row.inputs)
}
"""These ops can be right or wrong with the same types and attributes."""

_READ_BY_USERS = ("hip.constant", EXTENTS)


def verify(module: ir.Module | ir.Operation) -> None:
    """Raise an Error whose parts are the invalid ops. Valid ops that cannot be compiled pass."""
    with mlir.native_errors():
        module.operation.verify()
    verify_ours(mlir.ops_within(module.operation))


def verify_ours(ops: list[ir.Operation]) -> None:
    """`verify`, for the `mlir.ops_within` a module that MLIR's own verifier has passed."""
    verifier, errors, doubtful = _Verifier(), list[Error](), set[ir.Value]()
    with ops[0].context, ir.Location.unknown():
        for op in ops:
            name = op.name
            if doubtful and not doubtful.isdisjoint(op.operands):
                continue  # checking it could read an invalid constant
            if name in FORMS and is_opaque(op) and could_gain_clauses(FORMS[name]):
                continue
            if name in FORMS or name in table.TABLE:
                try:
                    verifier.check(name, op)
                except (Error, RuntimeError) as problem:
                    errors.append(_complaint(op, problem))
                    doubtful.update(op.results if name in _READ_BY_USERS else ())
            elif name.startswith(PREFIXES) and not is_unknown(name):
                errors.append(mlir.error_at(op.location, unknown_op(name)))
    if errors:
        raise together(errors)


def is_decoding_failure(problem: Exception) -> bool:
    """Whether the bindings were asked for a string whose bytes are not UTF-8."""
    return isinstance(problem, RuntimeError) and "conversion error" in str(problem)


def _complaint(op: ir.Operation, problem: Exception) -> Error:
    prefix = f"'{op.name}' op "
    if is_decoding_failure(problem):
        return mlir.error_at(op.location, prefix + "has a name or a string that is not UTF-8")
    if isinstance(problem, Error):
        return mlir.error_at(op.location, prefix + problem.message.removeprefix(prefix))
    raise problem


class _Verifier:
    def __init__(self) -> None:
        self.passed: set[Hashable] = set()
        """Models repeat themselves, so ops of equal types and attributes are checked once."""
        self.symbols: dict[ir.Operation, dict[str, ir.Operation]] = {}

    def check(self, name: str, op: ir.Operation) -> None:
        types = [operand.type for operand in op.operands]
        attributes = op.attributes.items() if len(op.attributes) else ()
        key = (name, len(op.regions), len(types), *types, *op.results.types, *attributes)
        if key not in self.passed or name in _LOOKS_AROUND:
            if name in table.TABLE:
                with suppress(Unsupported):
                    table.view(op)
            if name in FORMS:
                _check_structure(FORMS[name], op, types)
            if name == "hip.constant":
                _check_constant(op)
            if name == "rocfuse.empty":
                _check_empty(op)
            if name == host.READ_BACK:
                host.reading_of(op)
            self.passed.add(key)
        if name == state.STORED:
            state.verify_stored(op)
        if dispatch.is_dispatch(op):
            _check_dispatch(op, self._symbols_around(op))
        if control.is_control(op):
            control.verify(op, self._symbols_around(op))

    def _symbols_around(self, op: ir.Operation) -> dict[str, ir.Operation]:
        while op.name != "builtin.module" and op.parent is not None:
            op = op.parent
        if op not in self.symbols:
            functions = dispatch.functions_in(op) if op.name == "builtin.module" else []
            self.symbols[op] = {dispatch.symbol(function): function for function in functions}
        return self.symbols[op]


def _check_structure(form: Form, op: ir.Operation, types: list[ir.Type]) -> None:
    if len(op.regions) != form.has_region:
        raise Error("needs one region" if form.has_region else "takes no region")
    results = len(op.results)
    if results and not form.has_results:
        raise Error("has no results")
    slots = form.slot_of_each(_sizes(form, op, len(types)))
    for number, (slot, given) in enumerate(zip(slots, types)):
        if slot.type is not None and slot.type != str(given):
            raise Error(f"needs {slot.type} for operand {number}, not {given}")
    tensors = sum(
        slot.group == OUTS and not isinstance(given, ir.MemRefType)
        for slot, given in zip(slots, types)
    )
    if OUTS in form.groups and tensors != results:
        raise Error(f"needs a result for each tensor destination: {tensors}, not {results}")


def _sizes(form: Form, op: ir.Operation, operands: int) -> Sizes:
    if form.segments and table.SEGMENTS in op.attributes:
        segments = op.attributes[table.SEGMENTS]
        if isinstance(segments, ir.DenseI32ArrayAttr) and form.fits(list(segments), operands):
            return tuple(segments)
        raise Error(f"has {table.SEGMENTS} that do not match its operands")
    if form.segments and op.name not in table.TABLE:
        raise Error(f"needs the attribute '{table.SEGMENTS}'")
    sizes = form.sizes_of_generic(operands, len(op.results))
    if sizes is None:
        raise Error(f"cannot have {operands} operand(s) and {len(op.results)} result(s)")
    return sizes


def _attribute(op: ir.Operation, name: str, kind: type, description: str) -> Any:
    """Return None if the op does not have the attribute."""
    if name not in op.attributes:
        return None
    if not isinstance(op.attributes[name], kind):
        raise Error(f"needs {description} for '{name}'")
    return op.attributes[name]


def _integer(op: ir.Operation, name: str, least: int | None = None) -> int | None:
    attribute = _attribute(op, name, ir.IntegerAttr, "an i64")
    if attribute is None:
        return None
    if str(attribute.type) != "i64":
        raise Error(f"needs an i64 for '{name}', not {attribute.type}")
    if least is not None and attribute.value < least:
        raise Error(f"has {name} = {attribute.value}, which is below {least}")
    return int(attribute.value)


_SOURCES = (("value",), ("location", "offset", "size"), ("memory_address", "size"))


def _check_empty(op: ir.Operation) -> None:
    tensor = mlir.describe(op.results[0].type) if len(op.results) == 1 else None
    if tensor is None or not tensor.is_static:
        raise Error("needs one result, a tensor that names its dynamic extents")


def _check_constant(op: ir.Operation) -> None:
    result = op.results[0].type if len(op.results) == 1 else None
    if not isinstance(result, ir.RankedTensorType) or not result.has_static_shape:
        raise Error("needs one result, a tensor of static shape")
    given = {name for source in _SOURCES for name in source if name in op.attributes}
    if given not in map(set, _SOURCES):
        raise Error(
            "needs exactly one source: 'value'; 'location', 'offset' and 'size';"
            " or 'memory_address' and 'size'"
        )
    for name in ("location", "symbol_name_hint", "source_name"):
        text = _attribute(op, name, ir.StringAttr, "a string")
        if text is not None and not text.value and name == "location":
            raise Error("has an empty 'location'")
    _integer(op, "serialization_order", least=0)
    _integer(op, "offset", least=0)
    if _integer(op, "memory_address") == 0:
        raise Error("has a null 'memory_address'")
    size, tensor = _integer(op, "size", least=1), mlir.describe(result)
    if size is not None and tensor is not None and size not in _sizes_of(op.result, tensor):
        raise Error(f"has size = {size}, but {tensor} takes {tensor.bytes} bytes")
    if "value" in given:
        _check_value(op.attributes["value"], result)


def _sizes_of(constant: ir.Value, tensor: TensorType) -> tuple[int, ...]:
    """4-bit data is typed as bytes and packed in pairs. No op of the table can read it."""
    readers = {use.owner.operation.name for use in constant.uses}
    is_opaque = all(name.startswith(PREFIXES) and name not in table.TABLE for name in readers)
    may_be_packed = tensor.dtype.bits == 8 and is_opaque
    return (tensor.bytes, (tensor.size + 1) // 2) if may_be_packed else (tensor.bytes,)


def _check_value(value: ir.Attribute, result: ir.Type) -> None:
    if not isinstance(value, ir.DenseElementsAttr) and not is_resource(value):
        raise Error("needs dense elements for 'value'")
    if value.type != result:
        raise Error(f"has a value of {value.type} for a result of {result}")


def _check_dispatch(op: ir.Operation, functions: dict[str, ir.Operation]) -> None:
    if _attribute(op, "kernel", ir.FlatSymbolRefAttr, "a symbol") is None:
        raise Error("needs the attribute 'kernel'")
    _attribute(op, "kernel_binary", ir.StringAttr, "a string")
    if op.name == dispatch.DISPATCH and isinstance(op.attributes.get("grid_size"), ir.StringAttr):
        read_extent("grid_size", op.attributes["grid_size"])
    else:
        _integer(op, "grid_size", least=0)
    _integer(op, "block_size", least=0)
    _check_variants(op)
    if not len(op.results):
        return  # on memrefs, whose types are no longer the kernel's
    inputs = dispatch.inputs_of(op)
    for out, result in zip(list(op.operands)[1 + len(inputs) :], op.results):
        if out.type != result.type:
            raise Error(f"has a destination of {out.type} for a result of {result.type}")
    fits = _is_variant_for if dispatch.VARIANTS in op.attributes else _is_scalar_for
    for (name, _), taken in zip(dispatch.choices(op), dispatch.inputs_by_choice(op)):
        if name and name in functions:  # compiling a kernel deletes its function
            own = functions[name].attributes["function_type"].value
            _require_types("passes", [x.type for x in taken], f"@{name} takes", own.inputs, fits)
            _require_types("expects", list(op.results.types), f"@{name} returns", own.results, fits)


def _check_taken(op: ir.Operation, numbers: ir.Attribute | None) -> None:
    legal = range(len(dispatch.inputs_of(op)))
    is_list = isinstance(numbers, ir.DenseI64ArrayAttr)
    if numbers is not None and not (is_list and all(number in legal for number in numbers)):
        raise Error(f"needs an array of its inputs' numbers for '{dispatch.TAKES}'")


def _check_variants(op: ir.Operation) -> None:
    _check_taken(op, op.attributes.get(dispatch.TAKES))
    for entry in _attribute(op, dispatch.VARIANTS, ir.ArrayAttr, "a list") or ():
        if op.name != dispatch.DISPATCH:
            raise Error("cannot have variants")
        fields = {x.name: x.attr for x in entry} if isinstance(entry, ir.DictAttr) else {}
        is_idle = fields.keys() == {"guard"}
        if not is_idle and not isinstance(fields.get("kernel"), ir.FlatSymbolRefAttr):
            raise Error("needs a symbol for the 'kernel' of each variant")
        _check_taken(op, fields.get(dispatch.TAKES))
        if "guard" in fields:
            if not isinstance(fields["guard"], ir.StringAttr):
                raise Error("needs a string for the 'guard' of a variant")
            parse_list(fields["guard"].value)


def _require_types(
    verb: str,
    given: list[ir.Type],
    kernel: str,
    wanted: list[ir.Type],
    fits: Callable[[TensorType | None, TensorType | None], bool],
) -> None:
    if len(given) != len(wanted):
        raise Error(f"{verb} {len(given)} value(s), but {kernel} {len(wanted)}")
    for number, (have, want) in enumerate(zip(given, wanted)):
        if have != want and not fits(mlir.describe(have), mlir.describe(want)):
            raise Error(f"{verb} {have} as value {number}, but {kernel} {want}")


def _is_scalar_for(have: TensorType | None, want: TensorType | None) -> bool:
    """A kernel sees a rank-0 tensor as one of a single element."""
    return have is not None and have.rank == 0 and want == TensorType((1,), have.dtype)


def _is_variant_for(have: TensorType | None, want: TensorType | None) -> bool:
    """A variant spells symbolic extents as they are under its guard."""
    if have is None or want is None or (have.rank, have.dtype) != (want.rank, want.dtype):
        return _is_scalar_for(have, want)
    return all(n == m or symbols_in(n) for n, m in zip(have.shape, want.shape))
