// RUN: gaia-opt %s | filecheck %s
// RUN: GAIA_ROUNDTRIP

// Result types that are left out are inferred.
func.func @ops(%x: tensor<2x3xf32>, %v: tensor<3xf32>, %i: tensor<4xi32>, %s: tensor<f32>, %image: tensor<1x4x5xf32>, %h: f32) {
  // CHECK: tensorop.constant range [1, 2] : tensor<4xi64>
  %0 = tensorop.constant range [1, 2] : tensor<4xi64>
  // CHECK: tensorop.constant dense [-inf, nan, -0.0] : tensor<3xf32>
  %1 = tensorop.constant dense [-inf, nan, -0.0] : tensor<3xf32>
  // CHECK: tensorop.constant eye diagonal = 1 : tensor<2x3xf16>
  %2 = tensorop.constant eye diagonal = 1 : tensor<2x3xf16>
  // CHECK: tensorop.splat %h : tensor<f32>
  %3 = tensorop.splat %h
  // CHECK: tensorop.item %s : f32
  %4 = tensorop.item %s
  // CHECK: tensorop.unary cast %i : tensor<4xbf16>
  %5 = tensorop.unary cast %i : tensor<4xbf16>
  // CHECK: tensorop.binary lt %x, %v : tensor<2x3xi1>
  %6 = tensorop.binary lt %x, %v
  // CHECK: tensorop.ternary fma %s, %v, %x : tensor<2x3xf32>
  %7 = tensorop.ternary fma %s, %v, %x
  // CHECK: tensorop.reduce sum %i axes = [-1] : tensor<i64>
  %8 = tensorop.reduce sum %i axes = [-1]
  // CHECK: tensorop.reduce argmax %x axes = [0] : tensor<3xi64>
  %9 = tensorop.reduce argmax %x axes = [0]
  // CHECK: tensorop.reduce_all any %x : tensor<i1>
  %10 = tensorop.reduce_all any %x
  // CHECK: tensorop.scan mean %i axis = 0 : tensor<4xf64>
  %11 = tensorop.scan mean %i axis = 0
  // CHECK: tensorop.reshape %x : tensor<6xf32>
  %12 = tensorop.reshape %x : tensor<6xf32>
  // CHECK: tensorop.transpose %x permutation = [-1, 0] : tensor<3x2xf32>
  %13 = tensorop.transpose %x permutation = [-1, 0]
  // CHECK: tensorop.broadcast %v : tensor<0x3xf32>
  %14 = tensorop.broadcast %v : tensor<0x3xf32>
  // CHECK: tensorop.slice %x starts = [0, -1] stops = [9, -4] steps = [1, -2] : tensor<2x2xf32>
  %15 = tensorop.slice %x starts = [0, -1] stops = [9, -4] steps = [1, -2]
  // CHECK: tensorop.update %v, %v starts = [2] stops = [-4] steps = [-1] : tensor<3xf32>
  %16 = tensorop.update %v, %v starts = [2] stops = [-4] steps = [-1]
  // CHECK: tensorop.strided %v offset = 0 strides = [1, 1] : tensor<2x2xf32>
  %17 = tensorop.strided %v offset = 0 strides = [1, 1] : tensor<2x2xf32>
  // CHECK: tensorop.place %v, %v offset = 2 strides = [-1] : tensor<3xf32>
  %18 = tensorop.place %v, %v offset = 2 strides = [-1]
  // CHECK: tensorop.concat %x, %x axis = -1 : tensor<2x6xf32>
  %19 = tensorop.concat %x, %x axis = -1
  // CHECK: tensorop.roll %x shifts = [0, -1] : tensor<2x3xf32>
  %20 = tensorop.roll %x shifts = [0, -1]
  // CHECK: tensorop.pad %v, %s before = [1] after = [2] : tensor<6xf32>
  %21 = tensorop.pad %v, %s before = [1] after = [2]
  // CHECK: tensorop.matmul %x, %v : tensor<2xf32>
  %22 = tensorop.matmul %x, %v
  // CHECK: tensorop.dot %v, %v : tensor<f32>
  %23 = tensorop.dot %v, %v
  // CHECK: tensorop.outer %x, %v : tensor<6x3xf32>
  %24 = tensorop.outer %x, %v
  // CHECK: tensorop.conv %image, %image padding = [2, 3] strides = [2] : tensor<1x1x3xf32>
  %25 = tensorop.conv %image, %image padding = [2, 3] strides = [2]
  // CHECK: tensorop.gather %x, %i axis = 1 : tensor<2x4xf32>
  %26 = tensorop.gather %x, %i axis = 1
  // CHECK: tensorop.scatter add %i, %i, %i axis = 0 : tensor<4xi32>
  %27 = tensorop.scatter add %i, %i, %i axis = 0
  // CHECK: tensorop.wrap_index %i size = 7 : tensor<4xi64>
  %28 = tensorop.wrap_index %i size = 7
  // CHECK: tensorop.argsort %x axis = 0 : tensor<2x3xi64>
  %29 = tensorop.argsort %x axis = 0
  // CHECK: tensorop.sort %x axis = 1 : tensor<2x3xf32>
  %sorted = tensorop.sort %x axis = 1
  // CHECK: tensorop.searchsorted right %v, %x : tensor<2x3xi64>
  %30 = tensorop.searchsorted right %v, %x
  // CHECK: tensorop.split %x sizes = [1, 2] axis = 1 : tensor<2x1xf32>, tensor<2x2xf32>
  %left, %right = tensorop.split %x sizes = [1, 2] axis = 1
  // CHECK: tensorop.zip_with %x, %v : tensor<2x3xi1>
  %zipped = tensorop.zip_with %x, %v (%a: f32, %b: f32) {
    %less = tensorop.scalar lt %a, %b
    tensorop.yield %less
  }
  // CHECK: tensorop.fold %v, %x : tensor<3xf32>
  %folded = tensorop.fold %v, %x (%total: f32, %next: f32) {
    %scaled = tensorop.scalar fma %total, %h, %next
    tensorop.yield %scaled
  }
  func.return
}
