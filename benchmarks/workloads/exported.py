"""A model that rocfuse reads from ONNX, beside the PyTorch module that it was exported from.

The machine with the GPU needs no model files. The module's small tensors go beside the Program,
and there its matrices get seeded values that are bound to both sides.
"""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

import rocfuse
from workloads.workload import Contest, random_weight


class Exported(ABC):
    name: str
    group: str
    precision = "float16"

    @abstractmethod
    def inputs(self) -> dict[str, Any]:
        """Arrays, by their names in the ONNX file."""

    @abstractmethod
    def original(self) -> tuple[Any, Any]:
        """The module with the values that were exported, and JSON data from which to rebuild it."""

    @abstractmethod
    def rebuilt(self, config: Any) -> Any:
        """The module, with any values."""

    @abstractmethod
    def call(self, module: Any, *inputs: Any) -> Any: ...

    def seed(self, torch: Any, matrix: Any) -> None:
        matrix.copy_(random_weight(torch, matrix.shape))

    def import_peer(self) -> None:
        import transformers
        from networks.hugging_face import keep_attention_fused

        keep_attention_fused()
        # The first model imports most of what all need.
        transformers.BertModel  # noqa: B018

    def prepare(self, arch: str, folder: Path, models: Path | None, note: str = "") -> None:
        if models is None:
            raise SystemExit(f"{self.name} needs --models, the folder of export_models.py")
        shapes = {name: array.shape for name, array in self.inputs().items()}
        program = rocfuse.compile(models / f"{self.name}.onnx", arch, shapes=shapes, dtype="f16")
        program.save(folder / f"{self.name}{note}.rocfuse", weights=False)
        if not note:
            self._save_tensors(program.contents().parameters, folder)

    def _save_tensors(self, ours: Any, folder: Path) -> None:
        module, config = self.original()
        theirs = {name: x.detach().numpy() for name, x in module.named_parameters()}
        sources = {name: found for name, x in ours.items() if (found := _matrix_of(x, theirs))}
        seeded = {source for source, _ in sources.values()}
        np.savez_compressed(
            folder / f"{self.name}-tensors.npz",
            description=json.dumps({"config": config, "sources": sources}),
            **{f"ours/{name}": x for name, x in ours.items() if name not in sources},
            **{f"theirs/{name}": x for name, x in theirs.items() if name not in seeded},
        )

    def contest(self, torch: Any, folder: Path) -> Contest:
        kept = np.load(folder / f"{self.name}-tensors.npz")
        description = json.loads(str(kept["description"]))
        with torch.device("cuda"):
            module = self.rebuilt(description["config"]).eval()
        seeded = set()
        for name, parameter in module.named_parameters():
            if f"theirs/{name}" in kept:
                parameter.copy_(torch.from_numpy(kept[f"theirs/{name}"]))
            else:
                self.seed(torch, parameter)
                seeded.add(parameter)
        inputs = [torch.from_numpy(x).cuda() for x in self.inputs().values()]

        def function(*tensors: Any) -> Any:
            return self.call(module, *tensors)

        def floats_as(dtype: Any) -> list[Any]:
            return [x.to(dtype) if x.is_floating_point() else x for x in inputs]

        module.double()
        hooks = [
            layer.register_forward_hook(_keep_the_signal)
            for layer in module.modules()
            if hasattr(layer, "kernel_size") and getattr(layer, "weight", None) in seeded
        ]
        with torch.backends.cudnn.flags(enabled=False):
            function(*floats_as(torch.float64))
            for hook in hooks:
                hook.remove()
            truth = function(*floats_as(torch.float64))

        weights = {name[5:]: kept[name] for name in kept if name.startswith("ours/")}
        for name, (source, is_transposed) in description["sources"].items():
            matrix = module.get_parameter(source).detach().float()
            weights[name] = (matrix.T if is_transposed else matrix).contiguous().cpu().numpy()

        # The Program takes and gives what the file says. The peers are spared its casts from and
        # to f32, and get their images and filters channels-last.
        for parameter in module.half().parameters():
            parameter.data = _channels_last(parameter.data)
        arguments = [_channels_last(x) for x in floats_as(torch.float16)]
        return Contest(inputs, weights, function, arguments, truth, self.precision)


def _keep_the_signal(convolution: Any, _: Any, result: Any) -> Any:
    """Scales a convolution's filters to give results near 1/2, as a folded batch norm would.

    Otherwise the input would fade, and a fault in an early layer would not show in the result.
    With larger results, a random network magnifies its rounding errors from layer to layer.
    """
    bias = 0 if convolution.bias is None else convolution.bias.view(-1, *[1] * (result.ndim - 2))
    scale = (result - bias).square().mean().rsqrt() / 2
    convolution.weight *= scale
    return (result - bias) * scale + bias


def _channels_last(x: Any) -> Any:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 3 else x


def _matrix_of(array: Any, candidates: dict[str, Any]) -> tuple[str, bool] | None:
    """The module's matrix that the exporter wrote as `array`, and whether it transposed it."""
    for name, candidate in candidates.items() if array.ndim >= 2 else ():
        for is_transposed, form in enumerate((candidate, candidate.T)):
            is_likely = form.shape == array.shape and form.flat[0] == array.flat[0]
            if is_likely and np.array_equal(form, array):
                return name, bool(is_transposed)
    return None
