// RUN: gaia-opt %s --split-input-file --verify-diagnostics | filecheck %s

func.func @main(%x: tensor<4x32xf32>, %n: tensor<4xi32>) {
  // CHECK: add needs operands of one type, not float32 and int32
  opnode.elementwise add %x, %n
  func.return
}

// -----

func.func @main(%n: tensor<4xi32>) {
  // CHECK: int32 cannot hold an alpha of 0.5
  opnode.elementwise scale %n alpha = 0.5
  func.return
}

// -----

func.func @main(%x: tensor<4x32xf32>) {
  // CHECK: exp takes no alpha
  opnode.elementwise exp %x alpha = 2.0
  func.return
}

// -----

func.func @main(%x: tensor<4x32xf32>) {
  // CHECK: cannot multiply 32 columns by 4 rows
  opnode.matmul %x, %x
  func.return
}

// -----

func.func @main(%q: tensor<9x18xui8>, %v: tensor<32xf32>) {
  // CHECK: a row of 18 is not whole q8_0 blocks of 34
  opnode.gemv %q, %v scheme = q8_0
  func.return
}

// -----

func.func @main(%x: tensor<4x32xf32>, %v: tensor<32xf32>) {
  // CHECK: q4_0 is stored as uint8, not float32
  opnode.gemv %x, %v scheme = q4_0
  func.return
}

// -----

func.func @main(%t: tensor<4x2xui32>, %n: tensor<4xi32>) {
  // CHECK: ternary weights, and no others, come with a tensor of scales
  opnode.gather_dequant %t, %n scheme = ternary
  func.return
}

// -----

func.func @main(%t: tensor<4x2xui32>, %n: tensor<4xi32>, %x: tensor<4x32xf32>) {
  // CHECK: the scales must have shape [4, 2], not [4, 32]
  opnode.gather_dequant %t, %n, %x scheme = ternary block = 16
  func.return
}

// -----

func.func @main(%x: tensor<4x32xf32>) {
  // CHECK: expected complex elements, not float32
  opnode.fft %x
  func.return
}

// -----

func.func @main(%e: tensor<0xf32>) {
  // CHECK: an empty axis has no max
  opnode.reduce max %e axis = 0
  func.return
}

// -----

func.func @main(%x: tensor<4x32xf32>) {
  // CHECK: cannot broadcast [4, 32] to [32]
  opnode.broadcast %x shape = [32]
  func.return
}

// -----

func.func @main(%x: tensor<4x32xf32>) {
  // CHECK: axis 2 is out of bounds for rank 2
  opnode.softmax %x axis = 2
  func.return
}

// -----

func.func @main(%x: tensor<4x32xf32>) {
  // CHECK: advection takes 2 operands, not 1
  opnode.stencil advection %x axis = 0
  func.return
}

// -----

func.func @main(%v: tensor<32xf32>, %n: tensor<4xi32>) {
  // CHECK: 4 indices cannot place values of shape [32]
  opnode.scatter_accum add %v, %n size = 3
  func.return
}

// -----

func.func @main(%x: tensor<4x32xf32>) {
  // CHECK: cannot find the 5 nearest of 4 points
  opnode.neighbor knn %x, %x k_or_r = 5
  func.return
}

// -----

func.func @main(%x: tensor<4x32xf32>) {
  // CHECK: native3d takes up to 3 coordinates, not 32
  opnode.neighbor range %x, %x k_or_r = 1 capacity = 2 enc = native3d
  func.return
}

// -----

func.func @main(%v: tensor<32xf32>) {
  // CHECK: [30:33] ends past the 32 elements of the input
  opnode.slice %v offset = 30 len = 3
  func.return
}

// -----

func.func @main(%x: tensor<4x32xf32>, %n: tensor<4xi32>) {
  // CHECK: an axis of 32 is not whole heads of 6
  opnode.rope %x, %n head_dim = 6
  func.return
}

// -----

func.func @main(%image: tensor<1x3x8x8xf32>) {
  // CHECK: a window of [9, 1] does not fit an image of [8, 8]
  opnode.pool2d max %image kh = 9 kw = 1
  func.return
}

// -----

func.func @main(%x: tensor<4x32xf32>) {
  // CHECK: the image must have rank 4, not shape [4, 32]
  opnode.resize2d %x h_out = 1 w_out = 1
  func.return
}

// -----

func.func @main(%image: tensor<1x3x8x8xf32>, %v: tensor<32xf32>) {
  // CHECK: the bias must have shape [1], not [32]
  opnode.conv2d %image, %image, %v
  func.return
}

// -----

func.func @main(%x: tensor<4x32xf32>) {
  // CHECK: [1, 1] is not a permutation of 2 axes
  opnode.transpose %x permutation = [1, 1]
  func.return
}

// -----

// CHECK: a real signal of 8 needs a last axis of 5, not 8
func.func @spectrum(%z: tensor<8xcomplex<f32>>) {
  opnode.fft %z inverse = true real = 8
  func.return
}

// -----

// CHECK: 32 x 128 q4_0 weights pack as tensor<2x288xui32>, not tensor<2x160xui32>
func.func @main(%words: tensor<2x160xui32>, %x: tensor<128xf32>) {
  %0 = opnode.gemv %words, %x scheme = q4_0 packed = [32, 128] : tensor<32xf32>
  func.return
}

// -----

// CHECK: only a packed matrix can be unpacked
func.func @main(%blocks: tensor<32x36xui8>) {
  %0 = opnode.unpack %blocks scheme = q4_0 : tensor<32x64xf32>
  func.return
}

// -----

// CHECK: a row of 35 is not whole q4_0 blocks of 18
func.func @main(%blocks: tensor<32x35xui8>) {
  %0 = opnode.repack %blocks scheme = q4_0 : tensor<2x160xui32>
  func.return
}

// -----

// CHECK: 4 query heads do not divide among 3 key heads
func.func @main(%q: tensor<1x4x8xf32>, %cache: tensor<16x3x8xf32>, %at: tensor<1xi32>) {
  %0 = opnode.attend %q, %cache, %cache, %at : tensor<1x4x8xf32>
  func.return
}
