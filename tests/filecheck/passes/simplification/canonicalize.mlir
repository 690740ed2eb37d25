// RUN: gaia-opt %s --split-input-file -p gaia-canonicalize | filecheck %s
// RUN: xdsl-opt %s --split-input-file -p canonicalize | filecheck %s

// CHECK-LABEL: @views
// CHECK-NEXT: %d = tensorop.slice %x starts = [7, 0] stops = [-11, 6] steps = [-4, 1]
// CHECK-NEXT: %f = tensorop.reshape %d : tensor<12xf32>
// CHECK-NEXT: func.return %f
func.func @views(%x: tensor<10x6xf32>) -> tensor<12xf32> {
  %a = tensorop.transpose %x permutation = [1, 0]
  %b = tensorop.transpose %a permutation = [-1, 0]
  %c = tensorop.slice %b starts = [9, 0] stops = [-11, 6] steps = [-2, 1]
  %d = tensorop.slice %c starts = [1, 0] stops = [5, 6] steps = [2, 1]
  %e = tensorop.reshape %d : tensor<3x4xf32>
  %f = tensorop.reshape %e : tensor<12xf32>
  func.return %f : tensor<12xf32>
}

// -----

// CHECK-LABEL: @maps
// CHECK-NEXT: %b = tensorop.map %x
// CHECK-NEXT: tensorop.scalar exp
// CHECK-NEXT: tensorop.scalar isinf
// CHECK-NOT: tensorop.map
func.func @maps(%x: tensor<4xf32>) -> tensor<4xi1> {
  %a = tensorop.map %x (%p: f32) {
    %q = tensorop.scalar exp %p
    tensorop.yield %q
  }
  %b = tensorop.map %a (%r: f32) {
    %s = tensorop.scalar isinf %r
    tensorop.yield %s
  }
  func.return %b : tensor<4xi1>
}

// -----

// CHECK-LABEL: @updates
// CHECK-NEXT: %b = tensorop.update %x, %w
// CHECK-NEXT: func.return %b, %w
func.func @updates(%x: tensor<8xf32>, %v: tensor<2xf32>, %w: tensor<2xf32>) -> (tensor<8xf32>, tensor<2xf32>) {
  %a = tensorop.update %x, %v starts = [1] stops = [3] steps = [1]
  %b = tensorop.update %a, %w starts = [1] stops = [3] steps = [1]
  %c = tensorop.slice %b starts = [1] stops = [3] steps = [1]
  func.return %b, %c : tensor<8xf32>, tensor<2xf32>
}

// -----

// An infinity makes the product and the difference NaN, and the casts round.
// CHECK-LABEL: @unsound
// CHECK: tensorop.binary mul %x, %zero
// CHECK-NEXT: tensorop.binary sub %a, %a
// CHECK-NEXT: tensorop.unary cast %b
// CHECK-NEXT: tensorop.unary cast %c
func.func @unsound(%x: tensor<4xf32>) -> tensor<4xf32> {
  %zero = tensorop.constant zeros : tensor<4xf32>
  %a = tensorop.binary mul %x, %zero
  %b = tensorop.binary sub %a, %a
  %c = tensorop.unary cast %b : tensor<4xf16>
  %d = tensorop.unary cast %c : tensor<4xf32>
  func.return %d : tensor<4xf32>
}

// -----

// CHECK-LABEL: @named_ops
// CHECK-NEXT: func.return %x
func.func @named_ops(%x: tensor<2x3x5xf32>) -> tensor<2x3x5xf32> {
  %a = opnode.transpose %x permutation = [1, 2, 0]
  %b = opnode.broadcast %a shape = [3, 5, 2]
  %c = opnode.transpose %b permutation = [2, 0, 1]
  func.return %c : tensor<2x3x5xf32>
}
