// RUN: gaia-opt %s --split-input-file -p 'gaia-pipeline{target=sm_90a until=opnode}' | filecheck %s

// Rows of an odd length are padded. The other operand is a view already.

func.func @main(%a: tensor<512x1001xbf16>, %b: tensor<1001x512xbf16>) -> tensor<512x512xbf16> {
  %c = tensorop.matmul %a, %b
  func.return %c : tensor<512x512xbf16>
}

// CHECK:      %[[PACKED:.*]] = opnode.fused {{.*}} members = pack : tensor<1x512x1024xbf16>
// CHECK:      members = matmul
// CHECK-DAG:    opnode.load %[[PACKED]][0,
// CHECK-DAG:    opnode.load %b[

// -----

// Arguments of a convolution are copied with their channels last. What one makes for the next is stored so at once.

func.func @main(%x: tensor<8x64x14x14xf16>, %w: tensor<64x64x3x3xf16>, %bias: tensor<64xf16>) -> tensor<8x64x10x10xf16> {
  %h = opnode.conv2d %x, %w, %bias
  %y = opnode.conv2d %h, %w, %bias
  func.return %y : tensor<8x64x10x10xf16>
}

// CHECK-DAG:  members = pack : tensor<8x14x14x64xf16>
// CHECK-DAG:  members = pack : tensor<64x3x3x64xf16>
// CHECK:      members = conv2d : tensor<8x12x12x64xf16>
// CHECK-NOT:  members = pack
// CHECK:      members = conv2d : tensor<8x64x10x10xf16>

// -----

// A large f32 product is six of bf16 parts. The plain one follows, and stores only if a part could not be exact.

func.func @main(%a: tensor<2048x2048xf32>, %b: tensor<2048x2048xf32>) -> tensor<2048x2048xf32> {
  %c = tensorop.matmul %a, %b
  func.return %c : tensor<2048x2048xf32>
}

// CHECK-COUNT-2: members = pack : tensor<3x2048x2048xbf16>, tensor<i32>
// CHECK:         %[[QUICK:.*]] = opnode.fused {{.*}} members = matmul
// CHECK-COUNT-6:   opnode.accumulate sum
// CHECK:         opnode.fused %[[QUICK]] {{.*}} initialized = [0]
// CHECK:           opnode.store {{.*}} if (%{{.*}} >= 1)
