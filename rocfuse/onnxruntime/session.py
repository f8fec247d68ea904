"""A stand-in for onnxruntime's `InferenceSession`."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from rocfuse.driver.compiler import compile
from rocfuse.driver.options import Options
from rocfuse.frontends.model import Model, open_onnx
from rocfuse.frontends.onnx.loading import TensorReader, load_model
from rocfuse.onnxruntime.cpu import PROVIDER, Cpu
from rocfuse.onnxruntime.graph import Graph
from rocfuse.onnxruntime.input_types import lacks_types
from rocfuse.onnxruntime.interface import Interface, ModelMetadata, NodeArg, described
from rocfuse.onnxruntime.planning import Planner
from rocfuse.onnxruntime.steps import OnCpu, Step, TypedWhenRun
from rocfuse.runtime.arguments import listed
from rocfuse.runtime.gpu import devices
from rocfuse.support.errors import Error

_PROVIDERS = ("RocfuseExecutionProvider", PROVIDER)


class InferenceSession:
    """Compiles what it can of a model, and leaves the rest to onnxruntime's CPU provider.

    `providers` and `provider_options` are accepted and not used, since applications name the CPU
    there for want of a better choice. `arch` and `device` default to the GPU that is present.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: object = None,
        provider_options: object = None,
        *,
        arch: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        numerics: str = "exact",
        **keywords: Any,
    ) -> None:
        arch = Options.of(arch or devices.arch_for(device), dtype=dtype, numerics=numerics).arch
        if device != "sim":
            devices.check_architecture(devices.open_driver(devices.driver_name(arch, device)), arch)
        self._cpu = cpu = Cpu(sess_options, keywords)
        source = _opened(path_or_bytes)
        try:
            model = load_model(source)
            self._interface = Interface(model)
        except Error as problem:
            raise Error(problem.message, source.name) from None
        build = partial(compile, arch=arch, dtype=dtype, numerics=numerics)
        self._planner = planner = Planner(build, device, TensorReader(source), cpu)
        self._step: Step
        if cpu.has_other_weights(model):
            self._step, graph = OnCpu(cpu.whole(path_or_bytes)), Graph(model)
            reason = "the session's options bring initializers, which only onnxruntime can read"
            planner.report(dict.fromkeys(map(graph.label, range(len(graph.nodes))), reason))
            return
        if sess_options is not None and sess_options.optimized_model_filepath:
            cpu.whole(path_or_bytes)  # the application may load that file later
        as_declared = None if lacks_types(model) else planner.plan(model, source)
        self._step = TypedWhenRun(model, planner.plan, as_declared)

    @property
    def cpu_nodes(self) -> list[str]:
        """The nodes that are left to onnxruntime. A run that shows new types may add some."""
        return list(self._planner.cpu_nodes)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        outputs = self._interface.outputs
        if unknown := [name for name in output_names or () if name not in outputs]:
            raise InvalidArgument(f"unknown output {listed(unknown)}, not in {listed(outputs)}")
        results = self._step.run(self._interface.checked(input_feed), run_options)
        return [results[name] for name in output_names or outputs]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        results = self.run(output_names, input_dict_ort_values, run_options)
        return list(map(onnxruntime.OrtValue.ortvalue_from_numpy, results))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        def work() -> None:
            try:
                results, failure = self.run(output_names, input_feed, run_options), ""
            except Exception as problem:  # the callback is the only place to report it
                results, failure = [], str(problem)
            callback(results, user_data, failure)

        threading.Thread(target=work).start()

    def io_binding(self) -> None:
        raise Error("there is no io_binding; use run, or rocfuse.compile for GPU tensors")

    def get_inputs(self) -> list[NodeArg]:
        return described(self._interface.required.values())

    def get_outputs(self) -> list[NodeArg]:
        return list(self._interface.described_outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return described(self._interface.overridable.values())

    def get_modelmeta(self) -> ModelMetadata:
        return self._interface.metadata()

    def get_session_options(self) -> Any:
        return self._cpu.options or onnxruntime.SessionOptions()

    def get_providers(self) -> list[str]:
        return list(_PROVIDERS)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in _PROVIDERS}

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        """As in the constructor, they are not used."""

    def enable_fallback(self) -> None:
        """A failure of the GPU is always raised."""

    disable_fallback = enable_fallback


def _opened(source: object) -> Model:
    if isinstance(source, bytes):
        return Model(source, "<model>", is_onnx=True)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a model must be a path or bytes, not {type(source).__name__}")
    if (path := Path(os.fsdecode(source))).suffix.lower() == ".ort":
        raise Error("rocfuse cannot read the ORT format; give the ONNX file", str(path))
    return open_onnx(path)
