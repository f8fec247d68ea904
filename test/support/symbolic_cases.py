"""The op table's cases, with a symbol in the place of every extent that can have one."""

from dataclasses import dataclass, replace

import numpy as np
from support.graphs import graph, main_graph
from support.symbolic import settled, symbol, values_for

import rocfuse
from rocfuse.checking.compare import compare
from rocfuse.checking.reference.evaluator import expect
from rocfuse.checking.selftest.data import Data
from rocfuse.checking.selftest.op_cases import Case, cases_of
from rocfuse.checking.selftest.verdict import run_regardless
from rocfuse.dialects.symbols import symbols_of
from rocfuse.dialects.table import TABLE
from rocfuse.dialects.verifier import verify
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DType, TensorType

_END = 2**63 - 1


def _with_symbolic_operands(name):
    """Here 5, 6 and 7 stand for symbols, also in the lists and attributes that are made of them."""
    d = Data(DType.F32, 0)

    def case(*arrays, lists=lambda *_: [], attributes=lambda *_: {}):
        def make(extent):
            symbols = [extent(n) for n in (5, 6, 7)]
            return Case(name, (*arrays, *lists(*symbols)), attributes(*symbols))

        return Template(make, (5, 6, 7), carries=True)

    def integers(*shape):
        return TensorType(shape, DType.I32)

    match name:
        case "hip.slice":
            for bounds in (
                lambda a, b, c: [[a], [a + b]],
                lambda a, b, c: [[-a], [_END], [0], [2]],
                lambda a, b, c: [[a], [c - b], [0], [-1]],
            ):
                yield case(d(7, 3), lists=bounds)
            yield case(d(40, 8), lists=lambda a, b, c: [[0, 0], [a, b]])
        case "hip.pad":
            yield case(d(7, 3), lists=lambda a, b, c: [[a, 0, b - 6, 1]])
            for mode in ("edge", "reflect", "wrap"):
                yield case(
                    d(2, 7),
                    lists=lambda a, b, c: [[0, a, 0, b]],
                    attributes=lambda *_, mode=mode: {"mode": mode},
                )
        case "hip.tile":
            yield case(d(7, 3), lists=lambda a, b, c: [[a, b]])
        case "hip.expand":
            yield case(
                d(7, 1),
                lists=lambda a, b, c: [[a, c, b]],
                attributes=lambda a, b, c: {"result": d.typed(a, c, b)},
            )
        case "tensor.reshape":
            for shape in (lambda a, b, c: (c * b, 2, a * 2), lambda a, b, c: (2, a * b * c, 2, 1)):
                yield case(d(5, 6, 4, 7), attributes=lambda *n, shape=shape: {"shape": shape(*n)})
        case "rocfuse.extents":
            yield case(
                attributes=lambda a, b, c: {"values": (a, 3, b * c - 9), "result": integers(3)}
            )
        case "rocfuse.iota":
            yield case(
                attributes=lambda a, b, c: {"start": b, "step": c - 3, "result": integers(a)}
            )
        case "rocfuse.store":
            yield case(
                d(5, 7, 8),
                np.zeros((5, 1, 1), np.int64),
                attributes=lambda a, b, c: {"axis": 1, "extent": c},
            )
        case "rocfuse.attention":
            causal = {"scale": 0.3, "causal": True, "zero_hidden_rows": True}
            qkv = d(5, 2, 6, 8), d(5, 2, 7, 8), d(5, 2, 7, 8)
            yield case(*qkv, attributes=lambda a, b, c: {**causal, "diagonal": c - b})


@dataclass(frozen=True)
class Template:
    make: object
    """From a function that gives what stands for an extent, to a Case."""
    open: tuple[int, ...]
    """The extents that become symbols."""
    carries: bool = False
    """Whether the graph has a further input, so that each symbol is an extent of some input."""

    def arrays(self, extents):
        """Repeating the case's own elements keeps them awkward."""
        arrays = (
            self.make(lambda n: n).arrays + [np.zeros(n, bool) for n in self.open] * self.carries
        )
        shapes = (tuple(extents.get(n, n) for n in array.shape) for array in arrays)
        return list(zip(arrays, shapes))

    def module(self, *extents):
        extents = dict(zip(self.open, extents))
        case = self.make(lambda n: extents.get(n, n))
        types = (TensorType(shape, DType.of(x.dtype)) for x, shape in self.arrays(extents))
        module = graph(lambda b, *arguments: case.build(b, iter(arguments)), *types)
        verify(module)
        return module

    def symbolic_module(self):
        has_fixed_box = self.make(lambda n: n).op.endswith("_slice")
        return settled(self.module, *(symbol(f"n{n}", n, n * has_fixed_box) for n in self.open))


def _opened(case):
    """Equal extents get one symbol, if the op takes that."""

    def make(extent):
        result = case.attributes.get("result")
        if result is None or case.op == "hip.expand":
            return case
        result = TensorType(tuple(map(extent, result.shape)), result.dtype)
        return replace(case, attributes={**case.attributes, "result": result})

    template = Template(make, ())
    for n in sorted({n for array in case.arrays for n in array.shape if n > 1}):
        wider = replace(template, open=(*template.open, n))
        try:
            module = wider.symbolic_module()
        except (rocfuse.Error, ir.MLIRError):
            continue
        if len(symbols_of(module.operation)) == len(wider.open):
            template = wider
    return template


def templates_of(name, dtype=DType.F32):
    row = TABLE[name]
    dtype = next(t for t in (dtype, DType.I32, DType.I1, DType.I8, DType.I64) if t in row.dtypes)
    if row.inputs and not row.is_reshape and name != "rocfuse.store":
        chosen = (case for case in cases_of(name) if case.dtype is dtype)
        yield from (template for template in map(_opened, chosen) if template.open)
    yield from _with_symbolic_operands(name)


def faults_of(template, arch):
    """One Program against the reference, on graphs that are built anew with plain extents."""
    module = template.symbolic_module()
    program = rocfuse.compile(module, arch=arch)
    for values in values_for(symbols_of(module.operation), seed=0):
        extents = {n: values[f"n{n}"] for n in template.open}
        inputs = [np.resize(array, shape) for array, shape in template.arrays(extents)]
        static = template.module(*extents.values())
        outputs = run_regardless(program, inputs)
        for output, expected in zip(outputs, expect(main_graph(static), inputs), strict=True):
            if mismatch := compare(output, expected):
                yield f"{template.make(lambda n: n)} at {values} on {arch}: {mismatch}"
