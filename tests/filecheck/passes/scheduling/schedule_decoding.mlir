// RUN: gaia-opt %s --split-input-file -p 'gaia-pipeline{target=sm_90a until=domain}' | filecheck %s
// RUN: gaia-opt %s --split-input-file -p 'gaia-pipeline{target=sm_90a until=domain}' | gaia-opt --split-input-file -p 'gaia-pipeline{target=sm_90a until=kernel}' | filecheck %s --check-prefix=KERNEL

// The maps on both sides join the product, whose weights pass through a ring.
func.func @main(%words: tensor<2x160xui32>, %x: tensor<64xf32>) -> tensor<32xf32> {
  %0 = tensorop.unary exp %x : tensor<64xf32>
  %1 = opnode.gemv %words, %0 scheme = q4_0 packed = [32, 64] : tensor<32xf32>
  %2 = tensorop.unary tanh %1 : tensor<32xf32>
  func.return %2 : tensor<32xf32>
}
// CHECK:      domain.func @gemv_exp_tanh grid = [2]
// CHECK:        domain.elementwise exp
// CHECK:        domain.pipeline
// CHECK:          domain.copy {{.*}} once = true
// CHECK:          domain.fragment_mma
// CHECK:        domain.elementwise tanh
// CHECK:      domain.call @gemv_exp_tanh
// CHECK-NEXT: func.return

// KERNEL:     kernel.mma bf16

// -----

// The loader of the second product copies nothing but weights, so it does not wait for the first.
func.func @main(%first: tensor<2x160xui32>, %second: tensor<2112x8192xbf16>, %x: tensor<64xf32>) -> tensor<2112xf32> {
  %0 = opnode.gemv %first, %x scheme = q4_0 packed = [32, 64] : tensor<32xf32>
  %1 = tensorop.broadcast %0 : tensor<256x32xf32>
  %2 = tensorop.reshape %1 : tensor<8192xf32>
  %3 = opnode.gemv %second, %2 scheme = bf16 : tensor<2112xf32>
  func.return %3 : tensor<2112xf32>
}
// CHECK:      domain.pipeline {{.*}}in_flight =

// KERNEL:     kernel.func {{.*}}settled = [0]
// KERNEL-NOT:   await_earlier
// KERNEL:       kernel.bulk_copy {{.*}}once = true
// KERNEL:     } else {
// KERNEL:       kernel.overlap await_earlier
// KERNEL-NEXT:  kernel.overlap allow_later

// -----

// Few heads are split along the keys, and a map merges the parts.
func.func @main(%q: tensor<1x4x64xf32>, %cache: tensor<512x2x64xbf16>, %at: tensor<1xi32>) -> tensor<1x4x64xf32> {
  %0 = opnode.attend %q, %cache, %cache, %at : tensor<1x4x64xf32>
  func.return %0 : tensor<1x4x64xf32>
}
// CHECK:      domain.func @attend grid = [16]
// CHECK:      domain.call @attend {{.*}} : tensor<4x1x4x64xf32>, tensor<4x1x4xf32>
// CHECK-NEXT: domain.call
// CHECK-NEXT: func.return

// -----

// Many vectors meet a matrix that is unpacked first.
func.func @main(%words: tensor<2x160xui32>, %x: tensor<128x64xbf16>) -> tensor<128x32xbf16> {
  %0 = opnode.gemv %words, %x scheme = q4_0 packed = [32, 64] : tensor<128x32xbf16>
  func.return %0 : tensor<128x32xbf16>
}
// CHECK:      domain.call @unpack {{.*}} : tensor<32x64xbf16>
// CHECK-NEXT: domain.call @gemv
