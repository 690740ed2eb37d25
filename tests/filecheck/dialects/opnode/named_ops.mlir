// RUN: GAIA_ROUNDTRIP

// Result types are inferred, and printed.
func.func @main(%x: tensor<4x32xf32>, %v: tensor<32xf32>, %z: tensor<4x6xcomplex<f32>>, %rows: tensor<4xi32>,
                %q: tensor<9x18xui8>, %image: tensor<1x3x8x8xf16>, %w: tensor<5x3x3x3xf16>, %position: i32) {
  // CHECK: opnode.elementwise axpy %x, %v alpha = 2.0 : tensor<4x32xf32>
  %0 = opnode.elementwise axpy %x, %v alpha = 2.0
  // CHECK: opnode.matmul %x, %x trans_b = true tc = false : tensor<4x4xf32>
  %1 = opnode.matmul %x, %x trans_b = true tc = false
  // CHECK: opnode.gemv %q, %v scheme = q4_0 : tensor<9xf32>
  %2 = opnode.gemv %q, %v scheme = q4_0
  // CHECK: opnode.fft %z inverse = true : tensor<4x6xcomplex<f32>>
  %3 = opnode.fft %z inverse = true
  // CHECK: opnode.reduce l2 %z axis = -1 : tensor<4xf32>
  %4 = opnode.reduce l2 %z axis = -1
  // CHECK: opnode.gather_dequant %q, %rows scheme = q4_0 block = 32 : tensor<4x32xf32>
  %5 = opnode.gather_dequant %q, %rows scheme = q4_0 block = 32
  // CHECK: opnode.broadcast %v shape = [2, 32] : tensor<2x32xf32>
  %6 = opnode.broadcast %v shape = [2, 32]
  // CHECK: opnode.softmax %x axis = 0 : tensor<4x32xf32>
  %7 = opnode.softmax %x axis = 0
  // CHECK: opnode.stencil advection %x, %v halo = 2 boundary = wrap axis = 1 : tensor<4x32xf32>
  %8 = opnode.stencil advection %x, %v axis = 1 halo = 2 boundary = wrap
  // CHECK: opnode.scatter_accum max %x, %rows size = 7 : tensor<7x32xf32>
  %9 = opnode.scatter_accum max %x, %rows size = 7
  // CHECK: opnode.neighbor frnn %x, %x k_or_r = 0.5 capacity = 3 : tensor<4x3xi64>, tensor<4xi64>
  %10, %11 = opnode.neighbor frnn %x, %x k_or_r = 0.5 capacity = 3
  // CHECK: opnode.slice %x offset = 30 len = 5 : tensor<5xf32>
  %12 = opnode.slice %x offset = 30 len = 5
  // CHECK: opnode.rope %x, %position head_dim = 16 mode = 1 : tensor<4x32xf32>
  %13 = opnode.rope %x, %position head_dim = 16 mode = 1
  // CHECK: opnode.pool2d max %image kh = 3 kw = 2 stride_h = 2 : tensor<1x3x3x7xf16>
  %14 = opnode.pool2d max %image kh = 3 kw = 2 stride_h = 2
  // CHECK: opnode.resize2d %image h_out = 5 w_out = 16 : tensor<1x3x5x16xf16>
  %15 = opnode.resize2d %image h_out = 5 w_out = 16
  // CHECK: opnode.conv2d %image, %w pad_h = 1 : tensor<1x5x8x6xf16>
  %16 = opnode.conv2d %image, %w pad_h = 1
  // CHECK: opnode.transpose %x permutation = [1, 0] : tensor<32x4xf32>
  %17 = opnode.transpose %x permutation = [1, 0]
  func.return
}
