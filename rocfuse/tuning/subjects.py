"""A Program's kernels as subjects of tuning, each with the shapes that it is tried at."""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

from rocfuse.dialects.symbols import substitute_in, symbols_of
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.families.registry import default_config
from rocfuse.mlir import ir
from rocfuse.runtime.format.manifest import Kernel, Manifest
from rocfuse.runtime.shapes.planner import spelled
from rocfuse.storage.records import TunedKernel, kernel_digest
from rocfuse.storage.scopes import Scope
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import architecture
from rocfuse.tuning import source
from rocfuse.tuning.candidates import Sample, Subject
from rocfuse.tuning.shapes import Shapes
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.values import Values


def subjects_of(manifest: Manifest) -> list[Subject]:
    """List each distinct kernel that a run can pick, unless the user wrote its config.

    Those that typical shapes launch come first.
    """
    notes = manifest.explanation.get("kernels", {})
    launches = Counter(launch.kernel for launch in manifest.launches)
    variants = [form.kernel for form in manifest.template.launches()] if manifest.template else []
    found = (
        _subject(manifest, manifest.kernels[name], notes.get(name, {}), launches[name])
        for name in dict.fromkeys([*launches, *variants])
    )
    return list({subject.kernel.digest: subject for subject in found if subject}.values())


def shapes_of(function: ir.Operation, graph: KernelGraph, scope: str) -> Shapes:
    others = list(graph.argument_types)
    if (product := graph.product) is not None and product.scores:
        others.append(TensorType((product.batch, product.m, product.k), DType.F32))
    return Shapes(Scope.parse(scope), symbols_of(function), graph.result_types, others)


def _subject(
    manifest: Manifest, kernel: Kernel, note: Mapping[str, Any], launches: int
) -> Subject | None:
    if note.get("config_origin") == "given":
        return None
    numerics = manifest.explanation.get("options", {}).get("numerics", "exact")
    plain_abi, scope = bool(note.get("plain_abi")), note.get("tuning_scope", "")
    with source.parsed(kernel.source) as function:
        if function.attributes["sym_name"].value != kernel.name:
            return None  # it finishes another kernel's work
        graph = KernelGraph.of(function)
        digest = kernel_digest(graph.signature(), numerics, plain_abi, scope)
        default = str(default_config(graph, architecture(manifest.arch), plain_abi))
        if not scope and symbols_of(function):
            raise Error(f"kernel '{kernel.name}' has no tuning_scope; compile the model again")
        shapes = shapes_of(function, graph, scope) if scope else None
    if (timed := shapes.timed() if shapes else {}) is None:
        if shapes and shapes.is_picked():
            why = "runs pick it only for tensors too large to check"
            warnings.warn(f"kernel '{kernel.name}' is not tuned: {why}", stacklevel=1)
        return None
    checks = [_sample(kernel, values)[0] for values in shapes.checked(timed)] if shapes else []
    sample, summary = _sample(kernel, timed)
    return Subject(
        kernel.name,
        kernel.kind,
        launches,
        TunedKernel(digest, numerics, plain_abi, summary, kernel.source, scope),
        default,
        (*checks, sample),
        shapes is not None and shapes.is_large(timed),
    )


def _sample(kernel: Kernel, values: Values) -> tuple[Sample, str]:
    """Return the sample and its summary."""
    with source.parsed(kernel.source) as function:
        substitute_in(function, values)
        graph = KernelGraph.of(function)
        summary = source.summary_of(graph) + (f" at {spelled(values)}" if values else "")
        return Sample(values, source.listing_of(graph), _input_scale(graph)), summary


def _input_scale(graph: KernelGraph) -> float:
    is_plain_product = graph.product is not None and graph.product.scores is None
    return float(max(graph.product.k, 1) ** -0.25) if graph.product and is_plain_product else 1.0
