"""The hidden input through which a run's seed reaches the random ops."""

from collections.abc import Mapping

from rocfuse.types.datatypes import DType, TensorType

SEED = "rocfuse.seed"
SEED_TYPE = TensorType((), DType.I64)


def without_seed(inputs: Mapping[str, TensorType]) -> dict[str, TensorType]:
    """The inputs that a caller gives."""
    return {name: tensor for name, tensor in inputs.items() if name != SEED}
