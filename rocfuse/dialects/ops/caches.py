"""Writing rows into a cache: as a new tensor, and in place.

`places` broadcasts to the rows. If it has one element along `axis`, that is the place of the first
row, and the others follow it. Otherwise each row has its own. A row is dropped if its place is past
the end, or if what `places` gives for it is negative. In a `circular` cache there is no end.
"""

from collections.abc import Generator

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op, Trait
from rocfuse.dialects.ops.rules import axis_in, require, require_broadcasts_to, require_equal
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Index, mask_of, within
from rocfuse.elements.monoids import MAXIMUM
from rocfuse.elements.position import Position
from rocfuse.elements.site import Read, Site, extent_term
from rocfuse.elements.terms import (
    Count,
    Fold,
    Literal,
    Lookup,
    Moved,
    Term,
    apply,
    choose,
    converted,
)
from rocfuse.elements.value import Value, select
from rocfuse.types.datatypes import INTEGERS, MOVABLE, DType, Shape, TensorType
from rocfuse.types.extents.symbolic import as_divisor

UPDATE = "rocfuse.update"
"""Gives the cache with the rows written into it. With `clears`, zeros follow the last of them."""
STORE = "rocfuse.store"
"""Gives the rows themselves. A kernel that returns them writes them into a cache of `extent`."""


def cache_type(store: Op) -> TensorType:
    return store.result.with_extent(store["axis"], store["extent"])


def _at(site: Site, shape: Shape, axis: int, place: Index) -> Position:
    """The site's position in a tensor of `shape`, but for one axis."""
    return Position.at(shape, (*site.at.axes[:axis], place, *site.at.axes[axis + 1 :]))


def _require_rows(op: Op, cache: TensorType, rows: TensorType, places: TensorType) -> None:
    axis, complaint = axis_in(op["axis"], rows.rank), f"cannot write {rows} to {cache}"
    require((cache.rank, cache.dtype) == (rows.rank, rows.dtype), complaint)
    require_equal(cache.shape, rows.with_extent(axis, cache.shape[axis]).shape, complaint)
    if op["circular"]:
        require(rows.shape[axis] <= cache.shape[axis], complaint)
    is_fit = places.dtype in INTEGERS and places.rank == rows.rank
    require(is_fit, f"needs integers of rank {rows.rank} for 'places', not {places}")
    require_broadcasts_to(places.shape, rows.shape, "'places'")


def _place(op: Op, site: Site, at: Position, extent: int) -> Generator[Read, Term, Term]:
    """What `places` gives at a position of the rows, with `extent` standing for nowhere."""
    number = len(op.inputs) - 1
    given = yield site.read(number, at.broadcast_from(op.types[number].shape))

    def in_cache(_: Hardware, x: Value, end: Value) -> Value:
        inside = x.apply("arith.remui", end.maximum(1)) if op["circular"] else x.minimum(end)
        return select(x < 0, end, inside)

    return apply(DType.I64, in_cache, converted(given, DType.I64), extent_term(extent))


def _lookup(site: Site, term: Term, count: int) -> Index:
    return Lookup(f"lookup{next(site.serials)}", count, term).index


def _infer_update(op: Op) -> list[TensorType]:
    _require_rows(op, *op.types)
    is_run = op.types[2].shape[op["axis"]] == 1 and not op["circular"]
    require(is_run or not op["clears"], "can clear only what follows one run of rows")
    return [op.types[0]]


def _update(op: Op, site: Site) -> Element:
    cache, rows, places = op.types
    axis = op["axis"] % cache.rank
    here, extent, count = site.at.axes[axis], cache.shape[axis], rows.shape[axis]
    if places.shape[axis] == 1:
        term = yield from _place(op, site, _at(site, rows.shape, axis, Index()), extent)
        first = _lookup(site, term, extent + 1)
        row = (here - first + extent) % as_divisor(extent) if op["circular"] else here - first
        is_written = mask_of(*within(row, count), extent - 1 - first)
    else:
        each = site.fold_variable(count, *site.at.axes)
        term = yield from _place(op, site, _at(site, rows.shape, axis, each.index), extent)
        numbers = (Count(DType.I64, index) for index in (here, each.index + 1))
        landing = apply(DType.I64, lambda _, x, y, n: select(x.equals(y), n, 0), term, *numbers)
        last = apply(DType.I64, lambda _, n: n.maximum(0), Fold(DType.I64, MAXIMUM, each, landing))
        row = _lookup(site, last, count + 1) - 1
        is_written = mask_of(row)
    written = yield site.read(1, _at(site, rows.shape, axis, row), is_written)
    is_kept = mask_of(-1 - row) if op["clears"] else ()
    kept = yield site.read(0, site.at, is_kept)
    return choose(is_written, written, choose(is_kept, kept, Literal(kept.dtype, 0)))


def _infer_store(op: Op) -> list[TensorType]:
    rows, places = op.types
    require(op["extent"] >= 0, "has a negative extent")
    _require_rows(op, rows.with_extent(axis_in(op["axis"], rows.rank), op["extent"]), rows, places)
    return [rows]


def _store(op: Op, site: Site) -> Element:
    axis, extent = op["axis"] % op.result.rank, op["extent"]
    value = yield site.read(0, site.at)
    first = _lookup(site, (yield from _place(op, site, site.at, extent)), extent + 1)
    place = first + site.at.axes[axis] if op.types[1].shape[axis] == 1 else first
    is_kept = mask_of(extent - 1 - (first if op["circular"] else place))
    place = place % as_divisor(extent) if op["circular"] else place
    return Moved(value.dtype, value, _at(site, cache_type(op).shape, axis, place).offset, is_kept)


_WHERE = {"axis": Attribute("i64"), "circular": Attribute("bool", False)}

ROWS = (
    Definition(
        UPDATE,
        Kind.VIEW,
        ("cache", "rows", "places"),
        _infer_update,
        _update,
        _WHERE | {"clears": Attribute("bool", False)},
        MOVABLE,
    ),
    Definition(
        STORE,
        Kind.VIEW,
        ("rows", "places"),
        _infer_store,
        _store,
        # The name keeps equal rows for two caches from being merged.
        _WHERE
        | {"extent": Attribute("extent"), "into": Attribute("string", "", is_essential=False)},
        MOVABLE,
        forward=lambda _, at: (at, ()),
        traits=Trait.KEEPS_TYPE,
    ),
)
