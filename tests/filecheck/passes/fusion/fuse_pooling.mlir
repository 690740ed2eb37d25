// RUN: gaia-opt %s -p 'expand-classes,fuse-barriers{target=sm_90a},fuse-pooling{target=sm_90a}' | filecheck %s

func.func @main(%x: tensor<8x64x18x18xf16>, %w: tensor<64x64x3x3xf16>, %bias: tensor<64xf16>) -> tensor<8x64x8x8xf16> {
  %image = opnode.conv2d %x, %w, %bias
  %y = opnode.pool2d max %image kh = 2 kw = 2 stride_h = 2 stride_w = 2
  func.return %y : tensor<8x64x8x8xf16>
}

// CHECK:         opnode.fused {{.*}} members = "conv2d pool2d" : tensor<8x64x8x8xf16>
// CHECK-COUNT-4:   opnode.accumulate sum
// CHECK-NOT:     opnode.fused
