"""Seeded random ONNX models with symbols, each valid over the whole of some small, odd ranges."""

import math
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper
from support.onnx_models import model_of
from support.random_graphs import Chooser
from support.symbolic import symbol

from rocfuse.types.extents.symbolic import Symbolic, bounds, greatest, least, surely, symbols_in

RANGES = [(0, 1), (0, 2), (0, 9), (1, 2), (1, 3), (1, 5), (2, 7), (3, 17), (7, 9), (0, 33)]
RANGES += [(15, 33), (31, 33), (5, 67), (63, 65), (1, 129), (1, 200), (0, 257), (100, 520)]
"""They straddle the sizes of vectors, waves, tiles and workgroups."""
EXTENTS = (1, 2, 3, 4, 5, 8, 16, 17, 32, 64)
LARGEST = 40_000
_END = 2**63 - 1


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple
    dtype: type

    @property
    def rank(self):
        return len(self.shape)

    @property
    def is_float(self):
        return np.issubdtype(self.dtype, np.floating)


def _most(*shape):
    return math.prod(max(bounds(n)[1], 1) for n in shape)


def _with(shape, axis, extent):
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _is_one(n):
    return bounds(n) == (1, 1)


class TooLarge(Exception):
    pass


class ModelGrower(Chooser):
    """Every op is continuous in its floats, so that rounding cannot change a result by much."""

    def __init__(self, seed):
        super().__init__(seed)
        self.nodes, self.inputs, self.initializers, self.made = [], [], {}, []
        self.symbols = [self.new_symbol(name) for name in "nmk"[: self.pick(1, 2, 2, 2, 3)]]

    def new_symbol(self, name):
        low, high = self.random.choice(RANGES)
        typical = self.pick(low, high, self.random.randint(low, high), high // 8 * 8)
        return symbol(name, max(typical, low, 1), low, high)

    def grow(self):
        is_image = self.chance(0.25)
        dtype = self.pick(*[np.float32] * 5, *[np.float16] * 4, *[np.int32] * (not is_image))
        values = [self.input(self.image_shape() if is_image else self.first_shape(), dtype)]
        views = [self.transpose, self.reshape, self.slice, self.slice, self.split, self.pad]
        views += [self.concat, self.repeat, self.gather, self.triangle, self.cast, self.where]
        cores = [self.reduce, self.matmul, self.attention] * 2
        cores += [self.softmax, self.norm, self.cumulative]
        # With only a few kinds of op in a graph, each meets the others far more often.
        steps = [self.unary, self.binary, self.binary, *self.random.sample(views, 4)]
        steps += self.random.sample(cores, 2) * (1 if is_image else 3)
        steps += [self.conv, self.conv, self.pool, self.conv_transpose, self.resize] * 2 * is_image
        wanted = self.random.randint(3, 6)
        while len(values) < wanted:
            x = values[-1] if self.chance(0.8) else self.random.choice(values)
            values += filter(None, [self.attempt(self.random.choice(steps), x)])
        read = {name for node in self.nodes if node.op_type != "Shape" for name in node.input}
        results = [x.name for x in values[1:] if x.name not in read or self.chance(0.1)]
        return self.model(results)

    def attempt(self, step, x):
        """Leaves no trace of a step that does not apply."""
        lists = (self.nodes, self.inputs, self.made)
        before, initializers = list(map(len, lists)), dict(self.initializers)
        try:
            if result := step(x):
                return result
        except TooLarge:
            pass
        for grown, length in zip(lists, before):
            del grown[length:]
        self.initializers = initializers
        return None

    def model(self, results):
        model = model_of(self.nodes, None, " ".join(results), self.initializers)
        for x in self.inputs:
            dims = [str(n) if isinstance(n, Symbolic) else n for n in x.shape]
            element = helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype))
            model.graph.input.append(helper.make_tensor_value_info(x.name, element, dims))
        return model

    def first_shape(self):
        shape = [
            self.symbols[0],
            *(self.extent() for _ in range(self.pick(0, 1, 1, 2, 2, 2, 3, 3))),
        ]
        while _most(*shape) > LARGEST // 2:
            shape.pop()
        return self.random.sample(shape, len(shape))

    def image_shape(self):
        sides = [n for n in self.symbols if surely(n >= 1)] or EXTENTS
        shape = [self.pick(1, 2, self.symbols[0]), self.random.choice(EXTENTS[:8])]
        shape += [self.random.choice(sides), self.pick(*sides, 3, 8)][: self.pick(1, 2, 2)]
        return shape if _most(*shape) <= LARGEST // 2 and symbols_in(*shape) else self.first_shape()

    # Making values.

    def extent(self):
        return self.random.choice(self.symbols if self.chance(0.45) else EXTENTS)

    def axis(self, x):
        """Most often an open one."""
        open_ones = [axis for axis, n in enumerate(x.shape) if isinstance(n, Symbolic)]
        return self.random.choice(open_ones if open_ones and self.chance(0.6) else range(x.rank))

    def value(self, shape, dtype):
        if _most(*shape) > LARGEST or len(shape) > 5:
            raise TooLarge
        self.made.append(Value(f"v{len(self.made)}", tuple(shape), dtype))
        return self.made[-1]

    def op(self, op_type, inputs, shape, dtype=None, **attributes):
        result = self.value(shape, dtype or inputs[0].dtype)
        names = [x.name if x else "" for x in inputs]
        self.nodes.append(helper.make_node(op_type, names, [result.name], **attributes))
        return result

    def input(self, shape, dtype):
        self.inputs.append(self.value(shape, dtype))
        return self.inputs[-1]

    def constant(self, array, dtype=np.int64):
        result = self.value(np.shape(array), dtype)
        self.initializers[result.name] = np.asarray(array, dtype)
        return result

    def weight(self, shape, dtype):
        if _most(*shape) > LARGEST:
            raise TooLarge
        return self.constant(drawn(shape, dtype, self.generator), dtype)

    def integers(self, *extents):
        """As a tensor, with the open ones read from the shapes of earlier values."""
        if not symbols_in(*extents):
            return self.constant(extents)
        parts = [self.measured(n) if symbols_in(n) else self.constant([n]) for n in extents]
        return self.op("Concat", parts, [len(parts)], axis=0) if parts[1:] else parts[0]

    def measured(self, extent):
        places = [(x, a) for x in self.made for a, n in enumerate(x.shape) if same(n, extent)]
        if places:
            x, axis = self.random.choice(places)
            return self.op("Shape", [x], [1], np.int64, start=axis, end=axis + 1)
        self.input([extent], np.float32)
        return self.measured(extent)

    def positions(self, extent):
        count = self.op("Squeeze", [self.integers(extent)], [])
        return self.op("Range", [self.constant(0), count, self.constant(1)], [extent])

    def along(self, axis, rank, extent):
        """Positions that run along one axis of several."""
        shape = (extent, *[1] * (rank - 1 - axis))
        axes = self.constant(range(1, len(shape)))
        steps = self.positions(extent)
        return self.op("Unsqueeze", [steps, axes], shape) if shape[1:] else steps

    def operand(self, shape, dtype):
        """An earlier value, an input, a weight, the start of a table, or something expanded."""
        shape = tuple(shape)
        fitting = [x for x in self.made if same(x.shape, shape) and x.dtype == dtype]
        if fitting and self.chance(0.3):
            return self.random.choice(fitting)
        axes = [axis for axis, n in enumerate(shape) if isinstance(n, Symbolic)]
        is_named = all(any(same(shape[a], n) for n in self.symbols) for a in axes)
        if is_named and self.chance(0.6):
            return self.input(shape, dtype)
        if not axes:
            return self.weight(shape, dtype)
        if self.chance(0.65):
            spare = self.pick(0, 0, 1, 5)
            table = self.weight(
                [_most(n) + spare * (a in axes) for a, n in enumerate(shape)], dtype
            )
            ends = self.integers(*(shape[a] for a in axes))
            starts = self.constant([0] * len(axes))
            return self.op("Slice", [table, starts, ends, self.constant(axes)], shape)
        if self.chance(0.25):
            fill = numpy_helper.from_array(np.ones(1, dtype))
            return self.op("ConstantOfShape", [self.integers(*shape)], shape, dtype, value=fill)
        small = self.operand([1 if a in axes else n for a, n in enumerate(shape)], dtype)
        return self.op("Expand", [small, self.integers(*shape)], shape)

    def scaled(self, x, terms):
        """Keeps a sum of so many terms near 1."""
        if not x.is_float:
            return x
        return self.op("Mul", [x, self.constant(_most(terms) ** -0.5, x.dtype)], x.shape)

    # Steps. Each gives None if it does not apply.

    def unary(self, x):
        names = ["Neg", "Abs", *["Relu", "Tanh", "Sigmoid", "Erf"] * x.is_float]
        return self.op(self.random.choice(names), [x], x.shape)

    def binary(self, x):
        shape = x.shape
        if self.chance(0.3):
            shape = [self.extent() if _is_one(n) else n for n in (1, *shape)[self.pick(0, 1) :]]
        wanted = self.broadcastable(shape) if same(shape, x.shape) else shape
        inputs = self.random.sample([x, self.operand(wanted, x.dtype)], 2)
        return self.op(self.pick("Add", "Add", "Sub", "Mul", "Max", "Min"), inputs, shape)

    def where(self, x):
        if x.rank and self.chance(0.6):
            axis = self.axis(x)
            steps = self.along(axis, x.rank, x.shape[axis])
            test = self.pick("Less", "Equal", "GreaterOrEqual")
            mask = self.op(test, [steps, self.integers(self.extent())], steps.shape, np.bool_)
        else:
            mask = self.operand(self.broadcastable(x.shape), np.bool_)
        branches = self.random.sample([x, self.operand(self.broadcastable(x.shape), x.dtype)], 2)
        return self.op("Where", [mask, *branches], x.shape, x.dtype)

    def cast(self, x):
        dtype = np.float16 if x.dtype == np.float32 else np.float32
        return self.op(
            "Cast", [x], x.shape, dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        )

    def transpose(self, x, order=None):
        order = order or self.random.sample(range(x.rank), x.rank)
        shape = [x.shape[axis] for axis in order]
        return self.op("Transpose", [x], shape, perm=order) if x.rank > 1 else None

    def reshape(self, x):
        """Deals the extents, and factors of the plain ones, out to new axes."""
        is_even = [not symbols_in(n) and n % 2 == 0 for n in x.shape]
        factors = [f for n, even in zip(x.shape, is_even) for f in ((2, n // 2) if even else (n,))]
        if self.chance(0.3):
            self.random.shuffle(factors)
        cuts = sorted(self.random.choices(range(len(factors) + 1), k=self.random.randint(0, 3)))
        groups = [factors[start:end] for start, end in zip([0, *cuts], [*cuts, len(factors)])]
        shape, parts = list(map(math.prod, groups)), []
        for group in groups:
            parts.append(self.integers(group[0] if group else 1))
            for factor in group[1:]:
                parts[-1] = self.op("Mul", [parts[-1], self.integers(factor)], [1])
        if inferred := all(surely(n >= 1) for n in shape) and self.chance(0.5):
            parts[self.random.randrange(len(parts))] = self.constant([-1])
        target = self.op("Concat", parts, [len(parts)], axis=0)
        return self.op("Reshape", [x, target], shape, allowzero=int(not inferred))

    def slice(self, x):
        if not x.rank:
            return None
        axis, other = self.axis(x), self.extent()
        n, cut = x.shape[axis], self.pick(1, 1, 2, 3)
        *numbers, length = self.pick(
            (cut, _END, 1, greatest(n - cut, 0)),
            (0, -cut, 1, greatest(n - cut, 0)),
            (-cut, _END, 1, least(n, cut)),
            (0, _END, cut + 1, (n + cut) // (cut + 1)),
            (1, _END, 2, n // 2),
            (-1, -_END, -cut, (n + cut - 1) // cut),
            (0, other, 1, least(n, other)),
            (other, _END, 1, greatest(n - other, 0)),
        )
        start, end, step = map(self.integers, numbers)
        inputs = [x, start, end, self.constant([axis]), step]
        shape = _with(x.shape, axis, length)
        return self.op("Slice", inputs, shape) if possible(length) else None

    def split(self, x):
        if not x.rank or not surely(x.shape[axis := self.axis(x)] >= 2):
            return None
        n = x.shape[axis]
        first = self.random.randint(1, max(bounds(n)[0] - 1, 1))
        rest = self.op("Sub", [self.integers(n), self.constant([first])], [1])
        sizes = self.op("Concat", [self.constant([first]), rest], [2], axis=0)
        parts = [self.value(_with(x.shape, axis, size), x.dtype) for size in (first, n - first)]
        names = [part.name for part in parts]
        self.nodes.append(helper.make_node("Split", [x.name, sizes.name], names, axis=axis))
        if self.chance(0.5):
            return self.random.choice(parts)
        return self.op("Concat", [self.unary(parts[1]), parts[0]], x.shape, axis=axis)

    def pad(self, x):
        if not x.rank:
            return None
        axis, mode = self.axis(x), self.pick("constant", "constant", "edge", "reflect", "wrap")
        n, pads = x.shape[axis], [self.pick(0, 1, 2, 3), self.pick(0, 1, 2, self.extent())]
        self.random.shuffle(pads)
        if mode == "constant" and surely(n >= 2) and self.chance(0.2):
            pads[0] = -1
        needed = {
            "constant": [0],
            "edge": [1],
            "wrap": [1, *pads],
            "reflect": [p + 1 for p in pads],
        }
        if not all(surely(n >= length) for length in needed[mode]):
            return None
        fill = self.operand((), x.dtype) if mode == "constant" and self.chance(0.5) else None
        inputs = [x, self.integers(*pads), fill, self.constant([axis])]
        return self.op("Pad", inputs, _with(x.shape, axis, n + sum(pads)), mode=mode)

    def concat(self, x, axis=None):
        if not x.rank:
            return None
        axis, parts = self.axis(x) if axis is None else axis, [x]
        for _ in range(self.pick(1, 1, 2)):
            shape = _with(x.shape, axis, self.pick(x.shape[axis], self.extent(), self.extent()))
            parts.insert(self.random.randint(0, len(parts)), self.operand(shape, x.dtype))
        length = sum(part.shape[axis] for part in parts)
        return self.op("Concat", parts, _with(x.shape, axis, length), axis=axis)

    def repeat(self, x):
        if x.rank and self.chance(0.5):
            repeats = _with([1] * x.rank, self.axis(x), self.pick(2, 3, self.extent()))
            shape = [n * times for n, times in zip(x.shape, repeats)]
            return self.op("Tile", [x, self.integers(*repeats)], shape)
        shape = [self.extent() if _is_one(n) else n for n in (1, *x.shape)]
        return self.op("Expand", [x, self.integers(*shape)], shape)

    def gather(self, x):
        if not x.rank or not surely(x.shape[axis := self.axis(x)] >= 1):
            return None
        n, by_element = x.shape[axis], self.chance(0.3)
        shape = [self.extent() for _ in range(self.pick(0, 1, 1, 2))]
        shape = _with(x.shape, axis, self.extent()) if by_element else shape
        if not by_element and self.chance(0.3):
            indices = self.op("Sub", [self.constant(-1), self.positions(n)], [n])
        else:
            count = self.op("Squeeze", [self.integers(n)], [])
            indices = self.op("Mod", [self.operand(shape, np.int64), count], shape)
        if by_element:
            return self.op("GatherElements", [x, indices], shape, axis=axis)
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return self.op("Gather", [x, indices], shape, axis=axis)

    def triangle(self, x):
        if x.rank < 2 or not x.is_float:
            return None
        diagonal = self.op("Squeeze", [self.integers(self.pick(0, -1, self.extent()))], [])
        return self.op("Trilu", [x, diagonal], x.shape, upper=self.pick(0, 1))

    def resize(self, x):
        if x.rank != 4 or not x.is_float or not all(surely(n >= 1) for n in x.shape):
            return None
        scales = [1, 1, self.pick(1, 2), self.pick(2, 4)]
        inputs = [x, None, self.constant(scales, np.float32)]
        shape = [n * scale for n, scale in zip(x.shape, scales)]
        return self.op("Resize", inputs, shape, mode=self.pick("nearest", "linear"))

    def cumulative(self, x):
        if not x.rank or x.dtype == np.float16:
            return None
        flags = {flag: self.pick(0, 1) for flag in ("exclusive", "reverse")}
        return self.op("CumSum", [x, self.constant(self.axis(x))], x.shape, **flags)

    def reduce(self, x):
        if not x.rank:
            return None
        axes = sorted({self.axis(x) for _ in range(self.pick(1, 1, 2, 3))})
        folds = ["Sum", *["L2"] * x.is_float]
        if all(surely(x.shape[axis] >= 1) for axis in axes):
            folds += ["Max", "Min", *["Mean", "Mean", "LogSumExp"] * x.is_float]
        keeps = self.pick(0, 1)
        shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keeps or a not in axes]
        fold = self.random.choice(folds)
        folded = self.op(f"Reduce{fold}", [x, self.constant(axes)], shape, keepdims=keeps)
        if fold == "Sum":
            folded = self.scaled(folded, math.prod(x.shape[axis] for axis in axes))
        return self.op("Sub", [x, folded], x.shape) if keeps and self.chance(0.4) else folded

    def softmax(self, x):
        if not x.rank or not x.is_float:
            return None
        return self.op(
            self.pick("Softmax", "Softmax", "LogSoftmax"), [x], x.shape, axis=self.axis(x)
        )

    def norm(self, x):
        if not x.rank or not x.is_float or not all(surely(n >= 1) for n in x.shape[1:] or x.shape):
            return None
        if x.rank >= 3 and self.chance(0.3):
            affine = [self.operand(x.shape[1:2], x.dtype) for _ in range(2)]
            return self.op("InstanceNormalization", [x, *affine], x.shape, epsilon=0.25)
        axis = self.random.randrange(x.rank > 1, x.rank)
        affine = [self.operand(x.shape[axis:], x.dtype) for _ in range(self.pick(1, 2))]
        return self.op("LayerNormalization", [x, *affine], x.shape, axis=axis, epsilon=0.25)

    def matmul(self, x):
        if x.rank < 2:
            return None
        (*batch, rows, columns), free = x.shape, self.extent()
        if x.rank == 2 and x.is_float and self.chance(0.3):
            inputs = [x, self.operand((free, columns), x.dtype), self.operand((free,), x.dtype)]
            return self.op("Gemm", inputs, (rows, free), transB=1, alpha=_most(columns) ** -0.5)
        if self.chance(0.7):
            right = self.operand((*self.broadcastable(batch), columns, free), x.dtype)
            return self.scaled(self.op("MatMul", [x, right], (*batch, rows, free)), columns)
        left = self.operand((*self.broadcastable(batch), free, rows), x.dtype)
        return self.scaled(self.op("MatMul", [left, x], (*batch, free, columns)), rows)

    def attention(self, x):
        """`x` gives the queries, and perhaps the newest keys too."""
        if not 2 <= x.rank <= 4 or not x.is_float:
            return None
        (*batch, queries, _), head = x.shape, self.pick(8, 16, 32)
        if not any(same(x.shape[-1], size) for size in (8, 16, 32, 64)):
            weights = self.operand((x.shape[-1], head), x.dtype)
            x = self.scaled(self.op("MatMul", [x, weights], (*batch, queries, head)), x.shape[-1])
        head = x.shape[-1]
        if self.chance(0.3):
            k = self.concat(x, x.rank - 2)
        else:
            k = self.operand((*batch, self.pick(queries, self.extent()), head), x.dtype)
        keys = k.shape[-2]
        turned = self.transpose(k, [*range(x.rank - 2), x.rank - 1, x.rank - 2])
        scores = self.scaled(self.op("MatMul", [x, turned], (*batch, queries, keys)), head)
        if self.chance(0.4):
            steps = [self.positions(keys), self.along(0, 2, queries)]
            seen = self.op("LessOrEqual", steps, (queries, keys), np.bool_)
            fill = self.constant(self.pick(-np.inf, -1e4), x.dtype)
            scores = self.op("Where", [seen, scores, fill], scores.shape, x.dtype)
        elif self.chance(0.4):
            bias = self.operand(self.broadcastable(scores.shape), x.dtype)
            scores = self.op("Add", [scores, bias], scores.shape)
        weights = self.op("Softmax", [scores], scores.shape, axis=-1)
        return self.op("MatMul", [weights, self.operand(k.shape, x.dtype)], x.shape)

    def windows(self, x, is_pool=False):
        """Attributes and the extents that they give, or None if a window might not fit."""
        if not 3 <= x.rank <= 4 or not x.is_float or not all(surely(n >= 1) for n in x.shape[1:]):
            return None
        kernel = [self.pick(1, 2, 3, 3) for _ in x.shape[2:]]
        strides, pads = (
            [self.pick(1, 1, 2) for _ in kernel],
            [self.pick(0, k // 2) for k in kernel * 2],
        )
        dilations = [1 if is_pool else self.pick(1, 1, 1, 2) for _ in kernel]
        spans = [(k - 1) * step + 1 for k, step in zip(kernel, dilations)]
        room = [n + sum(pads[a :: len(kernel)]) - spans[a] for a, n in enumerate(x.shape[2:])]
        if not all(surely(n >= 0) for n in room):
            return None
        attributes = {
            "kernel_shape": kernel,
            "strides": strides,
            "pads": pads,
            "dilations": dilations,
        }
        return attributes, [n // stride + 1 for n, stride in zip(room, strides)]

    def conv(self, x):
        if not (slides := self.windows(x)) or symbols_in(channels := x.shape[1]):
            return None
        (attributes, extents), group = slides, self.pick(1, 1, channels, math.gcd(channels, 2))
        filters = group * self.random.choice(EXTENTS if group == 1 else (1, 2))
        w = self.operand((filters, channels // group, *attributes["kernel_shape"]), x.dtype)
        inputs = [x, w, *[self.operand((filters,), x.dtype)] * self.pick(0, 1)]
        result = self.op("Conv", inputs, (x.shape[0], filters, *extents), group=group, **attributes)
        return self.scaled(result, math.prod(w.shape[1:]))

    def conv_transpose(self, x):
        if not self.windows(x) or symbols_in(channels := x.shape[1]):
            return None
        kernel, strides = ([self.pick(1, 2, top) for _ in x.shape[2:]] for top in (3, 2))
        w = self.operand((channels, self.random.choice(EXTENTS[:7]), *kernel), x.dtype)
        extents = [(n - 1) * s + k for n, s, k in zip(x.shape[2:], strides, kernel)]
        shape = (x.shape[0], w.shape[1], *extents)
        return self.scaled(self.op("ConvTranspose", [x, w], shape, strides=strides), channels)

    def pool(self, x):
        if not (slides := self.windows(x, is_pool=True)):
            return None
        (attributes, extents), kind = slides, self.pick("MaxPool", "AveragePool")
        if self.chance(0.25):
            return self.op(f"Global{kind}", [x], (*x.shape[:2], *[1] * len(extents)))
        if kind == "AveragePool":
            attributes["count_include_pad"] = self.pick(0, 1)
        return self.op(kind, [x], (*x.shape[:2], *extents), **attributes)


def same(a, b):
    """Of two extents, or two shapes."""
    return repr(tuple(a) if isinstance(a, list) else a) == repr(
        tuple(b) if isinstance(b, list) else b
    )


def possible(length):
    return bounds(length)[1] > 0


def drawn(shape, dtype, generator):
    """Floats have a mean that is not 0, so that a sum which misses terms is far off."""
    if np.issubdtype(dtype, np.floating):
        return np.asarray(generator.uniform(-1, 1.5, shape), dtype)
    low, high = {np.bool_: (0, 2), np.int32: (-3, 5), np.int64: (-999, 999)}[dtype]
    return np.asarray(generator.integers(low, high, shape), dtype)
