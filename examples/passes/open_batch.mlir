!t = tensor<?x4xf32>
func.func @main_graph(%ctx: !hip.context, %x: !t {onnx.name = "x"}) -> tensor<?xf32> {
  %axis = arith.constant 0 : index
  %rows = tensor.dim %x, %axis : !t
  %out = tensor.empty(%rows) : !t
  %y = hip.exp(%ctx) ins(%x : !t) outs(%out : !t) : !t
  %flat = tensor.collapse_shape %y [[0, 1]] : !t into tensor<?xf32>
  return %flat : tensor<?xf32>
}
