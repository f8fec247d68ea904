"""Running models on onnxruntime's CPU provider, with the options that the user gave."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime

from rocfuse.support.errors import Error

PROVIDER = "CPUExecutionProvider"
_changing_options = threading.Lock()


class Cpu:
    def __init__(self, options: Any, keywords: Mapping[str, Any]) -> None:
        self.options, self._keywords = options, keywords

    def whole(self, source: object) -> Any:
        """A session for the user's own file or bytes."""
        with _changing_options:
            return onnxruntime.InferenceSession(source, self.options, [PROVIDER], **self._keywords)

    def part(self, model: onnx.ModelProto) -> Any:
        """A session for a model that is not the user's, and so must not be saved as theirs."""
        if model.ByteSize() >= 2**31:
            raise Error("a part that is left to onnxruntime has over 2 GiB of weights")
        contents, options = model.SerializeToString(), self.options or onnxruntime.SessionOptions()
        with _changing_options:
            path, options.optimized_model_filepath = options.optimized_model_filepath, ""
            try:
                return onnxruntime.InferenceSession(contents, options, [PROVIDER], **self._keywords)
            finally:
                options.optimized_model_filepath = path

    def has_other_weights(self, model: onnx.ModelProto) -> bool:
        """Whether the options replace initializers. They cannot be asked, so they are tried."""
        if self.options is None or not model.graph.initializer:
            return False
        names = list(dict.fromkeys(x.name for x in model.graph.initializer))
        marks = [onnx.numpy_helper.from_array(np.zeros((0, 7), np.int8), name) for name in names]
        outputs = [onnx.ValueInfoProto(name=name) for name in names]
        graph = onnx.helper.make_graph([], "probe", [], outputs, marks)
        opsets = [onnx.helper.make_opsetid("", 13)]
        try:
            probe = self.part(onnx.helper.make_model(graph, ir_version=7, opset_imports=opsets))
            return any(x.shape != (0, 7) for x in probe.run(None, {}))
        except Exception:  # onnxruntime's errors have no base class of their own
            return True
