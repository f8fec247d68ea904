// A residual block in f16, with its weights as arguments:
//
//   hidden = relu(conv(x, w1) + b1)
//   block  = relu(conv(hidden, w2) + b2 + x)
//   y      = f32(silu(block * scale + shift))
//
// That is ten ops. Fused, it is two kernels: each convolution, with all that follows it applied
// in registers. To see that:  rocfuse compare examples/residual_block.mlir --arch gfx942

!Image = tensor<1x32x28x28xf16>
!Filters = tensor<32x32x3x3xf16>
!PerChannel = tensor<32x1x1xf16>
!Result = tensor<1x32x28x28xf32>

func.func @main_graph(
    %ctx: !hip.context,
    %x: !Image {onnx.name = "x"},
    %w1: !Filters {onnx.name = "w1"},
    %b1: tensor<32xf16> {onnx.name = "b1"},
    %w2: !Filters {onnx.name = "w2"},
    %b2: !PerChannel {onnx.name = "b2"},
    %shift: !PerChannel {onnx.name = "shift"}) -> (!Result {onnx.name = "y"}) {
  %zero = hip.constant {value = dense<0.0> : tensor<f16>} : tensor<f16>
  %scale = hip.constant {value = dense<7.8125e-03> : tensor<f16>} : tensor<f16>
  // An op's `outs` only gives the type of its result; the compiler plans the memory.
  %image = tensor.empty() : !Image
  %result = tensor.empty() : !Result

  // A convolution may take its bias as a third input...
  %conv1 = hip.conv(%ctx) ins(%x, %w1, %b1 : !Image, !Filters, tensor<32xf16>) outs(%image : !Image)
      {kernel_shape = [3, 3], strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], group = 1}
      : !Image
  %hidden = hip.max(%ctx) ins(%conv1, %zero : !Image, tensor<f16>) outs(%image : !Image) : !Image

  // ...or from an add that broadcasts.
  %conv2 = hip.conv(%ctx) ins(%hidden, %w2 : !Image, !Filters) outs(%image : !Image)
      {kernel_shape = [3, 3], strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], group = 1}
      : !Image
  %biased = hip.add(%ctx) ins(%conv2, %b2 : !Image, !PerChannel) outs(%image : !Image) -> !Image
  %sum = hip.add(%ctx) ins(%biased, %x : !Image, !Image) outs(%image : !Image) -> !Image
  %block = hip.max(%ctx) ins(%sum, %zero : !Image, tensor<f16>) outs(%image : !Image) : !Image

  %scaled = hip.mul(%ctx) ins(%block, %scale : !Image, tensor<f16>) outs(%image : !Image) -> !Image
  %moved = hip.add(%ctx) ins(%scaled, %shift : !Image, !PerChannel) outs(%image : !Image) -> !Image
  %gated = hip.silu(%ctx) ins(%moved : !Image) outs(%image : !Image) -> !Image
  %y = hip.cast(%ctx) ins(%gated : !Image) outs(%result : !Result) {to = 1} : !Result
  return %y : !Result
}
