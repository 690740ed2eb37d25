// RUN: gaia-opt %s --split-input-file -p 'gaia-pipeline{target=sm_90a until=opnode}' | filecheck %s
// RUN: gaia-opt %s --split-input-file -p 'gaia-pipeline{target=sm_90a until=domain}' | filecheck %s --check-prefix=TILES

func.func @attention(%q: tensor<4096x128xf16>, %k: tensor<1024x128xf16>, %v: tensor<1024x128xf16>) -> tensor<4096x128xf16> {
  %turned = tensorop.transpose %k permutation = [1, 0]
  %scores = opnode.matmul %q, %turned
  %weights = opnode.softmax %scores axis = 1
  %result = opnode.matmul %weights, %v
  func.return %result : tensor<4096x128xf16>
}
// CHECK:      func.func @attention
// CHECK-NEXT:   opnode.fused parallel = 2
// CHECK:          %[[dot:.*]] = opnode.loop
// CHECK-NEXT:       opnode.load %q
// CHECK-NEXT:       opnode.load %k
// CHECK:          opnode.accumulate max %[[dot]]
// CHECK:          opnode.apply to_f16
// CHECK:          opnode.load %v
// CHECK-NOT:    opnode.fused
// CHECK:        func.return

// Both products start before the softmax, which waits only for the first.
// TILES:      domain.for
// TILES:        domain.fill
// TILES:        domain.mma
// TILES-NOT:    domain.mma_wait
// TILES:        domain.mma %
// TILES:        domain.mma_wait %{{.*}} pending = 1
// TILES:        domain.reduce max
// TILES:        domain.mma_wait %{{.*}} pending = 0

// -----

// Keys whose depth is not contiguous are stored again.
func.func @across(%q: tensor<256x64xf16>, %k: tensor<64x256xf16>, %v: tensor<256x64xf16>) -> tensor<256x64xf16> {
  %scores = opnode.matmul %q, %k
  %weights = opnode.softmax %scores axis = 1
  %result = opnode.matmul %weights, %v
  func.return %result : tensor<256x64xf16>
}
// CHECK:      func.func @across
// CHECK-NEXT:   %[[keys:.*]] = opnode.fused parallel = 2 members = pack : tensor<1x256x64xf16>
// CHECK:        opnode.loop
// CHECK:          opnode.load %[[keys]]

// -----

// Weights that are a result must be stored anyway.
func.func @kept(%q: tensor<256x64xf16>, %k: tensor<64x256xf16>, %v: tensor<256x64xf16>) -> (tensor<256x64xf16>, tensor<256x256xf16>) {
  %scores = opnode.matmul %q, %k
  %weights = opnode.softmax %scores axis = 1
  %result = opnode.matmul %weights, %v
  func.return %result, %weights : tensor<256x64xf16>, tensor<256x256xf16>
}
// CHECK:     func.func @kept
// CHECK-NOT:   opnode.loop
