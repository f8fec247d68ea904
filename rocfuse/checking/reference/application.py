"""One op as plain data, and what the reference makes of it. Needs no MLIR."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rocfuse.checking.compare import Expectation
from rocfuse.checking.reference import bounds
from rocfuse.checking.reference.rule import ReferenceNode
from rocfuse.checking.reference.rules import RULES
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType, TensorType

if TYPE_CHECKING:
    from rocfuse.dialects.definition import Op


@dataclass(frozen=True)
class Application:
    name: str
    kind: str
    """The value of its row's `Kind`."""
    input_names: tuple[str, ...]
    attributes: Mapping[str, Any]
    results: tuple[TensorType, ...]
    precision: DType

    @staticmethod
    def of(op: "Op") -> "Application":
        kind, results = op.kind.value, tuple(op.result_types)
        precision = (op.result if kind in ("pointwise", "source") else op.types[0]).dtype.widened
        return Application(op.name, kind, op.definition.inputs, op.attributes, results, precision)

    def expect(self, inputs: bounds.Inputs, fast: bool) -> list[Expectation]:
        if not any(result.size for result in self.results):
            return [Expectation.exactly(np.empty(x.shape, x.dtype.numpy)) for x in self.results]
        names, rule = self.input_names, RULES[self.name]
        inputs = [*inputs, *[None] * (len(names) - len(inputs))]
        node = ReferenceNode(self.attributes, self.results, self.precision, fast)
        if self.kind == "pointwise":
            [result] = bounds.apply_pointwise(rule, node, inputs)
            return [result.moved(lambda x: np.broadcast_to(x, node.result.shape))]
        if self.kind == "source":
            results = [Expectation.exactly(np.asarray(rule.compute(node)))]
        elif self.kind == "view":
            indices = names.index("indices") if "indices" in names else None
            results = bounds.apply_view(rule, node, inputs, indices)
        else:
            results = bounds.apply_to_balls(rule, node, inputs)
        for result, declared in zip(results, self.results):
            if result.value.shape != declared.shape:
                found = TensorType.of(result.value)
                raise Error(f"the reference gives {found} for a '{self.name}' of {declared}")
        return results
