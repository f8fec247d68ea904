"""What `torch.compile(..., options=...)` may say."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from rocfuse.runtime.arguments import listed
from rocfuse.runtime.gpu.devices import arch_of, open_driver
from rocfuse.runtime.gpu.driver import Driver
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import architecture

_CHOICES: dict[str, tuple[object, ...]] = {
    "device": (None, "sim"),
    "fusion": ("graph", "chains", "none", "persistent"),
    "numerics": ("exact", "fast"),
    "dtype": (None, "f16", "bf16"),
    "freeze": (False, True),
    "compile_only": (False, True),
}


@dataclass(frozen=True)
class Options:
    """The options that docs/guide/pytorch.md describes."""

    device: str | None = None
    arch: str | None = None
    fusion: str = "graph"
    numerics: str = "exact"
    dtype: str | None = None
    freeze: bool = False
    compile_only: bool = False

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Options":
        known = [field.name for field in fields(Options)]
        if unknown := [name for name in given if name not in known]:
            raise Error(f"unknown option {listed(unknown)}; the options are {listed(known)}")
        for name, value in given.items():
            if name in _CHOICES and value not in (choices := _CHOICES[name]):
                raise Error(f"option {name!r} is {value!r}, not one of {listed(choices, 100)}")
        options = Options(**given)
        if options.arch is None:
            return options
        try:
            return replace(options, arch=architecture(options.arch).name)
        except Error as problem:
            raise Error(f"option 'arch' is {options.arch!r}: {problem.message}") from None

    @property
    def device_kinds(self) -> tuple[str, ...]:
        """Where PyTorch may keep the tensors of what is compiled, in order of preference."""
        if self.compile_only:
            return "cuda", "meta", "cpu"
        return ("cpu",) if self.device == "sim" else ("cuda",)

    def arch_for(self, device: torch.device) -> str:
        if self.arch is not None:
            return self.arch
        if device.type != "cuda":
            if self.compile_only:
                raise Error("option 'compile_only' needs 'arch', unless the tensors are on a GPU")
            return "gfx942"
        return architecture(arch_of(driver_for(device))).name


def driver_for(device: torch.device) -> Driver:
    """PyTorch calls AMD's GPUs "cuda" too."""
    return open_driver("hip" if torch.version.hip else "cuda", device.index)
