// RUN: gaia-opt %s --split-input-file -p gaia-dce | filecheck %s

// CHECK-LABEL: @chain
// CHECK-NEXT: func.return %x
func.func @chain(%x: tensor<4xf32>, %flag: i1) -> tensor<4xf32> {
  %a = tensorop.unary exp %x
  %b = scf.if %flag -> (tensor<4xf32>) {
    %c = opnode.softmax %a axis = 0
    scf.yield %c : tensor<4xf32>
  } else {
    scf.yield %a : tensor<4xf32>
  }
  func.return %x : tensor<4xf32>
}

// -----

// CHECK-LABEL: domain.func @effects
// CHECK-NEXT: %one = domain.literal
// CHECK-NEXT: domain.barrier
// CHECK-NEXT: domain.store %one
domain.func @effects grid = [1] group = [1] outputs = 1 (%out: memref<1xf32>) {
  %one = domain.literal 1.0 : f32
  %unused = domain.elementwise exp %one
  domain.barrier
  domain.store %one, %out[0]
}
