"""RoiAlign."""

from rocfuse.dialects.ops import roi_align
from rocfuse.frontends.onnx.node import Node, Rule, Rules
from rocfuse.frontends.vocabulary.operations import precise
from rocfuse.frontends.vocabulary.tensors import Tensor, apply

_TRANSFORM = "coordinate_transformation_mode"
_ATTRIBUTES = ("mode", "output_height", "output_width", "sampling_ratio", "spatial_scale")


def _roi_align(node: Node) -> Tensor:
    x, boxes, images = node.tensors()
    attributes = {name: node[name] for name in _ATTRIBUTES}
    half_pixel = node.get(_TRANSFORM) == "half_pixel"  # before opset 16 there is no shift
    return apply(roi_align.NAME, x, precise(boxes), images, half_pixel=half_pixel, **attributes)


RULES: Rules = {
    "RoiAlign": Rule(
        _roi_align, {"mode": ("avg", "max"), _TRANSFORM: ("half_pixel", "output_half_pixel")}
    )
}
