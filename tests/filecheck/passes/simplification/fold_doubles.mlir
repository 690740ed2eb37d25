// RUN: gaia-opt %s -p 'fold-doubles{target=opencl-gpu}' | filecheck %s
// RUN: gaia-opt %s -p 'fold-doubles{target=sm_90a}' | filecheck %s --check-prefix KEPT

func.func @main(%x: tensor<3xi32>) -> (tensor<3xf32>, tensor<3xf32>) {
  %ramp = tensorop.constant range [1.0, 0.5] : tensor<3xf64>
  %table = tensorop.unary cast %ramp : tensor<3xf32>
  %wide = tensorop.unary cast %x : tensor<3xf64>
  %y = tensorop.unary cast %wide : tensor<3xf32>
  func.return %table, %y : tensor<3xf32>, tensor<3xf32>
}

// CHECK:      func.func @main
// CHECK-NEXT: %table = tensorop.constant dense [1.0, 1.5, 2.0] : tensor<3xf32>
// CHECK-NEXT: %y = tensorop.unary cast %x : tensor<3xf32>

// KEPT:       %ramp = tensorop.constant range
// KEPT:       %wide = tensorop.unary cast %x : tensor<3xf64>
