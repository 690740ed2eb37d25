// RUN: gaia-opt %s --split-input-file -p tensorop-to-opnode | filecheck %s

// CHECK-LABEL: @classes
// CHECK-NEXT: %p = opnode.matmul %x, %w trans_b = true tc = true
// CHECK-NEXT: %s = opnode.elementwise scale %p alpha = 0.5
// CHECK-NEXT: %m = opnode.reduce max %s axis = 1
// CHECK-NEXT: func.return
func.func @classes(%x: tensor<8x4xf16>, %w: tensor<6x4xf16>) -> tensor<8xf16> {
  %t = tensorop.transpose %w permutation = [1, 0]
  %p = tensorop.matmul %x, %t
  %half = tensorop.constant full 0.5 : tensor<f16>
  %s = tensorop.binary mul %half, %p
  %m = tensorop.reduce max %s axes = [-1]
  func.return %m : tensor<8xf16>
}

// -----

// CHECK-LABEL: @unknown_indices
// CHECK: opnode.require
// CHECK: opnode.position {{.*}} wrap = true
func.func @unknown_indices(%x: tensor<10xf32>, %i: tensor<3xi64>) -> tensor<3xf32> {
  %y = tensorop.gather %x, %i axis = 0
  func.return %y : tensor<3xf32>
}

// -----

// CHECK-LABEL: @proven_indices
// CHECK-NOT: opnode.require
// CHECK: opnode.scatter_accum {{.*}} {gaia.in_range}
// CHECK-NOT: opnode.require
// CHECK: func.return
func.func @proven_indices(%x: tensor<10xf32>, %i: tensor<10xi64>) -> tensor<10xf32> {
  %ten = tensorop.constant full 10 : tensor<i64>
  %wrapped = tensorop.binary mod %i, %ten
  %y = tensorop.gather %x, %wrapped axis = 0
  %sums = opnode.scatter_accum add %y, %wrapped size = 10
  %order = tensorop.argsort %sums axis = 0
  %z = tensorop.gather %x, %order axis = 0
  func.return %z : tensor<10xf32>
}

// -----

// The sum may wrap around, so its bounds prove nothing.
// CHECK-LABEL: @overflow
// CHECK: opnode.position {{.*}} wrap = true
func.func @overflow(%x: tensor<300xf32>, %i: tensor<3xi8>) -> tensor<3xf32> {
  %positive = tensorop.unary abs %i
  %y = tensorop.gather %x, %positive axis = 0
  func.return %y : tensor<3xf32>
}

// -----

// CHECK-LABEL: @small_update
// CHECK-NEXT: opnode.fused %x parallel = 1 initialized = [0] {{.*}}!opnode.below<2>
func.func @small_update(%x: tensor<100xf32>, %v: tensor<2xf32>) -> tensor<100xf32> {
  %y = tensorop.update %x, %v starts = [5] stops = [7] steps = [1]
  func.return %y : tensor<100xf32>
}

// -----

// CHECK-LABEL: @folds
// CHECK: opnode.accumulate max
// CHECK: opnode.loop
func.func @folds(%start: tensor<f32>, %x: tensor<9xf32>) -> tensor<f32> {
  %a = tensorop.fold %start, %x (%s: f32, %e: f32) {
    %t = tensorop.scalar max %e, %s
    tensorop.yield %t
  }
  %b = tensorop.fold %a, %x (%s: f32, %e: f32) {
    %t = tensorop.scalar sub %s, %e
    tensorop.yield %t
  }
  func.return %b : tensor<f32>
}

// -----

// CHECK-LABEL: @what_stays
// CHECK-NEXT: tensorop.constant dense
// CHECK-NEXT: tensorop.constant zeros : tensor<0xf32>
func.func @what_stays(%x: tensor<0xf32>) -> (tensor<2xf32>, tensor<0xf32>) {
  %a = tensorop.constant dense [1.0, 2.0] : tensor<2xf32>
  %b = tensorop.unary exp %x
  func.return %a, %b : tensor<2xf32>, tensor<0xf32>
}
