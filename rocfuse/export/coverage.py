"""Which fields of the saved form an export prints. A Program that uses any other is refused."""

import dataclasses
from collections.abc import Mapping

from rocfuse.runtime.format import manifest, template
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.atoms import Symbol

PRINTED: Mapping[type, str] = {
    manifest.Manifest: "arch buffers kernels launches template fallback checks broadcasting state",
    manifest.StateForm: "buffer length axis growth",
    manifest.Buffer: "name role type offset",
    manifest.Kernel: "name binary cubin declaration",
    manifest.Declaration: "grid block sizes",
    manifest.ArgumentSize: "bytes is_bound",
    manifest.Launch: "kernel grid block args dynamic_lds_bytes cooperative",
    manifest.Check: "where complaint",
    manifest.Broadcasting: "axes not_all_one",
    template.Template: "symbols types flags dispatches above stages",
    template.TypeForm: "shape dtype room",
    template.Dispatch: "results variants",
    template.LaunchVariant: "guard launches",
    template.LaunchForm: "kernel grid block inputs outputs partials flags repeats scalars "
    "dynamic_lds_bytes cooperative faults failed",
    template.Stage: "dispatches reads controls conditions",
    template.ReadBack: "buffer extent what where",
    template.Control: "kind count bodies results where carried conditional",
    template.Body: "name stages extents operands arguments results",
    template.Port: "buffer shape",
    TensorType: "shape dtype",
    Symbol: "name least typical most",
}

NOT_NEEDED: Mapping[type, str] = {
    manifest.Manifest: "workspace_bytes parameters packing baked explanation persistent",
    manifest.Persistent: "kernel block dynamic_lds_bytes arguments most_tiles passed phases",
    manifest.Phase: "settled footprints",
    manifest.Footprint: "argument starts ends",
    manifest.Kernel: "kind ops perf_config index_bits resources source target_ir",
    manifest.StateForm: "output",
    manifest.Launch: "outputs scratch bytes_read bytes_written",
    template.LaunchForm: "bytes_read bytes_written",
}
"""These are for reports, for the simulator and for packing the weights, or follow from others.

An export launches a persistent kernel's phases one by one.
"""

REFUSED: Mapping[type, str] = {}
"""An export cannot honour these yet. The tests insist that every field is in one of the three."""


def require_covered(value: object) -> None:
    """Raise an Error if a field that is not printed has anything but its default."""
    if isinstance(value, Mapping):
        value = tuple(value.values())
    if isinstance(value, tuple | list):
        for item in value:
            if not isinstance(item, str | int):
                require_covered(item)
    elif dataclasses.is_dataclass(value):
        printed, spare = (x.get(type(value), "").split() for x in (PRINTED, NOT_NEEDED))
        for field in dataclasses.fields(value):
            if field.name in printed:
                require_covered(getattr(value, field.name))
            elif field.name not in spare and getattr(value, field.name) != _default(field):
                what = f"{type(value).__name__}.{field.name}"
                raise Error(f"cannot export this program: C has no form for its {what}")


def _default(field: dataclasses.Field[object]) -> object:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()
