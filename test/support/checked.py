"""Compiling a Python-built graph and checking every launch on the simulator."""

import rocfuse
from rocfuse.checking.check import check
from rocfuse.checking.inputs import random_inputs
from rocfuse.checking.selftest.graphs import conv, relu
from rocfuse.checking.simulator.program import simulate
from rocfuse.dialects import dispatch
from rocfuse.lowering.codegen import pool
from rocfuse.lowering.codegen.jobs import Job
from rocfuse.mlir import ir
from rocfuse.passes.fuse import Fuse

__all__ = ["assembly", "checked", "conv", "counters", "only_kernel", "relu", "with_config"]


def checked(module, arch="gfx942", **options):
    program = rocfuse.compile(module, arch=arch, **options)
    results = check(program)
    failures = [result.failure for result in results if not result.passed]
    assert results and not failures, failures
    return program


def with_config(module, config, arch):
    """`module`, fused into one kernel that carries `config`."""
    Fuse(arch).run(module)
    [kernel] = dispatch.kernels_in(module.operation)
    kernel.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(config, module.context)
    return module


def only_kernel(program):
    [kernel] = program.manifest.kernels.values()
    return kernel


def counters(program):
    """The simulator's counts for each launch, on random inputs."""
    weights = {name: program.weight(name) for name in program.manifest.types("weight")}
    arrays = dict(random_inputs(program.inputs, 0)) | weights
    found = []
    simulate(program.manifest, arrays, lambda launch, args, counts: found.append(counts), True)
    return found


def assembly(program, kernel=None):
    source = (kernel or only_kernel(program)).source
    [compiled] = pool.run_jobs([Job(source, program.manifest.arch, assembly=True)])
    return compiled.binary.decode()
