"""Seeded random graphs with symbolic extents, and the properties that they must have.

To try other seeds than the suite's: `cd test && python -m support.symbolic_graphs FIRST LAST`.
"""

import math

import numpy as np
from support.graphs import ARCHITECTURES, graph, main_graph
from support.random_graphs import EXTENTS, LARGEST, Grower, bits, print_faults
from support.symbolic import pinned, settled, symbol, values_for

import rocfuse
from rocfuse import mlir
from rocfuse.checking.compare import compare
from rocfuse.checking.inputs import random_array
from rocfuse.checking.reference.evaluator import data_arguments, expect
from rocfuse.checking.selftest.verdict import run_regardless
from rocfuse.dialects import table
from rocfuse.dialects.definition import Kind
from rocfuse.dialects.symbols import symbols_of
from rocfuse.mlir import ir
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.symbolic import Symbolic, symbols_in, typical

_END = 2**63 - 1


def symbolic_graph(seed):
    typicals = Grower(seed).random.choices((2, 3, 5, 8, 12, 16, 17), k=2)
    symbols = (symbol(name, n) for name, n in zip("mn", typicals))
    return settled(lambda *extents: graph(SymbolicGrower(seed, extents).grow), *symbols)


class SymbolicGrower(Grower):
    def __init__(self, seed, symbols):
        super().__init__(seed)
        self.symbols = list(symbols)

    def first_shape(self):
        shape = [*self.symbols, *self.random.choices(EXTENTS[:9], k=self.random.randint(0, 2))]
        while typical(math.prod(shape)) > LARGEST // 2:
            shape.pop()
        return self.random.sample(shape, len(shape))

    def extent(self):
        return self.random.choice([*self.symbols, *EXTENTS[:3]])

    def argument(self, shape, dtype):
        tensor = mlir.tensor_type(TensorType(tuple(shape), dtype))
        return ir.InsertionPoint.current.block.add_argument(tensor, ir.Location.unknown())

    def operand(self, shape, dtype):
        if not symbols_in(*shape):
            return super().operand(shape, dtype)
        b, fitting = self.b, [x for x in self.values if mlir.type_of(x).shape == tuple(shape)]
        if fitting and self.chance(0.6):
            return b.cast(self.random.choice(fitting), dtype)
        if self.chance(0.8):
            return self.argument(shape, dtype)
        if self.chance(0.5):
            return b.expand(b.scalar(self.extent(), dtype), shape)
        return b.expand(b.cast(b.iota(shape[-1], self.extent() - 2), dtype), shape)

    def reshape(self, x, t):
        """Deals the extents, and factors of the plain ones, out to new axes."""
        factors = [f for n in t.shape for f in ((2, n // 2) if n % 2 == 0 else (n,))]
        if self.chance(0.3):
            self.random.shuffle(factors)
        cuts = sorted(self.random.choices(range(len(factors) + 1), k=self.random.randint(0, 3)))
        parts = zip([0, *cuts], [*cuts, len(factors)])
        return self.b.reshape(x, [math.prod(factors[start:end]) for start, end in parts])

    def slice(self, x, t):
        if t.rank == 0:
            return None
        axis = self.random.randrange(t.rank)
        n, other = t.shape[axis], self.extent()
        choices = [(1, _END, 1), (0, -1, 1), (0, _END, 2), (-1, -_END, -1), (n // 2, n, 1)]
        choices += [(0, other, 1), (other, _END, 1), (-1, _END, 1), (-2, 0, -2)]
        result = self.b.slice(x, axis, *self.random.choice(choices))
        return result if mlir.type_of(result).typical.size else None

    def insert(self, x, t):
        return None if t.symbols else super().insert(x, t)

    def pad(self, x, t):
        if t.rank == 0 or self.chance(0.6):
            return super().pad(x, t)
        pads = [0] * 2 * t.rank
        pads[self.random.randrange(len(pads))] = self.extent()
        return self.b.op("hip.pad", x, self.b.integers(pads))

    def repeat(self, x, t):
        if t.rank >= 4 or self.chance(0.5):
            return super().repeat(x, t)
        return self.b.expand(x, [self.extent() if n == 1 else n for n in (1, *t.shape)])

    def slides(self, t):
        return super().slides(t.typical)

    def conv(self, x, t):
        return None if t.rank > 1 and isinstance(t.shape[1], Symbolic) else super().conv(x, t)


def _sums(module):
    """Whether the graph has sums, whose order is the config's and so follows the extents."""
    rows = (table.TABLE.get(op.name) for op in mlir.ops_in(mlir.body_of(main_graph(module))))
    return any(row and row.kind in (Kind.REDUCTION, Kind.CONTRACTION) for row in rows)


def faults_of(seed, fusions=("graph", "none")):
    """Each Program runs at several values. At one of them it also meets the static Program."""
    arch, module = ARCHITECTURES[seed % len(ARCHITECTURES)], symbolic_graph(seed)
    programs = {fusion: rocfuse.compile(module, arch=arch, fusion=fusion) for fusion in fusions}
    *others, last = values_for(symbols_of(module.operation), seed)
    generator = np.random.default_rng(seed)
    for values in (*others, last):
        static = pinned(module, values)
        types = map(mlir.type_of, data_arguments(main_graph(static)))
        inputs = [random_array(tensor, generator) for tensor in types]
        results = {name: run_regardless(x, inputs) for name, x in programs.items()}
        if values is last:
            results["pinned"] = run_regardless(rocfuse.compile(static, arch=arch), inputs)
        for n, expected in enumerate(expect(main_graph(static), inputs)):
            for name, outputs in results.items():
                where = f"seed {seed} on {arch} at {values}, {name}, output {n}"
                is_exact = name != "pinned" or not _sums(module)
                if mismatch := compare(outputs[n], expected):
                    yield f"{where}: {mismatch}"
                elif is_exact and bits(outputs[n]) != bits(results[fusions[0]][n]):
                    yield f"{where}: the bits differ from those of fusion={fusions[0]}"


if __name__ == "__main__":
    print_faults(faults_of)
