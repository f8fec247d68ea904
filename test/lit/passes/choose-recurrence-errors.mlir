// RUN: rocfuse-opt %s --split-input-file --verify-diagnostics \
// RUN:   --fuse --choose-recurrence=path=fused --assign-perf-config

func.func @main_graph(%ctx: !hip.context, %x: tensor<3x1x1x4xf32>, %r: tensor<1x4x4xf32>)
    -> tensor<3x1x1x4xf32> {
  %out = tensor.empty() : tensor<3x1x1x4xf32>
  // expected-error @below {{'rocfuse.rnn' op cannot be one launch: its activations are relu, not tanh}}
  %y = rocfuse.rnn(%ctx) ins(%x, %r : tensor<3x1x1x4xf32>, tensor<1x4x4xf32>)
      outs(%out : tensor<3x1x1x4xf32>) {activations = "relu"} : tensor<3x1x1x4xf32>
  return %y : tensor<3x1x1x4xf32>
}

// -----

func.func @main_graph(%ctx: !hip.context, %x: tensor<3x1x1x4xf32>, %r: tensor<1x4x4xf32>)
    -> tensor<3x1x1x4xf32> {
  %out = tensor.empty() : tensor<3x1x1x4xf32>
  // expected-error @below {{'rocfuse.gru' op needs 3x1x1x12 for 'projected', not 3x1x1x4}}
  %y = rocfuse.gru(%ctx) ins(%x, %r : tensor<3x1x1x4xf32>, tensor<1x4x4xf32>)
      outs(%out : tensor<3x1x1x4xf32>) : tensor<3x1x1x4xf32>
  return %y : tensor<3x1x1x4xf32>
}

// -----

func.func @main_graph(%ctx: !hip.context, %x: tensor<3x1x1x4xf32>, %r: tensor<1x4x4xf32>)
    -> tensor<3x1x1x4xf32> {
  %out = tensor.empty() : tensor<3x1x1x4xf32>
  // expected-error @below {{has the activation 'affine(2)', which takes 2 finite numbers}}
  %y = rocfuse.rnn(%ctx) ins(%x, %r : tensor<3x1x1x4xf32>, tensor<1x4x4xf32>)
      outs(%out : tensor<3x1x1x4xf32>) {activations = "affine(2)"} : tensor<3x1x1x4xf32>
  return %y : tensor<3x1x1x4xf32>
}

// -----

// expected-error @below {{'hip.rocmlir' does not have}}
func.func private @walk(%x: tensor<3x1x1x4xf32>, %r: tensor<1x4x4xf32>) -> tensor<3x1x1x4xf32>
    attributes {rock.kernel, rock.arch = "gfx942"} {
  %ctx = ub.poison : !hip.context
  %out = tensor.empty() : tensor<3x1x1x4xf32>
  %y = rocfuse.rnn(%ctx) ins(%x, %r : tensor<3x1x1x4xf32>, tensor<1x4x4xf32>)
      outs(%out : tensor<3x1x1x4xf32>) : tensor<3x1x1x4xf32>
  return %y : tensor<3x1x1x4xf32>
}
