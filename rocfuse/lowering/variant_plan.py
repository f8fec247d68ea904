"""All the variants of one kernel: by emptiness, then by size, then by alignment."""

from dataclasses import replace

from rocfuse.dialects.definition import Kind
from rocfuse.lowering.analysis.index_width import NARROW_BYTES
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.families.registry import family_of
from rocfuse.lowering.variants.empties import by_emptiness
from rocfuse.lowering.variants.variant import ALIGNMENT, KernelVariant
from rocfuse.targets.architectures import Architecture
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.extremes import mentions
from rocfuse.types.extents.symbolic import bounds, of, symbols_in, typical


def variants_of(
    graph: KernelGraph, target: Architecture, has_config: bool
) -> list[tuple[KernelVariant, bool]]:
    """List the variants in order, each with whether it is narrow. The last is the fallback."""
    inner = (tensor for member in graph.members for tensor in member.op.result_types)
    buffers = [*graph.argument_types, *graph.result_types]
    extents = [n for tensor in (*buffers, *inner) for n in tensor.shape]
    cores = (m.op for m in graph.members if m.op.kind not in (Kind.POINTWISE, Kind.VIEW))
    of_cores = [n for op in cores for tensor in op.types for n in tensor.shape]
    # No guard should ask for a length. Only a core needs to know whether one is 0.
    usual = {x.name: x.typical for x in symbols_in(*extents) if x.name in graph.lengths}
    extents = [n for n in extents if n in of_cores or not mentions(n, graph.lengths)]
    *empty, full = by_emptiness(extents, [tensor.size for tensor in graph.result_types], of_cores)
    family, values = family_of(graph), {**full.values, **usual}
    sized = [full] if has_config else [*map(full.then, family.variants(graph, values, target))]
    planned = [(variant, False) for variant in empty]
    for variant in sized:
        there = [tensor.at(variant.values) for tensor in buffers]
        if family.has_aligned_variants and (aligned := _aligned(graph, there)):
            planned.append((variant.then(aligned), True))
        planned.append((variant, True))
    # Tiles overshoot their tensors, so 32 bits can run out somewhat early.
    can_be_large = any(bounds(x.at(full.values).bytes)[1] > NARROW_BYTES // 2 for x in buffers)
    return [
        *(planned if can_be_large else planned[:-1]),
        (_everywhere(sized[-1], full, graph), False),
    ]


def _everywhere(largest: KernelVariant, full: KernelVariant, graph: KernelGraph) -> KernelVariant:
    """Use the largest size's config over the whole range, since a narrow variant may decline."""
    tensors = (*graph.argument_types, *graph.result_types)
    symbols = symbols_in(*(n for tensor in tensors for n in tensor.at(full.values).shape))
    values = {
        s.name: of(replace(s, typical=typical(largest.values.get(s.name, s.typical))))
        for s in symbols
    }
    return full.then(KernelVariant((), values))


def _aligned(graph: KernelGraph, buffers: list[TensorType]) -> KernelVariant | None:
    """Rows of a symbolic length are loaded as vectors only if each starts at a multiple of one."""
    ops = [member.op for member in graph.members]
    has_windows = any(op.kind is Kind.WINDOW or "kernel_shape" in op.attributes for op in ops)
    is_flat = graph.kind == "elementwise" and len({tensor.size for tensor in buffers} - {1}) == 1
    if has_windows or (is_flat and all(op.kind is Kind.POINTWISE for op in ops)):
        return None
    heaviest = max(tensor.typical.bytes for tensor in buffers)
    lengths = (x.shape[-1] for x in buffers if x.rank > 1 and 4 * x.typical.bytes >= heaviest)
    symbols = {
        s for n in lengths for s in symbols_in(n) if n == of(s) and s.typical % ALIGNMENT == 0
    }
    symbols = {symbol for symbol in symbols if symbol.name not in graph.lengths}
    if not symbols:
        return None
    ordered = sorted(symbols, key=lambda symbol: symbol.name)
    whole = (of(replace(s, least=-(-max(s.least, 1) // ALIGNMENT) * ALIGNMENT)) for s in ordered)
    return KernelVariant(
        tuple(-(of(symbol) % ALIGNMENT) for symbol in ordered),
        {s.name: n // ALIGNMENT * ALIGNMENT for s, n in zip(ordered, whole)},
        is_aligned=True,
    )
