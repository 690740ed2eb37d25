// RUN: gaia-opt %s --split-input-file -p expand-classes | filecheck %s
// RUN: gaia-opt %s --split-input-file -p 'expand-classes{deterministic=true}' | filecheck %s --check-prefix ORDERED

// CHECK-LABEL: @softmax
// CHECK-NEXT: opnode.fused parallel = 1 members = softmax
// CHECK: opnode.accumulate max
// CHECK: opnode.apply coarse_exp
// CHECK: opnode.accumulate sum
func.func @softmax(%x: tensor<8x16xbf16>) -> tensor<8x16xbf16> {
  %y = opnode.softmax %x axis = 1
  func.return %y : tensor<8x16xbf16>
}

// -----

// CHECK-LABEL: @matmul
// CHECK-NEXT: opnode.fused parallel = 2 {{.*}} {gaia.no_tensor_cores}
// CHECK: %[[PRODUCT:\w+]] = opnode.apply mul
// CHECK-NEXT: opnode.accumulate sum %[[PRODUCT]]
func.func @matmul(%x: tensor<8x8xf16>) -> tensor<8x8xf16> {
  %y = opnode.matmul %x, %x tc = false
  func.return %y : tensor<8x8xf16>
}

// -----

// 4096 is 16 x 16 x 16.
// CHECK-LABEL: @fft
// CHECK-COUNT-3: opnode.fused
// CHECK-NOT: opnode.fused
// CHECK: func.return
func.func @fft(%x: tensor<4096xcomplex<f32>>) -> tensor<4096xcomplex<f32>> {
  %y = opnode.fft %x
  func.return %y : tensor<4096xcomplex<f32>>
}

// -----

// CHECK-LABEL: @scatter
// CHECK: combiner = sum
// ORDERED-LABEL: @scatter
// ORDERED-NOT: combiner
// ORDERED: func.return
func.func @scatter(%x: tensor<8xf32>, %i: tensor<8xi32>) -> tensor<3xf32> {
  %y = opnode.scatter_accum add %x, %i size = 3
  func.return %y : tensor<3xf32>
}
