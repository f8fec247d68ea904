// Three steps of a plain recurrence.
!X = tensor<3x1x1x4xf32>
!R = tensor<1x4x4xf32>

func.func @main_graph(%ctx: !hip.context, %x: !X, %r: !R) -> !X {
  %out = tensor.empty() : !X
  %y = rocfuse.rnn(%ctx) ins(%x, %r : !X, !R) outs(%out : !X) : !X
  return %y : !X
}
