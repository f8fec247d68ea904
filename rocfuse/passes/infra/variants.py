"""Giving a kernel with symbolic extents its variants, each a kernel of its own."""

from collections.abc import Hashable, Mapping, Sequence

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.ops.rules import Unequal
from rocfuse.dialects.symbols import substitute_in, symbols_of
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.lower import architecture_of
from rocfuse.lowering.variant_plan import variants_of
from rocfuse.mlir import ir
from rocfuse.passes.infra import kernels
from rocfuse.types.extents.symbolic import Undecided


def add_variants(module: ir.Operation) -> None:
    """Equal kernels share theirs. A dispatch that lists variants already is left as it is."""
    dispatches = kernels.dispatches_by_kernel(module)
    taken = {dispatch.symbol(function) for function in dispatch.functions_in(module)}
    done: dict[Hashable, tuple[ir.Attribute, ir.Attribute]] = {}
    for kernel in dispatch.kernels_in(module):
        name = dispatch.symbol(kernel)
        ops = dispatches[name]
        if not ops or not all(map(_lacks_variants, ops)) or not symbols_of(kernel):
            continue
        with mlir.located(kernel.location):
            graph = KernelGraph.of(kernel)
            given = (kernel.attributes.get(key) for key in (dispatch.ARCH, dispatch.PERF_CONFIG))
            if (key := (graph.signature(), graph.checks, *given)) in done:
                kernel.erase()
            else:
                done[key] = ir.FlatSymbolRefAttr.get(name), _split(kernel, graph, taken)
        for op in ops:
            op.attributes["kernel"], op.attributes[dispatch.VARIANTS] = done[key]


def _lacks_variants(call: kernels.Call) -> bool:
    is_ours = isinstance(call, ir.Operation) and call.name == dispatch.DISPATCH
    return is_ours and dispatch.VARIANTS not in call.attributes


def _split(kernel: ir.Operation, graph: KernelGraph, taken: set[str]) -> ir.Attribute:
    has_config = dispatch.PERF_CONFIG in kernel.attributes
    *others, (last, _) = variants_of(graph, architecture_of(kernel), has_config)
    listed = []
    for number, (variant, is_narrow) in enumerate(others):
        name = f"{dispatch.symbol(kernel)}_v{number}"
        while name in taken:
            name += "_"
        taken.add(name)
        clone = _clone(kernel, name, variant.values, is_narrow)
        if variant.is_aligned and not _is_provable(clone):
            clone.erase()
        else:
            listed.append(_entry(name, variant.guard))
    substitute_in(kernel, last.values)
    return ir.ArrayAttr.get(listed)


def _clone(
    kernel: ir.Operation, name: str, values: Mapping[str, int], is_narrow: bool
) -> ir.Operation:
    with ir.InsertionPoint(kernel):
        clone = kernel.clone().operation
    clone.attributes["sym_name"] = ir.StringAttr.get(name)
    if is_narrow:
        clone.attributes[dispatch.NARROW] = ir.UnitAttr.get()
    substitute_in(clone, values)
    return clone


def _is_provable(kernel: ir.Operation) -> bool:
    """What was proved of `n` holds of `8*div(n, 8)` too, but the proof may not be found again."""
    try:
        KernelGraph.of(kernel)
    except (Undecided, Unequal):
        return False
    return True


def _entry(name: str, guard: Sequence[int]) -> ir.Attribute:
    entry = {"kernel": ir.FlatSymbolRefAttr.get(name)}
    return ir.DictAttr.get(entry | ({"guard": kernels.expressions(guard)} if guard else {}))
