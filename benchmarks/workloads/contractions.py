"""The distinct contractions of ResNet-50, MiniLM and ViT at batch 1, and two large products."""

from typing import Any

from workloads.layers import on_both_sides
from workloads.workload import Workload


def _finish(layers: Any, y: Any, epilogue: str, residual: Any) -> Any:
    y = y if residual is None else layers.add(y, residual)
    return layers.relu(y) if "relu" in epilogue else layers.gelu(y) if "gelu" in epilogue else y


def _conv(
    extent: int, channels: int, filters: int, size: int, stride: int, epilogue: str, batch: int = 1
) -> Workload:
    pad = size // 2 if size != stride else 0
    out = (extent + 2 * pad - size) // stride + 1

    def function(layers: Any, x: Any, *rest: Any) -> Any:
        *residual, w, bias = rest
        y = layers.conv(layers.enter(x), w, bias, size, stride, pad)
        return layers.leave(
            _finish(layers, y, epilogue, layers.enter(*residual) if residual else None)
        )

    return Workload(
        f"conv{size}s{stride}_{extent}_{channels}_{filters}" + "_add" * ("add" in epilogue),
        "layers",
        f"conv, bias {epilogue}".strip(),
        f"{batch}x{extent}x{extent}x{channels}xf16"
        + f" {batch}x{out}x{out}x{filters}xf16" * ("add" in epilogue),
        *on_both_sides(function),
        f"{filters}x{size}x{size}x{channels}xf16 {filters}xf16",
    )


def _linear(m: int, n: int, k: int, epilogue: str = "", group: str = "layers") -> Workload:
    def function(layers: Any, x: Any, *rest: Any) -> Any:
        *residual, w, bias = rest
        return _finish(
            layers, layers.linear(x, w, bias), epilogue, residual[0] if residual else None
        )

    return Workload(
        f"linear_{m}_{n}_{k}",
        group,
        f"linear, bias {epilogue}".strip(),
        f"{m}x{k}xf16" + f" {m}x{n}xf16" * ("add" in epilogue),
        *on_both_sides(function),
        f"{n}x{k}xf16 {n}xf16",
    )


def _attention_products(heads: int, length: int, size: int) -> list[Workload]:
    vectors, weights = f"{heads}x{length}x{size}xf16", f"{heads}x{length}x{length}xf16"
    scores = on_both_sides(lambda ops, q, k: ops.scale(ops.matmul(q, k, True), size**-0.5))
    values = on_both_sides(lambda ops, p, v: ops.matmul(p, v))
    return [
        Workload(
            f"scores_{length}_{size}", "layers", "q@k.T*scale", f"{vectors} {vectors}", *scores
        ),
        Workload(f"values_{length}_{size}", "layers", "p@v", f"{weights} {vectors}", *values),
    ]


def _resnet50_stage(extent: int, width: int, channels: int, stride: int) -> list[Workload]:
    out, wide = extent // stride, 4 * width
    return [
        _conv(extent, channels, width, 1, 1, "relu"),
        _conv(extent, width, width, 3, stride, "relu"),
        _conv(extent, channels, wide, 1, stride, ""),
        _conv(out, width, wide, 1, 1, "add relu"),
        _conv(out, wide, width, 1, 1, "relu"),
        *([_conv(out, width, width, 3, 1, "relu")] if stride > 1 else []),
    ]


def _transformer_layer(length: int, width: int, heads: int) -> list[Workload]:
    return [
        _linear(length, 3 * width, width),
        *_attention_products(heads, length, width // heads),
        _linear(length, width, width, "add"),
        _linear(length, 4 * width, width, "gelu"),
        _linear(length, width, 4 * width, "add"),
    ]


WORKLOADS = (
    _conv(224, 3, 64, 7, 2, "relu"),
    *_resnet50_stage(56, 64, 64, 1),
    *_resnet50_stage(56, 128, 256, 2),
    *_resnet50_stage(28, 256, 512, 2),
    *_resnet50_stage(14, 512, 1024, 2),
    _linear(1, 1000, 2048),
    *_transformer_layer(128, 384, 12),
    _conv(224, 3, 768, 16, 16, ""),
    *_transformer_layer(197, 768, 12),
    _linear(1, 1000, 768),
    _linear(4096, 4096, 4096, "gelu", "large"),
    Workload(
        "deep_512_512_8192",
        "large",
        "a@b",
        "512x8192xf16 8192x512xf16",
        *on_both_sides(lambda layers, a, b: layers.matmul(a, b)),
    ),
)

MEDIUM = (
    *(_conv(56, 64, 64, 3, 1, "relu", batch) for batch in (6, 32)),
    *(_conv(28, 128, 128, 3, 1, "relu", batch) for batch in (6, 32)),
    *(_conv(14, 256, 256, 3, 1, "relu", batch) for batch in (6, 32)),
    *(_conv(7, 512, 512, 3, 1, "relu", batch) for batch in (6, 32)),
    _conv(14, 1024, 256, 1, 1, "relu", 32),
    _conv(7, 512, 2048, 1, 1, "add relu", 32),
    *(_linear(m, 1536, 384, "gelu") for m in (512, 1500, 8192)),
    *(_linear(m, 384, 1536, "add") for m in (512, 1500, 8192)),
    _linear(512, 1024, 1024),
)
"""Between the layers and the large products. Only the model of products is fitted to them."""
