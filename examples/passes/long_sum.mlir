// One long row, which one workgroup would be left to sum alone.
!X = tensor<1048576xf32>
!Y = tensor<1xf32>

func.func @main_graph(%ctx: !hip.context, %x: !X) -> !Y {
  %axes = hip.constant {value = dense<0> : tensor<1xi64>} : tensor<1xi64>
  %out = tensor.empty() : !Y
  %y = hip.reduce_sum(%ctx) ins(%x, %axes : !X, tensor<1xi64>) outs(%out : !Y) : !Y
  return %y : !Y
}
