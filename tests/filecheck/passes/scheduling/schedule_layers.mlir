// RUN: gaia-opt %s --split-input-file -p 'expand-classes,schedule-layers{target=sm_90a}' | filecheck %s

func.func @narrow(%x: tensor<65536x64xf16>, %a: tensor<64x32xf16>, %b: tensor<32x64xf16>) -> tensor<65536x64xf16> {
  %0 = opnode.matmul %x, %a
  %1 = opnode.matmul %0, %b
  func.return %1 : tensor<65536x64xf16>
}
// CHECK:      domain.func @matmul
// CHECK:        domain.barrier
// CHECK:        domain.fill
// CHECK:        domain.mma
// CHECK-NOT:    domain.store
// CHECK:        domain.mma
// CHECK:        domain.store
// CHECK:      func.func @narrow
// CHECK-NEXT:   %[[result:.*]] = domain.call @matmul %x, %a, %b
// CHECK-NEXT:   func.return %[[result]]

// -----

// A row of 512 does not fit a thread's registers.
func.func @wide(%x: tensor<65536x64xf16>, %a: tensor<64x512xf16>, %b: tensor<512x64xf16>) -> tensor<65536x64xf16> {
  %0 = opnode.matmul %x, %a
  %1 = opnode.matmul %0, %b
  func.return %1 : tensor<65536x64xf16>
}
// CHECK:         func.func @wide
// CHECK-COUNT-2:   opnode.fused
