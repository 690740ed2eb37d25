// RUN: gaia-opt %s --split-input-file -p gaia-cse | filecheck %s

// CHECK-LABEL: @regions
// CHECK: func.return %a, %a, %c
func.func @regions(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) {
  %a = tensorop.zip_with %x, %x (%p: f32, %q: f32) {
    %r = tensorop.scalar sub %p, %q
    tensorop.yield %r
  }
  %b = tensorop.zip_with %x, %x (%p: f32, %q: f32) {
    %r = tensorop.scalar sub %p, %q
    tensorop.yield %r
  }
  %c = tensorop.zip_with %x, %x (%p: f32, %q: f32) {
    %r = tensorop.scalar sub %q, %p
    tensorop.yield %r
  }
  func.return %a, %b, %c : tensor<4xf32>, tensor<4xf32>, tensor<4xf32>
}

// -----

// CHECK-LABEL: @signed_zeros
// CHECK: func.return %a, %b, %a
func.func @signed_zeros(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) {
  %a = opnode.elementwise scale %x alpha = 0.0
  %b = opnode.elementwise scale %x alpha = -0.0
  %c = opnode.elementwise scale %x alpha = 0.0
  func.return %a, %b, %c : tensor<4xf32>, tensor<4xf32>, tensor<4xf32>
}

// -----

// A branch sees the ops before it, but nothing sees those of a branch.
// CHECK-LABEL: @scopes
// CHECK: scf.yield %inner :
// CHECK: scf.yield %outer :
// CHECK: %after = tensorop.unary sin %x
func.func @scopes(%x: tensor<4xf32>, %flag: i1) -> tensor<4xf32> {
  %outer = tensorop.unary exp %x
  %r = scf.if %flag -> (tensor<4xf32>) {
    %inner = tensorop.unary sin %x
    scf.yield %inner : tensor<4xf32>
  } else {
    %again = tensorop.unary exp %x
    scf.yield %again : tensor<4xf32>
  }
  %after = tensorop.unary sin %x
  func.return %after : tensor<4xf32>
}

// -----

// CHECK-LABEL: @memory
// CHECK: func.return %a, %b
func.func @memory() -> (memref<4xf32>, memref<4xf32>) {
  %a = memref.alloc() : memref<4xf32>
  %b = memref.alloc() : memref<4xf32>
  func.return %a, %b : memref<4xf32>, memref<4xf32>
}
