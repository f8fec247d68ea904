// Elements of a table, or zeros where the flag is not set.
!T = tensor<50xf32>
!I = tensor<8xi64>
!B = tensor<8xi1>
!Y = tensor<8xf32>

func.func @main_graph(%ctx: !hip.context, %table: !T, %at: !I, %flag: !B) -> !Y {
  %out = tensor.empty() : !Y
  %found = hip.gather(%ctx) ins(%table, %at : !T, !I) outs(%out : !Y) : !Y loc("lookup")
  %zero = hip.constant {value = dense<0.0> : tensor<f32>} : tensor<f32>
  %y = hip.where(%ctx) ins(%flag, %found, %zero : !B, !Y, tensor<f32>) outs(%out : !Y) : !Y
  return %y : !Y
}
