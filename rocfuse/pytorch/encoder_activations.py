"""The encoder layer's fast path takes any `nn.GELU` for the exact one, so the layer is asked."""

from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import tls

from rocfuse.pytorch.encoder_layers import encoder_layer

_USE_GELU, _UP_WEIGHT = 7, 14


def restore_activations(module: fx.GraphModule) -> None:
    """Changes a graph that Dynamo is compiling, and guards it on what it reads of the layers."""
    for node in module.graph.nodes:
        is_layer = node.target is torch._transformer_encoder_layer_fwd
        if is_layer and node.args[_USE_GELU] and _has_tanh_gelu(node.args[_UP_WEIGHT]):
            node.target = encoder_layer
            node.update_kwarg("approximate", "tanh")
            module.recompile()


def _has_tanh_gelu(weight: fx.Node) -> bool:
    """The layer lies on the path by which Dynamo reached its weight."""
    source: Any = getattr(weight, "_dynamo_source", None)
    while (source := getattr(source, "base", None)) is not None:
        if isinstance(layer := _value(source), nn.TransformerEncoderLayer):
            activation = AttrSource(source, "activation")
            install_guard(activation.make_guard(GuardBuilder.TYPE_MATCH))
            if not isinstance(layer.activation, nn.GELU):
                return False
            approximate = AttrSource(activation, "approximate")
            install_guard(approximate.make_guard(GuardBuilder.EQUALS_MATCH))
            return layer.activation.approximate == "tanh"
    return False


def _value(source: Any) -> Any:
    frame = tls.current_tx.output
    scope = {"L": frame.local_scope, "G": frame.global_scope}
    return source.get_value(scope, dict(_get_closure_vars()), {})
