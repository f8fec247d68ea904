"""The entry point of `torch.compile(model, backend="rocfuse")`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.utils._pytree import tree_leaves

from rocfuse.pytorch import attention, composites, interpolation, recurrences
from rocfuse.pytorch.decompositions import decompositions
from rocfuse.pytorch.encoder_layers import restore_activations
from rocfuse.pytorch.graphs import CompiledGraph
from rocfuse.pytorch.mutations import updated_arguments
from rocfuse.pytorch.options import Options

log = logging.getLogger("rocfuse.torch")


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Takes a graph from Dynamo. AOTAutograd makes it functional, and derives its gradient."""
    chosen = Options.of(options or {})
    if mode is not None:
        log.warning("rocfuse has no modes, and ignores mode=%r", mode)
    if chosen.device_kinds == ("cuda",) and not _uses_gpu(module, example_inputs):
        log.warning(
            "rocfuse leaves a graph to PyTorch: none of its tensors is on a GPU. "
            'With options={"device": "sim"}, CPU tensors run on the simulator.'
        )
        return module.forward

    def for_inference(graph: fx.GraphModule, _: Sequence[Any]) -> CompiledGraph:
        constant = _unchanged_state() if chosen.freeze else ()
        return CompiledGraph(graph, chosen, constant, updated_arguments(graph.graph))

    def for_training(graph: fx.GraphModule, _: Sequence[Any]) -> CompiledGraph:
        return CompiledGraph(graph, chosen, (), {})

    trace = aot_autograd(
        inference_compiler=for_inference, fw_compiler=for_training, decompositions=decompositions()
    )
    restore_activations(module)
    with (
        attention.kept_whole(),
        recurrences.kept_whole(),
        composites.checked_one_hot(),
        interpolation.copying_kept_sizes(),
    ):
        return trace(module, example_inputs)


def _uses_gpu(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    values = tree_leaves([inputs, [node.meta.get("example_value") for node in module.graph.nodes]])
    return any(isinstance(x, torch.Tensor) and x.is_cuda for x in values)


def _unchanged_state() -> list[int]:
    """Which arguments of the graph being traced are parameters or buffers that it only reads."""
    context = TracingContext.try_get()
    if context is None or (facts := context.fw_metadata) is None:
        return []
    return [n for n in facts.static_input_indices if not facts.input_info[n].mutates_data]
