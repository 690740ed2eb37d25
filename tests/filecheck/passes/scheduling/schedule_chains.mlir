// RUN: gaia-opt %s --split-input-file -p 'tensorop-to-opnode,expand-classes,fuse-barriers{target=sm_90a},schedule-chains{target=sm_90a}' | filecheck %s

// Four stages need two exchanges through one padded buffer: the inverse starts with what each thread holds.
func.func @convolve(%x: tensor<1024x256xcomplex<f32>>, %w: tensor<256xcomplex<f32>>) -> tensor<1024x256xcomplex<f32>> {
  %0 = opnode.fft %x
  %1 = tensorop.binary mul %0, %w : tensor<1024x256xcomplex<f32>>
  %2 = opnode.fft %1 inverse = true
  func.return %2 : tensor<1024x256xcomplex<f32>>
}
// CHECK:         domain.func @fft_mul grid = [256] group = [64]
// CHECK-NEXT:      domain.shared : memref<1084xcomplex<f32>>
// CHECK-NOT:       domain.shared
// CHECK-COUNT-3:   domain.barrier
// CHECK-NOT:       domain.barrier
// CHECK:         func.func @convolve
// CHECK-NOT:       opnode.fused
// CHECK:           %[[result:.*]] = domain.call @fft_mul
// CHECK-NEXT:      func.return %[[result]]

// -----

// A signal that is longer than shared memory takes two sweeps.
func.func @long(%x: tensor<1048576xcomplex<f32>>) -> tensor<1048576xcomplex<f32>> {
  %0 = opnode.fft %x
  func.return %0 : tensor<1048576xcomplex<f32>>
}
// CHECK-LABEL:   func.func @long
// CHECK-COUNT-2:   domain.call
// CHECK-NEXT:      func.return

// -----

// A reduction is no stage, and a single map is no chain.
func.func @short(%x: tensor<64x8xf32>) -> tensor<5xcomplex<f32>> {
  %0 = opnode.reduce sum %x axis = 0 : tensor<8xf32>
  %1 = tensorop.unary cast %0 : tensor<8xcomplex<f32>>
  %2 = opnode.fft %1
  %3 = opnode.slice %2 offset = 0 len = 5
  func.return %3 : tensor<5xcomplex<f32>>
}
// CHECK-LABEL: func.func @short
// CHECK:         opnode.accumulate sum
