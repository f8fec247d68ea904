"""Gives a kernel with symbolic extents its variants, and finds the scope of each."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.ops.rules import Unequal
from rocfuse.dialects.symbols import substitute_in, symbols_of
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.lower import architecture_of
from rocfuse.lowering.variant_plan import variants_of
from rocfuse.mlir import ir
from rocfuse.passes.infra import kernels
from rocfuse.runtime.format.template import formula
from rocfuse.storage.scopes import Place, Scope
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import Undecided, symbols_in

_Variants = list[tuple[str | None, Sequence[int]]]
"""Kernels in the order in which they are tried, each with its guard."""


def add_variants(module: ir.Operation) -> None:
    """Give dispatches their variants, unless they have some. Equal kernels share them."""
    dispatches = kernels.dispatches_by_kernel(module)
    taken = {dispatch.symbol(function) for function in dispatch.functions_in(module)}
    functions = {dispatch.symbol(kernel): kernel for kernel in dispatch.kernels_in(module)}
    done: dict[Hashable, _Variants] = {}

    def variants(kernel: ir.Operation) -> _Variants:
        with mlir.located(kernel.location):
            graph = KernelGraph.of(kernel)
            given = (kernel.attributes.get(key) for key in (dispatch.ARCH, dispatch.PERF_CONFIG))
            if (key := (graph.signature(), graph.checks, *given)) in done:
                kernel.erase()
            else:
                done[key] = _split(kernel, graph, taken)
        return done[key]

    def refined(entry: ir.Attribute, guard: Sequence[int]) -> list[ir.Attribute]:
        """The kernel for one token may still have symbols, such as the length of a cache."""
        own = variants(functions[entry["kernel"].value]) if "kernel" in entry else [(None, ())]
        kept = {dispatch.TAKES: entry[dispatch.TAKES]} if dispatch.TAKES in entry else {}
        return [_entry(name, (*guard, *inner), **kept) for name, inner in own]

    for name, kernel in functions.items():
        ops = dispatches[name]
        if not ops or not all(map(_lacks_variants, ops)) or not symbols_of(kernel):
            continue
        *others, (last, _) = variants(kernel)
        for op in (call for call in ops if isinstance(call, ir.Operation)):
            given = zip(op.attributes.get(dispatch.VARIANTS) or (), dispatch.choices(op))
            first = [x for entry, (_, guard) in given for x in refined(entry, guard)]
            op.attributes["kernel"] = ir.FlatSymbolRefAttr.get(last)
            op.attributes[dispatch.VARIANTS] = ir.ArrayAttr.get([*first, *starmap(_entry, others)])
            if dispatch.ONE_TOKEN in op.attributes:
                del op.attributes[dispatch.ONE_TOKEN]


def _lacks_variants(call: kernels.Call) -> bool:
    is_ours = isinstance(call, ir.Operation) and call.name == dispatch.DISPATCH
    return is_ours and (
        dispatch.VARIANTS not in call.attributes or dispatch.ONE_TOKEN in call.attributes
    )


def _split(kernel: ir.Operation, graph: KernelGraph, taken: set[str]) -> _Variants:
    if not symbols_of(kernel):
        return [(dispatch.symbol(kernel), ())]
    has_config = dispatch.PERF_CONFIG in kernel.attributes
    *others, (last, _) = variants_of(graph, architecture_of(kernel), has_config)
    listed: _Variants = []
    for number, (variant, is_narrow) in enumerate(others):
        clone = dispatch.clone_kernel(kernel, f"{dispatch.symbol(kernel)}_v{number}", taken)
        if is_narrow:
            clone.attributes[dispatch.NARROW] = ir.UnitAttr.get()
        substitute_in(clone, variant.values)
        if variant.is_aligned and not _is_provable(clone):
            clone.erase()
        else:
            listed.append((dispatch.symbol(clone), variant.guard))
    substitute_in(kernel, last.values)
    return [*listed, (dispatch.symbol(kernel), ())]


def _is_provable(kernel: ir.Operation) -> bool:
    """Whether the kernel still verifies. A proof for `n` may not be found for `8*div(n, 8)`."""
    try:
        KernelGraph.of(kernel)
    except (Undecided, Unequal):
        return False
    return True


def _entry(name: str | None, guard: Sequence[int], **more: ir.Attribute) -> ir.Attribute:
    entry = {"kernel": ir.FlatSymbolRefAttr.get(name)} if name else {}
    return ir.DictAttr.get(entry | more | ({"guard": kernels.expressions(guard)} if guard else {}))


@dataclass(frozen=True)
class _Use:
    """One dispatch's use of a kernel as a variant."""

    kernel: str
    place: Place
    guard_symbols: Sequence[Symbol]
    dispatch_symbols: Sequence[Symbol]
    """The symbols with the Program's ranges. The kernel's own ranges may be narrower."""


def scopes_of(
    functions: Mapping[str, ir.Operation],
    signatures: Mapping[str, Hashable],
    calls: Iterable[kernels.Call],
) -> dict[str, Scope]:
    """Say where each kernel is launched, which is part of its key in the tuning database.

    Equal kernels share a scope, since they will be merged.
    """
    is_narrow = {name: dispatch.NARROW in kernel.attributes for name, kernel in functions.items()}
    uses = defaultdict(list)
    for use in (use for call in calls for use in _uses(call) if use.kernel in functions):
        uses[signatures[use.kernel], is_narrow[use.kernel]].append(use)
    scopes = {}
    for name, kernel in functions.items():
        if (shared := uses[signatures[name], is_narrow[name]]) and (own := symbols_of(kernel)):
            places = sorted({use.place for use in shared}, key=repr)
            scopes[name] = Scope(_symbols(own, shared), is_narrow[name], tuple(places))
    return scopes


def _uses(call: kernels.Call) -> Iterator[_Use]:
    if not isinstance(call, ir.Operation) or dispatch.VARIANTS not in call.attributes:
        return
    tensors = map(mlir.type_of, (*dispatch.inputs_of(call), *call.results))
    whole = symbols_in(*(n for tensor in tensors for n in tensor.shape))
    earlier: list[tuple[int, ...]] = []
    for kernel, guard in dispatch.choices(call):
        place = Place(tuple(map(formula, guard)), tuple(tuple(map(formula, x)) for x in earlier))
        earlier.append(guard)
        if kernel is not None:
            yield _Use(kernel, place, symbols_in(*(slack for x in earlier for slack in x)), whole)


def _symbols(own: Sequence[Symbol], uses: Sequence[_Use]) -> tuple[Symbol, ...]:
    """The symbols that the kernel or its guards depend on, as the Program has them."""
    needed = {x.name: x for x in (*own, *(x for use in uses for x in use.guard_symbols))}
    whole = {x.name: x for use in uses for x in use.dispatch_symbols}
    return tuple(whole.get(name, needed[name]) for name in sorted(needed))
