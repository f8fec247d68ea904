// Scales a range whose length is the sum of the durations.
!frames = tensor<?xi64, "extents: n[1:8:64]">

func.func @main_graph(%ctx: !hip.context, %durations: tensor<4xi64>) -> !frames {
  %axes = hip.constant {value = dense<0> : tensor<1xi64>} : tensor<1xi64>
  %0 = tensor.empty() : tensor<1xi64>
  %total = hip.reduce_sum(%ctx) ins(%durations, %axes : tensor<4xi64>, tensor<1xi64>) outs(%0 : tensor<1xi64>) : tensor<1xi64>
  rocfuse.read_back %total : tensor<1xi64> {extent = "n[1:8:64]"}
  %places = rocfuse.iota : !frames
  %1 = rocfuse.empty : !frames
  %y = hip.mul(%ctx) ins(%places, %total : !frames, tensor<1xi64>) outs(%1 : !frames) -> !frames
  return %y : !frames
}
