// Two products of one tensor.
!X = tensor<8x16xf16>
!W = tensor<16x16xf16>

func.func @main_graph(%ctx: !hip.context, %x: !X) -> (!X, !X) {
  %wq = hip.constant {value = dense<1.0> : !W, source_name = "wq"} : !W
  %wk = hip.constant {value = dense<2.0> : !W, source_name = "wk"} : !W
  %out = tensor.empty() : !X
  %q = hip.matmul(%ctx) ins(%x, %wq : !X, !W) outs(%out : !X) : !X
  %k = hip.matmul(%ctx) ins(%x, %wk : !X, !W) outs(%out : !X) : !X
  return %q, %k : !X, !X
}
