// RUN: gaia-opt %s --split-input-file --verify-diagnostics --size x.0=6 --size x.1=5 | filecheck %s

// CHECK: @main(%x: tensor<6x5x4xf32>) -> tensor<30x4xf16>
func.func @main(%x: tensor<?x?x4xf32>) -> tensor<?x4xf16> {
  // CHECK: tensor<6x5x2x2xf32>
  %heads = tensorop.reshape %x : tensor<?x?x2x2xf32>
  // CHECK: tensor<3x6x5x2x2xf32>
  %thrice = tensorop.broadcast %heads : tensor<3x?x?x2x2xf32>
  %rows = tensorop.reshape %heads : tensor<?x4xf32>
  %y = tensorop.unary cast %rows : tensor<?x4xf16>
  return %y : tensor<?x4xf16>
}

// -----

// CHECK: tensorop.unary: the result must be tensor<6x5xf32>
func.func @main(%x: tensor<?x?xf32>) -> tensor<?x4xf32> {
  %y = tensorop.unary neg %x : tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

// -----

// CHECK: tensorop.broadcast: a `?` has no axis of the input to take its size from
func.func @main(%x: tensor<?x?xf32>) -> tensor<?x?x?xf32> {
  %y = tensorop.broadcast %x : tensor<?x?x?xf32>
  return %y : tensor<?x?x?xf32>
}

// -----

// CHECK: gaia.partial lists flat tensors only
func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32> attributes {gaia.partial = array<i64: 0>} {
  return %x : tensor<4x4xf32>
}

// -----

// CHECK: opnode.within: the guards may use only axes and run-time sizes
func.func @main(%x: tensor<8xi32>) -> tensor<8xi32> {
  %y = opnode.fused parallel = 1 : tensor<8xi32> (%i: !opnode.below<8>) {
    %value = opnode.load %x[%i]
    %last = opnode.position %value : !opnode.below<8>
    opnode.within [] if (%i <= %last)
    opnode.store %value[%i] output = 0
  }
  return %y : tensor<8xi32>
}
