// RUN: gaia-opt %s --split-input-file -p 'expand-classes,choose-layouts{target=sm_90a}' | filecheck %s

// The images that lead to a convolution get their channels last. The result keeps its order.

func.func @main(%x: tensor<2x32x10x10xf16>, %w: tensor<32x32x3x3xf16>, %bias: tensor<32xf16>) -> tensor<2x32x2x2xf16> {
  %image = opnode.conv2d %x, %w, %bias
  %pooled = opnode.pool2d max %image kh = 2 kw = 2 stride_h = 2 stride_w = 2
  %y = opnode.conv2d %pooled, %w, %bias
  func.return %y : tensor<2x32x2x2xf16>
}

// CHECK: members = conv2d : tensor<2x8x8x32xf16>
// CHECK: members = pool2d : tensor<2x4x4x32xf16>
// CHECK: members = conv2d : tensor<2x32x2x2xf16>

// -----

// A pool that makes a result would have to transpose.

func.func @main(%x: tensor<2x32x10x10xf16>, %w: tensor<32x32x3x3xf16>, %bias: tensor<32xf16>) -> tensor<2x32x4x4xf16> {
  %image = opnode.conv2d %x, %w, %bias
  %y = opnode.pool2d max %image kh = 2 kw = 2 stride_h = 2 stride_w = 2
  func.return %y : tensor<2x32x4x4xf16>
}

// CHECK: members = conv2d : tensor<2x32x8x8xf16>
