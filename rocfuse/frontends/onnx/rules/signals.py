"""Fourier transforms and mel filters. ONNX defines its windows as functions of other ops."""

import math

import numpy as np

from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.frontends.onnx.node import Node, Rule, Rules, in_f32
from rocfuse.frontends.vocabulary.folding import MOST_ELEMENTS
from rocfuse.frontends.vocabulary.fourier import FORWARD, INVERSE, fitted, is_own_mirror, transform
from rocfuse.frontends.vocabulary.operations import (
    axis_of,
    gather,
    positions,
    reshape,
    run,
    transpose,
    unsqueeze,
    where,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, constant
from rocfuse.types.datatypes import DType


def _require_parts(x: Tensor) -> None:
    is_signal = x.rank >= 2 and x.shape[-1] in (1, 2)
    require(is_signal, f"needs a last axis of 1 for real numbers or 2 for complex ones: {x.type}")


def _spectrum(node: Node, signal: Tensor) -> Tensor:
    n = signal.shape[1]
    return transform(signal, FORWARD, n // 2 + 1 if node["onesided"] else n)


def _real_inverse(spectrum: Tensor, n: int) -> Tensor:
    """Each bin that has a mirror image stands for it too, and their imaginary parts cancel."""
    half = fitted(spectrum, n // 2 + 1)
    counts = where(is_own_mirror(positions(half, 1), n), half.like(1), 2)
    return transform(fitted(half * counts, n), INVERSE, n, parts=1) / n


def _dft(node: Node) -> Tensor:
    x = node.x
    _require_parts(x)
    axis = axis_of(x, node.extent(2) if node.has(2) else node.get("axis", -2))
    require(axis < x.rank - 1, "cannot transform the axis of real and imaginary parts")
    is_to_real = node["inverse"] and node["onesided"]
    usual = 2 * (x.shape[axis] - 1) if is_to_real else x.shape[axis]
    n = node.extent(1) if node.has(1) else usual
    require(n >= 1, "needs a length of at least 1")
    order = [*(a for a in range(x.rank - 1) if a != axis), axis, x.rank - 1]
    *batch, samples, parts = (x.shape[a] for a in order)
    signal = reshape(transpose(x, order), (math.prod(batch), samples, parts))
    if is_to_real:
        y = _real_inverse(signal, n)
    elif node["inverse"]:
        y = transform(fitted(signal, n), INVERSE, n) / n
    else:
        y = _spectrum(node, fitted(signal, n))
    return transpose(reshape(y, (*batch, *y.shape[1:])), np.argsort(order).tolist())


def _stft(node: Node) -> Tensor:
    # PyTorch leaves out the last axis of a real signal, and onnxruntime accepts that.
    x, window = unsqueeze(node.x, 2) if node.x.rank == 2 else node.x, node.optional(2)
    require(x.rank == 3, f"needs a batch of signals, not {x.type}")
    _require_parts(x)
    (batch, samples, parts), step = x.shape, node.extent(1)
    require(step >= 1, "needs a frame_step of at least 1")
    length = node.extent(3) if node.has(3) else samples if window is None else window.size
    require(length >= 1, "needs a frame_length of at least 1")
    require(length <= samples, f"has frames of {length} samples in a signal of {samples}")
    count = (samples - length) // step + 1
    frames = gather(x, unsqueeze(run(count, 0, step), 1) + run(length, 0, 1), 1)
    if window is not None:
        require_equal([length], window.shape, f"needs a window of {length}, not {window.type}")
        frames *= unsqueeze(window, 1)
    spectra = _spectrum(node, reshape(frames, (batch * count, length, parts)))
    return reshape(spectra, (batch, count, *spectra.shape[1:]))


def _mel_weight_matrix(node: Node) -> Tensor:
    """Triangles whose corners are whole bins, evenly spaced on the mel scale."""
    bands, length, rate, lowest, highest = (node.scalar(number) for number in range(5))
    bins = length // 2 + 1
    require(min(bands, length, rate) >= 1, "needs positive counts and a positive sample_rate")
    require(bands * bins <= MOST_ELEMENTS, f"gives more than {MOST_ELEMENTS} weights")
    require(0 <= lowest <= highest <= rate / 2, "needs edges from 0 to half of the sample_rate")
    ends = np.log1p(np.array([lowest, highest], np.float64) / 700)
    hertz = 700 * np.expm1(np.linspace(ends[0], ends[1], bands + 2, endpoint=False))
    corners, at = (length + 1) * hertz // rate, np.arange(bins)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    widths = np.maximum(np.where(at < peak, peak - left, right - peak), 1)
    weights = np.maximum(widths - np.abs(at - peak), 0) / widths
    return constant(weights, node.dtype("output_datatype", DType.F32))


_FLAG = (0, 1)

RULES: Rules = {
    "DFT": Rule(in_f32(_dft), {"inverse": _FLAG, "onesided": _FLAG}),
    "STFT": Rule(in_f32(_stft), {"onesided": _FLAG}),
    "MelWeightMatrix": _mel_weight_matrix,
}
