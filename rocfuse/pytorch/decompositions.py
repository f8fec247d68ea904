"""The operators that are traced as simpler ones, all of which have rules.

It is a list, and not PyTorch's core set, because an operator whose parts could not be compiled
would be slower in pieces than whole.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from rocfuse.pytorch import encoder_layers, recurrences

_aten = torch.ops.aten

_ACTIVATIONS = """
    _prelu_kernel celu elu glu hardshrink hardsigmoid hardswish log_sigmoid_forward logit mish
    softplus softshrink threshold
"""
_ARITHMETIC = """
    addcdiv addcmul addmv addr aminmax count_nonzero deg2rad frac heaviside isneginf isposinf lerp
    linalg_cross logaddexp logsumexp nan_to_num nansum rad2deg sinc xlogy _weight_norm_interface
"""
_LAYOUT = """
    channel_shuffle eye im2col index_fill linspace pixel_shuffle pixel_unshuffle roll
    diag_embed diagonal_backward trace
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d
"""
_NORMS = """
    _fused_rms_norm _native_batch_norm_legit _native_batch_norm_legit_functional cudnn_batch_norm
"""
_LOSSES = """
    binary_cross_entropy_with_logits huber_loss mse_loss nll_loss_forward smooth_l1_loss
"""
_GRADIENTS = """
    _log_softmax_backward_data _softmax_backward_data elu_backward gelu_backward
    hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward mse_loss_backward
    native_batch_norm_backward native_dropout_backward native_group_norm_backward
    native_layer_norm_backward select_backward sigmoid_backward silu_backward slice_backward
    softplus_backward tanh_backward threshold_backward nll_loss_backward embedding_dense_backward
    cudnn_batch_norm_backward miopen_batch_norm_backward
    _unsafe_masked_index _unsafe_masked_index_put_accumulate
"""
_ON_LISTS = "add sub mul div neg sqrt reciprocal pow lerp maximum addcmul addcdiv"
"""Optimisers apply these to all their tensors at once."""


def _miopen_batch_norm(x: Tensor, *arguments: Any) -> Any:
    y, *statistics = _aten.native_batch_norm(x, *arguments)
    weight, *_, is_training, _momentum, _epsilon = arguments
    return y, *(statistics if is_training else [weight.new_zeros(0), weight.new_zeros(0)])


def _for_each(name: str, *arguments: Any, **keywords: Any) -> list[Tensor]:
    count = next(len(x) for x in arguments if isinstance(x, list | tuple))
    calls = zip(*(x if isinstance(x, list | tuple) else [x] * count for x in arguments))
    if name in ("addcmul", "addcdiv"):  # they take their factor only by its name
        calls_by_name = ((call[:3], dict(zip(["value"], call[3:]))) for call in calls)
        return [getattr(torch, name)(*x, **factor, **keywords) for x, factor in calls_by_name]
    function = torch.clamp_min if name == "maximum" else getattr(torch, name)
    return [function(*call, **keywords) for call in calls]


def _on_lists() -> dict[Any, Callable[..., Any]]:
    forms = "default", "List", "Scalar", "ScalarList", "ScalarAndTensor"
    packets = {name: getattr(_aten, f"_foreach_{name}") for name in _ON_LISTS.split()}
    return {
        getattr(packet, form): partial(_for_each, name)
        for name, packet in packets.items()
        for form in packet.overloads()
        if form in forms or (form == "Tensor" and name in ("add", "mul", "div"))
    }


def decompositions() -> dict[Any, Callable[..., Any]]:
    names = " ".join([_ACTIVATIONS, _ARITHMETIC, _LAYOUT, _NORMS, _LOSSES, _GRADIENTS]).split()
    table: dict[Any, Callable[..., Any]] = get_decompositions([getattr(_aten, n) for n in names])
    return table | {
        **recurrences.DECOMPOSITIONS,
        **_on_lists(),
        _aten.miopen_batch_norm.default: _miopen_batch_norm,
        _aten._native_multi_head_attention.default: encoder_layers.multi_head_attention,
        _aten._transformer_encoder_layer_fwd.default: encoder_layers.encoder_layer,
    }
