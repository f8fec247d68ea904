// y = tanh(x @ w), with its weights in the file.
!X = tensor<8x2xf32>
!W = tensor<2x3xf32>
!Y = tensor<8x3xf32>

func.func @main_graph(%ctx: !hip.context, %x: !X) -> !Y {
  %w = hip.constant {value = dense<[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]> : !W, source_name = "w"} : !W
  %out = tensor.empty() : !Y
  %product = hip.matmul(%ctx) ins(%x, %w : !X, !W) outs(%out : !Y) : !Y
  %y = hip.tanh(%ctx) ins(%product : !Y) outs(%out : !Y) : !Y
  return %y : !Y
}
