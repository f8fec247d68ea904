// RUN: rocfuse-opt %s --mlir-print-debuginfo --mlir-elide-elementsattrs-if-larger=2 --allow-unregistered-dialect | FileCheck %s
// RUN: rocfuse-opt - -mlir-print-op-generic < %s | FileCheck %s --check-prefix=GENERIC

// CHECK: hip.constant {note, value = dense_resource<__elided__> : tensor<3xi8>} : tensor<3xi8> loc(#loc1)
// CHECK: #loc1 = loc("{{.*}}printing.mlir":7:6)
// GENERIC: "hip.constant"() <{value = dense<[1, 2, 3]> : tensor<3xi8>}> {note} : () -> tensor<3xi8>
%0 = hip.constant {value = dense<[1, 2, 3]> : tensor<3xi8>, note} : tensor<3xi8>
