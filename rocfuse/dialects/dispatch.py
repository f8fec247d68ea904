"""Kernels, and the two ops that launch them."""

from collections.abc import Sequence

from rocfuse import mlir
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up
from rocfuse.types.extents.text import parse_list

HIP_EP_DISPATCH = "hip.rocmlir"
"""hip-ep's dispatch has one launch, and no workspace or scalars."""
DISPATCH = "rocfuse.dispatch"

ENTRY = "main_graph"
KERNEL = "rock.kernel"
BODY = "rocfuse.body"
"""Marks a branch or a loop body. It lists the extents that it is passed, in its own symbols."""
ARCH = "rock.arch"
PERF_CONFIG = "perf_config"
VARIANTS = "variants"
"""A dispatch attribute: kernels that are tried in order before its own, each with a `guard`."""
ONE_TOKEN = "rocfuse.one_token"
"""Marks a dispatch that so far has only its variant for one token, and still needs the others."""
TAKES = "takes"
"""The numbers of the inputs that a kernel takes, on a variant or else on its dispatch."""
NARROW = "rocfuse.narrow"
"""Marks a variant that counts in 32 bits where symbols leave it open, and is guarded by that."""
PACKED = "rocfuse.packed"
"""Marks an op over constants that runs on the host when weights are loaded, not in a kernel."""
CHECKS = "checks"
"""A dispatch attribute: `where` and `complaint` for each fault word that its kernels are passed."""
FAULT_WORD = "rocfuse.fault_word"
"""An attribute of an op in a kernel: the number of the word in which it records a bad value."""


def is_dispatch(op: ir.Operation) -> bool:
    return op.name in (HIP_EP_DISPATCH, DISPATCH)


def is_kernel(op: ir.Operation) -> bool:
    return bool(op.name == "func.func" and KERNEL in op.attributes)


def is_body(op: ir.Operation) -> bool:
    return BODY in op.attributes


def bodies_of(function: ir.Operation) -> list[str]:
    """The names of the functions that its own branches and loops call."""
    ours = (op for op in mlir.own_ops(function) if op.name.startswith("rocfuse."))
    found = (op.attributes.get(key) for op in ours for key in ("then_body", "else_body", "body"))
    return [name.value for name in found if isinstance(name, ir.FlatSymbolRefAttr)]


def symbol(op: ir.Operation) -> str:
    return str(op.attributes["sym_name"].value)


def functions_in(module: ir.Operation) -> list[ir.Operation]:
    return [op for op in mlir.ops_in(mlir.body_of(module)) if op.name == "func.func"]


def chosen_functions(module: ir.Operation, names: Sequence[str]) -> list[ir.Operation]:
    """The functions that a pass's `functions` option stands for, without kernels or declarations.

    No names stand for `main_graph`, or for every function of a module that has no `main_graph`.
    A function's branches and loop bodies are chosen with it.
    """
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        example = names if isinstance(names, str) else ENTRY
        raise Error(f"functions must be a list of names, such as [{example!r}]")
    functions = {symbol(op): op for op in functions_in(module)}
    for name in names:
        if name not in functions and tuple(names) != (ENTRY,):
            raise mlir.error_at(module.location, f"there is no function named '{name}'")
    roots = names or ([ENTRY] if ENTRY in functions else functions)
    callers = functions if any(map(is_body, functions.values())) else {}
    wanted = set(bottom_up(roots, lambda x: bodies_of(callers[x]) if x in callers else ()))
    return [
        op
        for name, op in functions.items()
        if name in wanted and len(op.regions[0].blocks) and not is_kernel(op)
    ]


def kernels_in(module: ir.Operation) -> list[ir.Operation]:
    return [op for op in functions_in(module) if is_kernel(op)]


def clone_kernel(kernel: ir.Operation, name: str, taken: set[str]) -> ir.Operation:
    """Insert a copy in front of `kernel`. Its name is made to differ from those `taken`."""
    while name in taken:
        name += "_"
    taken.add(name)
    clone = kernel.clone(ir.InsertionPoint(kernel)).operation
    clone.attributes["sym_name"] = ir.StringAttr.get(name)
    return clone


def callee(dispatch: ir.Operation) -> str:
    return str(dispatch.attributes["kernel"].value)


def choices(dispatch: ir.Operation) -> list[tuple[str | None, tuple[int, ...]]]:
    """Pair each kernel with the expressions that must be >= 0 for it. The last has none.

    A variant with no kernel launches nothing, since nothing reads the results there.
    """
    listed = dispatch.attributes[VARIANTS] if VARIANTS in dispatch.attributes else ()  # noqa: SIM401
    guards = (parse_list(x["guard"].value) if "guard" in x else () for x in listed)
    names = (x["kernel"].value if "kernel" in x else None for x in listed)
    return [*zip(names, guards), (callee(dispatch), ())]


def variants(dispatch: ir.Operation) -> list[tuple[str, tuple[int, ...]]]:
    """The choices that have a kernel."""
    return [(name, guard) for name, guard in choices(dispatch) if name is not None]


def inputs_by_choice(dispatch: ir.Operation) -> list[list[ir.Value]]:
    """The arguments of each of the `choices`."""
    inputs, own = inputs_of(dispatch), dispatch.attributes
    usual = own[TAKES] if TAKES in own else range(len(inputs))
    listed = (x[TAKES] if TAKES in x else usual for x in own.get(VARIANTS) or ())  # noqa: SIM401
    return [[inputs[number] for number in numbers] for numbers in (*listed, usual)]


def checks_of(dispatch: ir.Operation) -> list[tuple[str, str]]:
    listed = dispatch.attributes[CHECKS] if CHECKS in dispatch.attributes else ()  # noqa: SIM401
    return [(x["where"].value, x["complaint"].value) for x in listed]


def remove_checks(kernel: ir.Operation) -> None:
    for op in mlir.ops_within(kernel):
        if FAULT_WORD in op.attributes:
            del op.attributes[FAULT_WORD]


def inputs_of(dispatch: ir.Operation) -> list[ir.Value]:
    """The `ins`, which are the kernel's arguments."""
    operands = list(dispatch.operands)
    return operands[1 : len(operands) - len(dispatch.results)]
