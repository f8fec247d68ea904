"""rocfuse's kernel for a case."""

import math
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
from workloads.layers import Ours, window

import rocfuse
from loops.cases import (
    BLOCK_SIZE,
    HEAD_SIZE,
    Attention,
    Case,
    Convolution,
    Gemm,
    Packed,
    is_quantized,
)
from rocfuse import mlir
from rocfuse.checking.selftest.graphs import graph, relu, tensor
from rocfuse.dialects import constants, dispatch, perf_config
from rocfuse.dialects.ops.contractions import QUANTIZED_CONV, QUANTIZED_MATMUL
from rocfuse.lowering.codegen import pool
from rocfuse.lowering.codegen.jobs import Job
from rocfuse.lowering.tile.tiling import units_for
from rocfuse.mlir import ir
from rocfuse.runtime.format.manifest import Kernel, Manifest
from rocfuse.targets.architectures import architecture
from rocfuse.types.datatypes import DType


@dataclass(frozen=True)
class Built:
    manifest: Manifest

    @property
    def kernel(self) -> Kernel:
        """A second launch only adds partial results."""
        return self.manifest.kernels[self.manifest.launches[0].kernel]

    @property
    def config(self) -> Any:
        return perf_config.parse(self.kernel.perf_config)

    @property
    def slice_products(self) -> int:
        config, target = self.config, architecture(self.manifest.arch)
        if isinstance(config, perf_config.PackedVectorConfig):
            return target.wave_size * config.rows * config.stages * BLOCK_SIZE
        if isinstance(config, perf_config.DirectConfig):
            unit = units_for(DType.F16, target)[0]
            return config.m * config.n * config.stages * BLOCK_SIZE * unit.k // unit.b_slots
        is_attention = self.kernel.kind == "attention"
        depth = HEAD_SIZE + (config.columns or HEAD_SIZE) if is_attention else config.k
        return math.prod((config.m, config.n, depth)) // config.waves

    @property
    def slice_weights(self) -> float:
        """The weights that a slice has for each lane of a wave."""
        rows = getattr(self.config, "m", 1)
        return self.slice_products / rows / architecture(self.manifest.arch).wave_size

    def assembly(self) -> str:
        [reply] = pool.run_jobs([Job(self.kernel.source, self.manifest.arch, assembly=True)])
        if isinstance(reply, rocfuse.Error):
            raise reply
        return reply.binary.decode()


def build(case: Case, arch: str, config: str | None = None) -> Built:
    """`config` is a whole perf config, or `key=value` pairs that change the default one."""
    if config and ":" not in config:
        config = _changed(build(case, arch).config, config)
    inputs = (f"{'x'.join(map(str, shape))}x{case.dtype}" for shape in _input_shapes(case))
    module = graph(partial(_body, case, config), *inputs)
    return Built(rocfuse.compile(module, arch=arch).manifest)


def _changed(default: Any, pairs: str) -> str:
    given = perf_config.parse(default.own_prefix + pairs)
    keys = {pair.partition("=")[0].strip() for pair in pairs.split(",")}
    names = (entry.name for entry in fields(given) if entry.metadata["key"] in keys)
    return str(replace(default, **{name: getattr(given, name) for name in names}))


def _input_shapes(case: Case) -> list[tuple[int, ...]]:
    match case:
        case Gemm(m, n, k, right):
            return [(m, k), *{"weight": [], "nt": [(n, k)], "nn": [(k, n)]}[right]]
        case Packed(m, _, k):
            return [(m, k)]
        case Convolution(batch, side, channels):
            return [(batch, side, side, channels)]
        case Attention(heads, length):
            return [(1, heads, length, HEAD_SIZE)] * 3


def _requantized(builder: Any, sums: ir.Value) -> ir.Value:
    per_filter = (mlir.type_of(sums).shape[1], 1, 1)
    bias = constants.create(np.zeros(per_filter, np.int32), "bias")
    scale = constants.create(np.ones(per_filter, np.float32), "scale")
    total = builder.cast(builder.op("hip.add", sums, bias), DType.F32)
    return builder.cast(builder.op("hip.round", builder.op("hip.mul", total, scale)), DType.I8)


def _body(case: Case, config: str | None, builder: Any, *inputs: ir.Value) -> ir.Value:
    layers = Ours(builder)

    def weight(name: str, *shape: int) -> ir.Value:
        return constants.create(np.zeros(shape, tensor(case.dtype).dtype.numpy), name)

    def configured(result: ir.Value) -> ir.Value:
        if config:
            result.owner.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(config)
        return result

    match case:
        case Packed(n=n, k=k):
            w, scales = (
                constants.create(np.zeros((n, k // 2), np.uint8), "w"),
                weight("s", n, k // BLOCK_SIZE),
            )
            sizes = {"K": k, "N": n, "bits": 4, "block_size": BLOCK_SIZE}
            return configured(builder.op("hip.matmul_nbits", *inputs, w, scales, **sizes))
        case Gemm(n=n, k=k, right=right) if is_quantized(case):
            operands = [*inputs, weight("w", k, n)] if right == "weight" else inputs
            return configured(builder.op(QUANTIZED_MATMUL, *operands, transB=int(right == "nt")))
        case Convolution(channels=channels, filters=filters, stride=stride) if is_quantized(case):
            x = layers.enter(*inputs)
            w = constants.create(np.zeros((filters, channels, 3, 3), np.int8), "w")
            padding = builder.scalar(3, mlir.type_of(x).dtype)
            sums = builder.op(QUANTIZED_CONV, x, w, padding, group=1, **window(3, stride, 1))
            return layers.leave(_requantized(builder, configured(sums)))
        case Gemm(n=n, k=k, right="weight"):
            return configured(layers.matmul(*inputs, weight("w", k, n)))
        case Gemm(right=right):
            return configured(layers.matmul(*inputs, transposed=right == "nt"))
        case Convolution(channels=channels, filters=filters, stride=stride):
            w, bias = weight("w", filters, 3, 3, channels), weight("bias", filters)
            y = configured(layers.conv(layers.enter(*inputs), w, bias, 3, stride, 1))
            return layers.leave(relu(builder, y))
        case Attention(causal=causal):
            scale = HEAD_SIZE**-0.5
            return configured(builder.op("rocfuse.attention", *inputs, scale=scale, causal=causal))
