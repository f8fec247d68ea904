"""Seeded random graphs, and the properties that every one of them must have.

To try other seeds than the suite's: `cd test && python -m support.random_graphs FIRST LAST`.
"""

import math
import random
import sys

import numpy as np
from support.graphs import ARCHITECTURES, graph, main_graph

import rocfuse
from rocfuse import mlir
from rocfuse.checking.check import check, first_failure
from rocfuse.checking.compare import compare
from rocfuse.checking.inputs import random_array
from rocfuse.checking.reference.evaluator import expect
from rocfuse.checking.selftest.op_cases import strided_slice
from rocfuse.checking.selftest.verdict import run_regardless
from rocfuse.dialects import constants, table
from rocfuse.dialects.definition import Kind
from rocfuse.mlir import ir
from rocfuse.types.datatypes import FLOATS, INTEGERS, DType, TensorType

EXTENTS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 32, 33)
LARGEST = 6000
DTYPES = [DType.F16, DType.F32] * 4 + [DType.BF16] * 2
DTYPES += [DType.F64, DType.I1, DType.I8, DType.I32, DType.I64, DType.UI8, DType.UI16]
COMMON_OPS = ["hip.add", "hip.sub", "hip.mul", "hip.max", "hip.neg"]
POINTWISE_ATTRIBUTES = {
    "hip.mod": {"fmod": (0, 1)},
    "hip.gelu": {"approximate": ("none", "tanh")},
    "hip.pow": {"exponent": (2.0, 3.0, -1.0, 0.5)},
}
FIRST_ORDERED_SEED = 10**6
"""From here on, graphs have scans, sorts and searches too."""


def random_graph(seed):
    """A module, and inputs for it."""
    grower = Grower(seed)
    return graph(grower.grow), grower.inputs


class Chooser:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.generator = np.random.default_rng(seed)

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def broadcastable(self, shape):
        if self.chance(0.5):
            return shape
        shape = [n if self.chance(0.6) else 1 for n in shape]
        return shape[self.random.randint(0, len(shape)) :]


class Grower(Chooser):
    """Adds ops to values chosen at random, favouring the newest so that chains form."""

    def __init__(self, seed):
        super().__init__(seed)
        self.inputs, self.values = [], []
        self.has_ordered_ops = seed >= FIRST_ORDERED_SEED

    def grow(self, b):
        self.b = b
        self.values.append(self.argument(self.first_shape(), self.random.choice(DTYPES)))
        steps = [self.pointwise] * 12 + [self.cast, self.transpose, self.reshape] * 2
        steps += [self.slice, self.pad, self.concat, self.insert, self.repeat, self.gather]
        steps += [self.matmul, self.conv, self.pool, self.reduce, self.reduce, self.norm]
        if self.chance(0.7):
            # With only a few kinds of op in a graph, each meets the others far more often.
            views = [self.transpose, self.reshape, self.slice, self.pad, self.concat, self.insert]
            cores = [self.matmul, self.conv, self.pool, self.reduce, self.norm, self.gather]
            steps = [self.pointwise, self.pointwise, self.reshape, self.random.choice(cores)]
            steps += [steps[-1], *self.random.sample([*views, self.repeat], 3)]
        if self.has_ordered_ops:
            steps += [self.ordered] * (len(steps) // 3)
        wanted = self.random.randint(4, 16)
        while len(self.values) < wanted:
            x = self.values[-1] if self.chance(0.7) else self.random.choice(self.values)
            result = self.random.choice(steps)(x, mlir.type_of(x))
            if result is not None and result != x and mlir.type_of(result).typical.size <= LARGEST:
                self.values.append(result)
        ends = [x for x in self.values if not list(x.uses)]
        return ends + self.random.sample(self.values, self.random.randint(0 if ends else 1, 2))

    def first_shape(self):
        shape = self.random.choices(EXTENTS, k=self.random.randint(1, 4))
        while math.prod(shape) > LARGEST // 2:
            shape[shape.index(max(shape))] //= 2
        return shape

    def argument(self, shape, dtype):
        tensor = TensorType(tuple(shape), dtype)
        self.inputs.append(random_array(tensor, self.generator))
        block = ir.InsertionPoint.current.block
        return block.add_argument(mlir.tensor_type(tensor), ir.Location.unknown())

    def operand(self, shape, dtype):
        """An earlier value if one fits, or else a new input or constant."""
        fitting = [x for x in self.values if mlir.type_of(x).shape == tuple(shape)]
        if fitting and self.chance(0.6):
            return self.b.cast(self.random.choice(fitting), dtype)
        if self.chance(0.7):
            return self.argument(shape, dtype)
        if self.chance(0.3):
            return constants.create(np.full(shape, self.random.choice((0, 1, 2)), dtype.numpy))
        return constants.create(random_array(TensorType(tuple(shape), dtype), self.generator))

    def floats(self, x, t):
        return x if t.dtype in FLOATS else self.b.cast(x, self.random.choice(DTYPES[:10]))

    def pointwise(self, x, t):
        legal = [
            name
            for name, row in table.TABLE.items()
            if row.kind == Kind.POINTWISE
            and t.dtype in row.dtypes
            and name not in ("hip.cast", "rocfuse.bit_cast", "rocfuse.formula", "rocfuse.in_range")
            and name not in ("rocfuse.random", "rocfuse.precise", "rocfuse.sub_byte_cast")
            and name != "rocfuse.fma"
        ]
        name = self.random.choice(COMMON_OPS if self.chance(0.5) else legal)
        inputs = [x]
        if name == "hip.bias_gelu":
            inputs.append(self.operand(t.shape[-1:], t.dtype))
        elif len(table.TABLE[name].inputs) > 1:
            shape = t.shape if name == "hip.swiglu" else self.broadcastable(t.shape)
            inputs.append(self.operand(shape, t.dtype))
            if name not in ("hip.prelu", "hip.fast_gelu"):
                self.random.shuffle(inputs)
        if name == "hip.where":
            inputs.insert(0, self.operand(self.broadcastable(t.shape), DType.I1))
        choices = POINTWISE_ATTRIBUTES.get(name, {})
        return self.b.op(name, *inputs, **{k: self.random.choice(v) for k, v in choices.items()})

    def cast(self, x, t):
        return self.b.cast(x, self.random.choice(DTYPES))

    def transpose(self, x, t):
        return self.b.transpose(x, self.random.sample(range(t.rank), t.rank))

    def reshape(self, x, t):
        shape, left = [], t.size
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([n for n in range(1, left + 1) if left % n == 0]))
            left //= shape[-1]
        return self.b.reshape(x, [*shape, left])

    def box(self, shape):
        strides = [self.random.choice((1, 1, 2, 3)) for _ in shape]
        offsets = [self.random.randrange(n) // 2 for n in shape]
        most = [len(range(start, n, step)) for start, n, step in zip(offsets, shape, strides)]
        return offsets, tuple(self.random.randint((n + 1) // 2, n) for n in most), strides

    def slice(self, x, t):
        if t.rank == 0:
            return None
        if self.chance(0.4):
            return strided_slice("tensor.extract_slice", [x], *self.box(t.shape))
        axis = self.random.randrange(t.rank)
        first, last = sorted(self.random.randrange(t.shape[axis]) for _ in range(2))
        if self.chance(0.3):
            return self.b.slice(x, axis, last, -(2**31), -self.random.randint(1, 2))
        return self.b.slice(x, axis, first, last + 1, self.random.randint(1, 2))

    def insert(self, x, t):
        if t.rank == 0:
            return None
        offsets, sizes, strides = self.box(t.shape)
        part = self.operand(sizes, t.dtype)
        return strided_slice("tensor.insert_slice", [part, x], offsets, sizes, strides)

    def pad(self, x, t):
        mode = self.random.choice(("constant", "constant", "edge", "reflect", "wrap"))
        pads = self.b.integers(self.random.choices((0, 0, 1, 2), k=2 * t.rank))
        fill = self.operand((), t.dtype) if mode == "constant" and self.chance(0.5) else None
        return self.b.op("hip.pad", x, pads, fill, mode=mode)

    def concat(self, x, t):
        if t.rank == 0:
            return None
        axis, parts = self.random.randrange(t.rank), [x]
        for _ in range(self.random.randint(1, 2)):
            shape = list(t.shape)
            shape[axis] = self.random.choice((t.shape[axis], 1, 3, 8))
            parts.insert(self.random.randint(0, len(parts)), self.operand(shape, t.dtype))
        return self.b.concat(parts, axis)

    def repeat(self, x, t):
        if self.chance(0.5):
            repeats = self.random.choices((1, 1, 2, 3), k=t.rank)
            return self.b.op("hip.tile", x, self.b.integers(repeats))
        shape = [self.random.choice(EXTENTS[:6]) if n == 1 else n for n in (1, *t.shape)]
        return self.b.expand(x, shape) if t.rank < 4 else None

    def gather(self, x, t):
        if not 1 <= t.rank <= 4:
            return None
        axis, elements = self.random.randrange(t.rank), self.chance(0.4)
        shape = (
            t.shape if elements else self.random.choices(EXTENTS[:6], k=self.random.randint(0, 2))
        )
        drawn = self.operand(shape, self.random.choice((DType.I32, DType.I64)))
        indices = self.b.op(
            "hip.mod", drawn, self.b.scalar(t.shape[axis], mlir.type_of(drawn).dtype)
        )
        return self.b.op("hip.gather_elements" if elements else "hip.gather", x, indices, axis=axis)

    def matmul(self, x, t):
        if t.rank < 2 or t.dtype.is_bool:
            return None
        flags = {"transA": int(self.chance(0.25)), "transB": int(self.chance(0.25))}
        free = self.random.choice(EXTENTS)
        if self.chance(0.7):
            matrix = (t.shape[-1 - flags["transA"]], free)[:: -1 if flags["transB"] else 1]
            inputs = [x, self.operand((*self.broadcastable(t.shape[:-2]), *matrix), t.dtype)]
        else:
            matrix = (free, t.shape[flags["transB"] - 2])[:: -1 if flags["transA"] else 1]
            inputs = [self.operand((*self.broadcastable(t.shape[:-2]), *matrix), t.dtype), x]
        if t.rank == 2 and t.dtype in FLOATS and self.chance(0.4):
            return self.b.op("hip.gemm", *inputs, self.operand((1,), t.dtype), alpha=0.5, **flags)
        return self.b.op("hip.matmul", *inputs, **flags)

    def slides(self, t):
        kernel = tuple(self.random.randint(1, min(n, 3)) for n in t.shape[2:])
        fits_dilated = [2 * k - 1 <= n for k, n in zip(kernel, t.shape[2:])]
        return {
            "kernel_shape": kernel,
            "strides": tuple(self.random.randint(1, 2) for _ in kernel),
            "pads": tuple(self.random.randint(0, k // 2) for k in kernel * 2),
            "dilations": tuple(1 + (fits and self.chance(0.2)) for fits in fits_dilated),
        }

    def conv(self, x, t):
        if not 3 <= t.rank <= 5:
            return None
        x, slides, channels = self.floats(x, t), self.slides(t), t.shape[1]
        dtype = mlir.type_of(x).dtype
        group = self.random.choice(
            [1, 1] + [n for n in range(1, channels + 1) if channels % n == 0]
        )
        filters = group * self.random.choice(EXTENTS if group == 1 else (1, 2))
        w = self.operand((filters, channels // group, *slides["kernel_shape"]), dtype)
        bias = self.operand((filters,), dtype) if self.chance(0.5) else None
        return self.b.op("hip.conv", x, w, bias, group=group, **slides)

    def pool(self, x, t):
        if not 3 <= t.rank <= 5:
            return None
        x, mode = self.floats(x, t), self.random.randint(0, 1)
        if self.chance(0.3):
            return self.b.op("hip.global_pool", x, mode=mode)
        flags = {flag: self.random.randint(0, 1) for flag in ("ceil_mode", "count_include_pad")}
        return self.b.op("hip.pool", x, pool_mode=mode, storage_order=0, **flags, **self.slides(t))

    def reduce(self, x, t):
        if t.rank == 0 or t.dtype.is_bool:
            return None
        keepdims = self.random.randint(0, 1)
        axes = self.random.sample(range(t.rank), min(t.rank, self.random.randint(1, 2)))
        if self.chance(0.15):
            return self.b.op("rocfuse.argmax", x, axis=axes[0], keepdims=keepdims)
        fold = self.random.choice(["sum", "sum", "max", "min", "mean"] + ["l2"] * t.dtype.is_float)
        folded = self.b.op(f"hip.reduce_{fold}", x, self.b.integers(axes), keepdims=keepdims)
        if keepdims and t.dtype not in INTEGERS and self.chance(0.5):
            self.values.append(folded)
            return self.b.op("hip.sub", x, folded)
        return folded

    def ordered(self, x, t):
        if t.rank == 0 or t.dtype.is_bool:
            return None
        axis = self.random.randrange(t.rank)
        if self.chance(0.4):
            starts = (
                self.operand(self.broadcastable(t.shape), DType.I1) if self.chance(0.3) else None
            )
            return self.b.op("rocfuse.scan", x, starts, axis=axis, kind=self.pick("sum", "max"))
        count = self.pick(-1, self.random.randint(1, t.shape[axis]))
        attributes = {"axis": axis, "count": count, "results": 2}
        values, places = table.build("rocfuse.sort", self.b.context, [x], **attributes)
        self.values.append(self.pick(values, places))
        return self.b.op("rocfuse.search", values, x, axis=axis) if self.chance(0.3) else values

    def norm(self, x, t):
        if t.rank == 0:
            return None
        x, axis = self.floats(x, t), self.random.randrange(t.rank)
        dtype = mlir.type_of(x).dtype
        kind = self.random.choice(("softmax", "softmax", "layer", "rms"))
        if kind == "softmax":
            return self.b.op("rocfuse.softmax", x, axis=self.random.choice((axis, -1)))
        scale = self.operand(t.shape[axis:], dtype)
        if kind == "rms":
            return self.b.op("hip.rms_norm", x, scale, axis=axis, epsilon=1e-3, stash_type=1)
        return self.b.op("hip.layer_norm", x, scale, self.operand(t.shape[axis:], dtype), axis=axis)


def bits(array):
    """With every NaN alike: no compiler promises which one an op gives."""
    if DType.of(array.dtype).is_float:
        array = np.where(np.isnan(array), np.array(np.nan, array.dtype), array)
    return array.tobytes()


def faults_of(seed, fusions=("none", "chains", "graph")):
    """What is wrong with the compiled forms of one graph."""
    arch, results = ARCHITECTURES[seed % len(ARCHITECTURES)], {}
    module, inputs = random_graph(seed)
    expected = expect(main_graph(module), inputs)
    for fusion in fusions:
        results[fusion] = run_regardless(rocfuse.compile(module, arch=arch, fusion=fusion), inputs)
        for n, (output, unfused) in enumerate(zip(results[fusion], results["none"])):
            where = f"seed {seed} on {arch}, fusion={fusion}, output {n}"
            if mismatch := compare(output, expected[n]):
                yield f"{where}: {mismatch}"
            elif bits(output) != bits(unfused):
                yield f"{where}: the bits differ from those without fusion"
    if failed := first_failure(check(rocfuse.compile(module, arch, fusion, "fast"), inputs)):
        yield f"seed {seed} on {arch}, numerics=fast: {failed.failure}"


def print_faults(faults_of):
    """For the range of seeds that the command line gives."""
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        try:
            print("\n".join(faults_of(seed)) or f"seed {seed} passes", flush=True)
        except Exception as error:
            print(f"seed {seed}: {error!r}", flush=True)


if __name__ == "__main__":
    print_faults(faults_of)
