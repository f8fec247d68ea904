// Self-attention with two heads, as hip-ep writes it.
!X = tensor<1x8x32xf16>

func.func @main_graph(%ctx: !hip.context, %q: !X, %k: !X, %v: !X) -> !X {
  %out = tensor.empty() : !X
  %y = hip.multi_head_attention(%ctx) ins(%q, %k, %v : !X, !X, !X) outs(%out : !X)
      {num_heads = 2} : !X
  return %y : !X
}
