"""The random ops. An element's counter is its row-major offset in the node's result."""

from collections.abc import Callable

from rocfuse.dialects.ops import random
from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.onnx.node import Node, Rules
from rocfuse.frontends.vocabulary.operations import cast, reduce, reshape, run, unsqueeze, widened
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, listed
from rocfuse.types.datatypes import DType, TensorType


def _drawn(node: Node, distribution: str, tensor: TensorType, **parameters: float) -> Tensor:
    key, stream = node.draws.source(node.get("seed"), node.output_names)
    counters = reshape(run(tensor.size, 0, 1), tensor.shape)
    return apply(
        random.NAME, key, stream, counters, result=tensor, distribution=distribution, **parameters
    )


def _uniform(node: Node, tensor: TensorType) -> Tensor:
    return _drawn(node, "uniform", tensor, location=node["low"], scale=node["high"] - node["low"])


def _normal(node: Node, tensor: TensorType) -> Tensor:
    return _drawn(node, "normal", tensor, location=node["mean"], scale=node["scale"])


Distribution = Callable[[Node, TensorType], Tensor]


def _of_shape(distribution: Distribution) -> Callable[[Node], Tensor]:
    def convert(node: Node) -> Tensor:
        shape = tuple(node["shape"])
        require(min(shape, default=0) >= 0, f"needs the impossible shape {listed(shape)}")
        return distribution(node, TensorType(shape, node.dtype("dtype", DType.F32)))

    return convert


def _like(distribution: Distribution) -> Callable[[Node], Tensor]:
    return lambda node: distribution(
        node, TensorType(node.x.shape, node.dtype("dtype", node.x.dtype))
    )


def _bernoulli(node: Node) -> Tensor:
    """In f64, so that even a tiny probability is met."""
    chance = _drawn(node, "uniform", TensorType(node.x.shape, DType.F64))
    return cast(chance < cast(node.x, DType.F64), node.dtype("dtype", node.x.dtype))


def _multinomial(node: Node) -> Tensor:
    """The class whose logit is largest once Gumbel noise is added.

    Unlike a search in the running sum of a softmax, that involves no target's own rounding.
    """
    logits, samples, dtype = widened(node.x), node["sample_size"], node.dtype("dtype", DType.I32)
    require(logits.rank == 2, f"needs a matrix, not {node.x.type}")
    require(samples >= 1, "needs a sample_size of at least 1")
    require(dtype in (DType.I32, DType.I64), f"gives i32 or i64, not {dtype}")
    batch, classes = logits.shape
    require(classes >= 1, "has no class to choose")
    noise = _drawn(node, "gumbel", TensorType((batch, samples, classes), logits.dtype))
    # The noise would be lost in rounding beside large logits.
    logits -= reduce("max", logits, [1])
    return cast(apply("rocfuse.argmax", unsqueeze(logits, 1) + noise, axis=2, keepdims=0), dtype)


RULES: Rules = {
    "RandomUniform": _of_shape(_uniform),
    "RandomUniformLike": _like(_uniform),
    "RandomNormal": _of_shape(_normal),
    "RandomNormalLike": _like(_normal),
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
}
