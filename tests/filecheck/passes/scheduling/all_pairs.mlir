// RUN: gaia-opt %s --split-input-file -p 'gaia-pipeline{target=sm_90a until=domain}' | filecheck %s

// Each thread holds several queries, and the whole subgroup loads one point at a time.
func.func @nearest(%queries: tensor<1048576x1xf32>, %points: tensor<512xf32>) -> tensor<1048576xf32> {
  %0 = tensorop.binary sub %queries, %points : tensor<1048576x512xf32>
  %1 = opnode.reduce max %0 axis = 1 : tensor<1048576xf32>
  func.return %1 : tensor<1048576xf32>
}
// CHECK:      domain.load {{.*}} : !domain.tile<1024x1xf32, "r8 t128:1, 1">
// CHECK:      domain.for
// CHECK:        domain.load {{.*}} : f32
// CHECK:      func.func @nearest

// -----

// Of a sort whose first places alone are used, only the minima of chunks are stored.
func.func @least(%x: tensor<8x65536xf32>) -> tensor<8x4xi64> {
  %0 = tensorop.argsort %x axis = 1 : tensor<8x65536xi64>
  %1 = tensorop.slice %0 starts = [0, 0] stops = [8, 4] steps = [1, 1] : tensor<8x4xi64>
  func.return %1 : tensor<8x4xi64>
}
// CHECK-LABEL: func.func @least
// CHECK-NEXT:    domain.call {{.*}} : tensor<512x8xi32>
// CHECK-NOT:     65536
// CHECK:         func.return

// -----

// The walk through a tree ends when it settles.
func.func @tree(%points: tensor<16x2xf32>, %queries: tensor<8x2xf32>) -> tensor<8x1xi64> {
  %indices, %distances = opnode.neighbor knn %points, %queries k_or_r = 1.0 enc = native3d
  func.return %indices : tensor<8x1xi64>
}
// CHECK: domain.for {{.*}} settles = true
// CHECK: func.func @tree
