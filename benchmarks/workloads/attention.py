"""Causal attention with 32 heads of 128, and one query against a long cache."""

from typing import Any

from workloads.workload import Workload


def _attention(name: str, group: str, queries: int, keys: int, key_heads: int) -> Workload:
    is_causal = queries == keys

    def ours(builder: Any, *tensors: Any) -> Any:
        return builder.op("rocfuse.attention", *tensors, scale=128**-0.5, causal=is_causal)

    def default(torch: Any, q: Any, k: Any, v: Any) -> Any:
        attend = torch.nn.functional.scaled_dot_product_attention
        if q.dtype == torch.float64:  # all the scores at once would not fit in memory
            heads = zip(*(x.chunk(key_heads, 1) for x in (q, k, v)))
            return torch.cat([attend(*head, is_causal=is_causal) for head in heads], 1)
        return attend(q, k, v, is_causal=is_causal, enable_gqa=key_heads < 32)

    def flash(torch: Any, *tensors: Any) -> Any:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            return default(torch, *tensors)

    inputs = f"1x32x{queries}x128xbf16" + f" 1x{key_heads}x{keys}x128xbf16" * 2
    peers = {"flash": flash, "default": default}
    return Workload(name, group, "attention", inputs, ours, default, own_peers=peers)


WORKLOADS = (
    *(_attention(f"causal_{n}", "attention", n, n, 32) for n in (512, 1024, 2048, 4096, 8192)),
    *(_attention(f"decode_{n}", "decode", 1, n, 8) for n in (4096, 32768)),
)
