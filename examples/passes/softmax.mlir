// A softmax in TOSA, which has no such op.
!X = tensor<4x64xf32>
!Row = tensor<4x1xf32>

func.func @main(%x: !X) -> !X {
  %shift = "tosa.const"() <{values = dense<0> : tensor<1xi8>}> : () -> tensor<1xi8>
  %exp = tosa.exp %x : (!X) -> !X
  %sum = tosa.reduce_sum %exp {axis = 1 : i32} : (!X) -> !Row
  %inverse = tosa.reciprocal %sum : (!Row) -> !Row
  %y = tosa.mul %exp, %inverse, %shift : (!X, !Row, tensor<1xi8>) -> !X
  return %y : !X
}
