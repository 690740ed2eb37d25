// RUN: gaia-opt %s -p 'gaia-pipeline{target=sm_90a until=kernel}' | filecheck %s

// The reduction is one wave of long-running groups. Neither it nor the kernel before it lets the next start early.
func.func @main(%queries: tensor<4096x1xf32>, %points: tensor<262144xf32>) -> tensor<4096xf32> {
  %0 = tensorop.scan sum %queries axis = 0 : tensor<4096x1xf32>
  %1 = tensorop.binary sub %0, %points : tensor<4096x262144xf32>
  %2 = opnode.reduce max %1 axis = 1 : tensor<4096xf32>
  func.return %2 : tensor<4096xf32>
}
// CHECK:      kernel.func @scan
// CHECK:        kernel.overlap allow_later
// CHECK-NEXT: }
// CHECK:      kernel.func @sub_max
// CHECK:        kernel.overlap allow_later
// CHECK-NEXT: }
