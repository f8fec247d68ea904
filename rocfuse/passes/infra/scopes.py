"""Where each kernel with symbols is launched, which is part of its key in the tuning database."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.symbols import symbols_of
from rocfuse.mlir import ir
from rocfuse.passes.infra.kernels import Call
from rocfuse.runtime.format.template import formula
from rocfuse.storage.scopes import Place, Scope
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import symbols_in


@dataclass(frozen=True)
class _Use:
    """One dispatch's use of a kernel as a variant."""

    kernel: str
    place: Place
    guard_symbols: Sequence[Symbol]
    dispatch_symbols: Sequence[Symbol]
    """This has the Program's ranges, where the kernel's own are narrower."""


def scopes_of(
    kernels: Mapping[str, ir.Operation], signatures: Mapping[str, Hashable], calls: Iterable[Call]
) -> dict[str, Scope]:
    """The scope of each kernel, by name. Equal kernels share one, since they will be merged."""
    is_narrow = {name: dispatch.NARROW in kernel.attributes for name, kernel in kernels.items()}
    uses = defaultdict(list)
    for use in (use for call in calls for use in _uses(call) if use.kernel in kernels):
        uses[signatures[use.kernel], is_narrow[use.kernel]].append(use)
    scopes = {}
    for name, kernel in kernels.items():
        if (shared := uses[signatures[name], is_narrow[name]]) and (own := symbols_of(kernel)):
            places = sorted({use.place for use in shared}, key=repr)
            scopes[name] = Scope(_symbols(own, shared), is_narrow[name], tuple(places))
    return scopes


def _uses(call: Call) -> Iterator[_Use]:
    if not isinstance(call, ir.Operation) or dispatch.VARIANTS not in call.attributes:
        return
    tensors = map(mlir.type_of, (*dispatch.inputs_of(call), *call.results))
    whole = symbols_in(*(n for tensor in tensors for n in tensor.shape))
    earlier: list[tuple[int, ...]] = []
    for kernel, guard in dispatch.variants(call):
        place = Place(tuple(map(formula, guard)), tuple(tuple(map(formula, x)) for x in earlier))
        earlier.append(guard)
        yield _Use(kernel, place, symbols_in(*(slack for x in earlier for slack in x)), whole)


def _symbols(own: Sequence[Symbol], uses: Sequence[_Use]) -> tuple[Symbol, ...]:
    """The symbols that the kernel or its guards depend on, as the Program has them."""
    needed = {x.name: x for x in (*own, *(x for use in uses for x in use.guard_symbols))}
    whole = {x.name: x for use in uses for x in use.dispatch_symbols}
    return tuple(whole.get(name, needed[name]) for name in sorted(needed))
