"""Ops that only move elements, at places known when compiling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from rocfuse.dialects.definition import (
    Attribute,
    Definition,
    Element,
    Kind,
    Op,
    Syntax,
    Trait,
    Unsupported,
)
from rocfuse.dialects.ops.rules import (
    axis_in,
    decided,
    require,
    require_broadcasts_to,
    require_equal,
    require_fixed,
    require_one_dtype,
)
from rocfuse.elements.index import Index, Mask, mask_of, never_holds, within
from rocfuse.elements.position import Position
from rocfuse.elements.site import Site
from rocfuse.elements.terms import Literal, Load, Term, choose
from rocfuse.types.datatypes import DYNAMIC, MOVABLE, Shape, TensorType
from rocfuse.types.extents.symbolic import (
    Symbolic,
    as_divisor,
    greatest,
    least,
    possibly,
    surely,
    symbols_in,
)


def _copy_from(source: Callable[[Op, Position], Position]) -> Callable[[Op, Site], Element]:
    def element(op: Op, site: Site) -> Element:
        return (yield site.read(0, source(op, site.at)))

    return element


def _reshape(name: str, *inputs: str, traits: Trait = Trait.NONE) -> Definition:
    def infer(op: Op) -> list[TensorType]:
        require_equal([op.types[0].size], [op.result.size], "changes the number of elements")
        return op.result_types

    return Definition(
        name,
        Kind.VIEW,
        inputs,
        infer,
        _copy_from(lambda op, at: at.reshaped(op.types[0].shape)),
        forward=lambda op, at: (at.reshaped(op.result.shape), ()),
        is_reshape=True,
        traits=traits,
    )


def _infer_transpose(op: Op) -> list[TensorType]:
    x, perm = op.types[0], op["perm"]
    require(
        sorted(perm) == list(range(x.rank)),
        f"has perm = {list(perm)}, which is no permutation of {x.rank} axes",
    )
    return [TensorType(tuple(x.shape[axis] for axis in perm), x.dtype)]


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def _infer_expand(op: Op) -> list[TensorType]:
    for extent in op.result.shape:
        require(extent >= 0, "has a negative extent")
    require_broadcasts_to(op.types[0].shape, op.result.shape, "an input")
    return [TensorType(op.result.shape, op.types[0].dtype)]


def _infer_tile(op: Op) -> list[TensorType]:
    x, repeats = op.types[0], op.integers(1)
    for condition in (len(repeats) == x.rank, *(times >= 0 for times in repeats)):
        require(condition, "needs a repeat per axis")
    return [TensorType(tuple(n * times for n, times in zip(x.shape, repeats)), x.dtype)]


def _tiled(op: Op, at: Position) -> Position:
    shape = op.types[0].shape
    return Position.at(shape, (axis % as_divisor(extent) for axis, extent in zip(at.axes, shape)))


@dataclass(frozen=True)
class Box:
    """The elements `start + i * step` of each axis, for `i` below its size."""

    starts: Sequence[int]
    steps: Sequence[int]
    sizes: Shape

    def outer(self, inner: Position, shape: Shape) -> Position:
        axes = inner.reshaped(self.sizes).axes
        return Position.at(shape, (i * d + s for i, s, d in zip(axes, self.starts, self.steps)))

    def inner(self, outer: Position, shape: Shape) -> tuple[Position, Mask]:
        axes, conditions = [], list[Index]()
        for place, extent, start, step, size in zip(
            outer.axes, outer.shape, self.starts, self.steps, self.sizes
        ):
            distance = place - start if step > 0 else start - place
            axes.append(distance // abs(step))
            if possibly(size != extent):
                conditions += [*within(axes[-1], size), distance % abs(step) * -1]
        return Position.at(self.sizes, axes).reshaped(shape), mask_of(*conditions)


def slice_box(op: Op) -> Box:
    """What a `hip.slice`, `tensor.extract_slice` or `tensor.insert_slice` selects."""
    if op.name != "hip.slice":
        box = Box(op["static_offsets"], op["static_strides"], op["static_sizes"])
        if DYNAMIC in (*box.starts, *box.steps, *box.sizes):
            raise Unsupported("has offsets, sizes or strides that are not constants")
        require(0 not in box.steps, "has a stride of 0")
        return box
    shape, starts, ends = op.types[0].shape, op.integers(1), op.integers(2)
    axes = op.integers(3) if op.has(3) else list(range(len(starts)))
    steps = op.integers(4) if op.has(4) else [1] * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "has lists of unequal lengths")
    require(0 not in steps, "has a step of 0")
    require_fixed(steps, "a step")
    firsts, strides, sizes = [0] * len(shape), [1] * len(shape), list(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps):
        extent = shape[axis_in(axis, len(shape))]
        firsts[axis], sizes[axis] = sliced(extent, start, end, step)
        strides[axis] = step if possibly(sizes[axis] > 1) else 1
    return Box(firsts, strides, tuple(sizes))


def sliced(extent: int, start: int, end: int, step: int) -> tuple[int, int]:
    """The first index and the count. Negative bounds are from the end; stray ones are clamped."""
    start, end = (n + extent * _is_negative(n) for n in (start, end))
    start = greatest(start, 0)
    if step > 0:
        span = least(end, extent) - start
    else:
        start = least(start, extent - 1)
        span = start - greatest(end, -1)
    count = -(-greatest(span, 0) // abs(step))
    return (0 if count == 0 else start), count


def _is_negative(bound: int) -> int:
    """Return 1 or 0. One symbol's range decides it; for several, no ranges could express it."""
    return least(greatest(-bound, 0), 1) if len(symbols_in(bound)) > 1 else decided(bound < 0)


def _require_inside(box: Box, shape: Shape) -> None:
    """Check the box against symbolic extents. MLIR's verifier checks the static ones."""
    for start, step, size, extent in zip(box.starts, box.steps, box.sizes, shape):
        if size and isinstance(extent, Symbolic):
            require(max(start, start + (size - 1) * step) < extent, "runs out of bounds")


def _slice(name: str, inputs: tuple[str, ...], attributes: dict[str, Attribute]) -> Definition:
    is_upstream = name.startswith("tensor.")

    def infer(op: Op) -> list[TensorType]:
        box = slice_box(op)
        if not is_upstream:
            return [TensorType(box.sizes, op.types[0].dtype)]
        _require_inside(box, op.types[0].shape)
        return op.result_types

    return Definition(
        name,
        Kind.VIEW,
        inputs,
        infer,
        _copy_from(lambda op, at: slice_box(op).outer(at, op.types[0].shape)),
        attributes,
        syntax=Syntax() if is_upstream else Syntax(clauses=("axes", "steps"), segments=True),
        forward=lambda op, at: slice_box(op).inner(at, op.result.shape),
        verified=is_upstream,
        traits=Trait.KEEPS_AXES,
    )


def _infer_insert_slice(op: Op) -> list[TensorType]:
    _require_inside(slice_box(op), op.types[1].shape)
    return [op.types[1]]


def _insert_slice(op: Op, site: Site) -> Element:
    inner, inside = slice_box(op).inner(site.at, op.types[0].shape)
    inserted = yield site.read(0, inner, inside)
    return choose(inside, inserted, (yield site.read(1, site.at)))


def concatenated(parts: Sequence[TensorType], axis: int) -> TensorType:
    first = parts[0]
    complaint = f"cannot concatenate {', '.join(map(str, parts))} along axis {axis}"
    require(len({(t.rank, t.dtype) for t in parts}) == 1 and 0 <= axis < first.rank, complaint)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        require_equal((*before, part.shape[axis], *after), part.shape, complaint)
    return TensorType((*before, sum(part.shape[axis] for part in parts), *after), first.dtype)


def _infer_concat(op: Op) -> list[TensorType]:
    return [concatenated(op.types, op["dim"])]


class _Part(NamedTuple):
    """What a concat gives at the places from `start` to `end` of its axis."""

    term: Term
    start: int
    end: int

    def inside(self, place: Index) -> Mask:
        return within(place - self.start, self.end - self.start)


def _concat(op: Op, site: Site) -> Element:
    axis = op["dim"]
    place = site.at.axes[axis]
    starts = accumulate((tensor.shape[axis] for tensor in op.types), initial=0)
    parts: list[_Part] = []
    for number, (tensor, start) in enumerate(zip(op.types, starts)):
        inside = within(place - start, tensor.shape[axis])
        if tensor.size == 0 or never_holds(inside):
            continue
        axes = [place - start if n == axis else index for n, index in enumerate(site.at.axes)]
        term = yield site.read(number, Position.at(tensor.shape, axes), inside)
        parts.append(_Part(term, start, start + tensor.shape[axis]))
        if len(parts) > 1 and (both := _as_one_load(parts[-2], parts[-1], site, axis)):
            parts[-2:] = [both]
    chosen = parts[0].term if parts else Literal(op.result.dtype, 0)
    for part in parts[1:]:
        chosen = choose(part.inside(place), part.term, chosen)
    return chosen


def _as_one_load(first: _Part, second: _Part, site: Site, axis: int) -> _Part | None:
    """Two slices of one buffer differ only in their offsets, as those of a roll or a split do."""
    a, b, place = first.term, second.term, site.at.axes[axis]
    if type(a) is not Load or type(b) is not Load or a.argument != b.argument:
        return None
    others = {*a.mask} - {*first.inside(place)} | {*site.mask}
    jump, size = b.offset - a.offset, second.end - first.start
    if others != {*b.mask} - {*second.inside(place)} | {*site.mask} or jump.factors:
        return None
    ends = first.start, first.end, second.start, second.end
    if symbols_in(*ends, jump.constant) or first.end != second.start:
        return None
    if jump.constant and axis == len(site.at.shape) - 1:
        return None  # a division would hide that the elements of a vector are neighbours
    offset = a.offset + (place - second.start + size) // size * jump.constant
    mask = mask_of(*others, *within(place - first.start, size))
    return _Part(Load(a.dtype, a.argument, offset, mask), first.start, second.end)


def pad_widths(op: Op) -> tuple[list[int], list[int]]:
    """What `hip.pad` adds before and after each axis; a negative width crops."""
    rank, pads = op.types[0].rank, op.integers(1)
    axes = op.integers(3) if op.has(3) and op.types[3].size else list(range(rank))
    require(len(pads) == 2 * len(axes), f"has {len(pads)} pads for {len(axes)} axes")
    before, after = [0] * rank, [0] * rank
    for axis, lead, trail in zip(axes, pads, pads[len(axes) :]):
        before[axis_in(axis, rank)], after[axis] = lead, trail
    return before, after


def _infer_pad(op: Op) -> list[TensorType]:
    x, mode = op.types[0], op["mode"]
    require(mode == "constant" or mode in _FOLD_BACK, f'has the unknown mode "{mode}"')
    require(not op.has(2) or op.types[2].size == 1, "needs a single fill value")
    require_one_dtype(op, (0, 2))
    axes = list(zip(x.shape, *pad_widths(op)))
    shape = tuple(map(sum, axes))
    for extent, lead, trail in axes:
        require(extent + lead + trail >= 0, "crops more than there is")
        if mode != "constant" and (possibly(lead > 0) or possibly(trail > 0)):
            require(extent >= 1, f"cannot {mode}-pad an empty tensor")
            require(extent + least(lead, trail) >= 1, f"crops away all that it should {mode}-pad")
        if mode == "reflect" and surely(least(lead, trail) < 0):
            # Frameworks disagree on what such a pad means, and onnxruntime refuses it.
            is_enough = extent + least(lead, trail) > greatest(lead, trail)
            require(is_enough, "crops away some of what it should reflect")
    return [TensorType(shape, x.dtype)]


def _reflect(place: Index, extent: int) -> Index:
    phase = place % greatest(2 * extent - 2, 1)
    return phase - (phase - (extent - 1)).at_least(0) * 2


_FOLD_BACK: dict[str, Callable[[Index, int], Index]] = {
    "edge": lambda place, extent: place.at_least(0).at_most(extent - 1),
    "reflect": _reflect,
    "wrap": lambda place, extent: place % extent,
}


def _pad(op: Op, site: Site) -> Element:
    shape, (before, after) = op.types[0].shape, pad_widths(op)
    axes = [place - lead for place, lead in zip(site.at.axes, before)]
    padded = [n for n in range(len(shape)) if possibly(before[n] > 0) or possibly(after[n] > 0)]
    if op["mode"] != "constant":
        for n in padded:
            # What is cropped away is not there to be mirrored or repeated.
            first, end = greatest(-before[n], 0), shape[n] + least(after[n], 0)
            axes[n] = _FOLD_BACK[op["mode"]](axes[n] - first, end - first) + first
        return (yield site.read(0, Position.at(shape, axes)))
    inside = mask_of(*(condition for n in padded for condition in within(axes[n], shape[n])))
    x = yield site.read(0, Position.at(shape, axes), inside)
    if not op.has(2):
        return choose(inside, x, Literal(x.dtype, 0))
    return choose(inside, x, (yield site.read(2, Position.flat(op.types[2].shape, Index()))))


_BOX = dict.fromkeys(("static_offsets", "static_sizes", "static_strides"), Attribute("dense_list"))

_VIEWS = (
    _reshape("tensor.expand_shape", "x", traits=Trait.CHAINED),
    _reshape("tensor.collapse_shape", "x", traits=Trait.CHAINED),
    _reshape("tensor.reshape", "x", "shape!"),
    Definition(
        "hip.transpose",
        Kind.VIEW,
        ("x",),
        _infer_transpose,
        _copy_from(lambda op, at: at.permuted(inverse(op["perm"]))),
        {"perm": Attribute("list")},
        forward=lambda op, at: (at.permuted(op["perm"]), ()),
        traits=Trait.CHAINED,
    ),
    Definition(
        "hip.expand",
        Kind.VIEW,
        ("x", "shape!"),
        _infer_expand,
        _copy_from(lambda op, at: at.broadcast_from(op.types[0].shape)),
        verified=False,
    ),
    Definition(
        "hip.tile",
        Kind.VIEW,
        ("x", "repeats!"),
        _infer_tile,
        _copy_from(_tiled),
        verified=False,
        traits=Trait.KEEPS_AXES,
    ),
    _slice("hip.slice", ("x", "starts!", "ends!", "axes?!", "steps?!"), {}),
    _slice("tensor.extract_slice", ("x",), _BOX),
    Definition(
        "tensor.insert_slice", Kind.VIEW, ("x", "into"), _infer_insert_slice, _insert_slice, _BOX
    ),
    Definition(
        "tensor.concat",
        Kind.VIEW,
        ("x*",),
        _infer_concat,
        _concat,
        {"dim": Attribute("i64")},
        traits=Trait.KEEPS_AXES,
    ),
    Definition(
        "hip.pad",
        Kind.VIEW,
        ("x", "pads!", "cval?", "axes?!"),
        _infer_pad,
        _pad,
        {"mode": Attribute("string", "constant")},
        syntax=Syntax(clauses=("cval", "axes"), segments=True),
        verified=False,
        traits=Trait.KEEPS_AXES,
    ),
)
ROWS = tuple(replace(row, dtypes=MOVABLE) for row in _VIEWS)
