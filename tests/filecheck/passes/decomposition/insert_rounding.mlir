// RUN: gaia-opt %s -p insert-rounding,insert-rounding | filecheck %s

// Work that reaches a comparison is rounded once, also through a maximum. Other work is not.
// CHECK-LABEL: @compared
// CHECK:      %square = tensorop.binary mul %x, %x
// CHECK-NEXT: %[[ROUNDED:.*]] = opnode.elementwise convert %square : tensor<4x8xf16>
// CHECK-NEXT: %peak = tensorop.reduce max %[[ROUNDED]]
// CHECK-NEXT: %is_less = tensorop.binary lt %peak, %y
// CHECK-NEXT: %sum = tensorop.binary add %peak, %y
// CHECK-NEXT: %relu = tensorop.unary relu %sum
// CHECK-NEXT: func.return
func.func @compared(%x: tensor<4x8xf16>, %y: tensor<4xf16>) -> (tensor<4xi1>, tensor<4xf16>) {
  %square = tensorop.binary mul %x, %x : tensor<4x8xf16>
  %peak = tensorop.reduce max %square axes = [1] : tensor<4xf16>
  %is_less = tensorop.binary lt %peak, %y : tensor<4xi1>
  %sum = tensorop.binary add %peak, %y : tensor<4xf16>
  %relu = tensorop.unary relu %sum : tensor<4xf16>
  func.return %is_less, %relu : tensor<4xi1>, tensor<4xf16>
}

// An operator that would use a hardware approximation computes in f32. The search stops at a matrix product.
// CHECK-LABEL: @approximated
// CHECK:      %square = tensorop.binary mul %x, %x
// CHECK-NEXT: %product = tensorop.matmul %square, %x
// CHECK-NEXT: opnode.elementwise convert %product
// CHECK-NEXT: opnode.elementwise cast %{{.*}} : tensor<4x4xf32>
// CHECK-NEXT: opnode.elementwise tanh %{{.*}} : tensor<4x4xf32>
// CHECK-NEXT: opnode.elementwise cast %{{.*}} : tensor<4x4xbf16>
// CHECK-NEXT: tensorop.unary floor
func.func @approximated(%x: tensor<4x4xbf16>) -> tensor<4x4xbf16> {
  %square = tensorop.binary mul %x, %x : tensor<4x4xbf16>
  %product = tensorop.matmul %square, %x : tensor<4x4xbf16>
  %tanh = tensorop.unary tanh %product : tensor<4x4xbf16>
  %floor = tensorop.unary floor %tanh : tensor<4x4xbf16>
  func.return %floor : tensor<4x4xbf16>
}

// CHECK-LABEL: @saved
// CHECK:      %square = tensorop.binary mul %x, %x
// CHECK-NEXT: opnode.elementwise convert %square
func.func @saved(%x: tensor<4xf16>) -> tensor<4xf16> attributes {gaia.sensitive = array<i64: 0>} {
  %square = tensorop.binary mul %x, %x : tensor<4xf16>
  %sum = tensorop.binary add %square, %x : tensor<4xf16>
  func.return %sum : tensor<4xf16>
}
