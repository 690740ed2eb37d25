// RUN: gaia-opt %s --split-input-file -p 'tensorop-to-opnode,expand-classes,fuse-stencils{target=sm_90a}' | filecheck %s
// RUN: gaia-opt %s --split-input-file -p 'gaia-pipeline{target=sm_90a until=domain}' | filecheck %s --check-prefix TILES

// Two steps load their input once, and find neighbours by shifts.
func.func @steps(%u: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %0 = opnode.stencil divergence %u axis = 0 boundary = wrap
  %1 = opnode.stencil divergence %0 axis = 1
  func.return %1 : tensor<512x512xf32>
}
// CHECK-LABEL: @steps
// CHECK-NEXT:  opnode.fused
// CHECK-NEXT:    %[[u:.*]] = opnode.load %u[
// CHECK-NEXT:    opnode.shift %[[u]] offsets = [1, 0]
// CHECK-NEXT:    opnode.shift %[[u]] offsets = [-1, 0]
// CHECK:         %[[right:.*]] = opnode.shift %{{.*}} offsets = [0, 1]
// CHECK-NEXT:    %[[inside:.*]] = opnode.holds [] if (%{{.*}} < 511)
// CHECK:         opnode.apply select %[[inside]], %[[right]]
// CHECK-NOT:   opnode.fused
// CHECK:       func.return

// Rows come from the state of a loop, and columns from shifts of the tile.
// TILES:       domain.for
// TILES:         domain.shift %{{.*}} axis = -1 distance = 1
// TILES-LABEL: func.func @steps

// -----

// One step stays a map, which can fuse with a reduction.
func.func @single(%u: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %0 = opnode.stencil laplacian %u axis = 0
  func.return %0 : tensor<512x512xf32>
}
// CHECK-LABEL: @single
// CHECK-NOT:   opnode.shift
// CHECK:       func.return

// -----

// A loop goes by whole kernels, and the rounds that remain follow it.
func.func @loop(%start: tensor<4096xf32>) -> tensor<4096xf32> {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %steps = arith.constant 100 : index
  %end = scf.for %step = %zero to %steps step %one iter_args(%u = %start) -> (tensor<4096xf32>) {
    %next = opnode.stencil laplacian %u axis = 0 boundary = wrap
    scf.yield %next : tensor<4096xf32>
  }
  func.return %end : tensor<4096xf32>
}
// CHECK-LABEL: @loop
// CHECK:       %[[stop:.*]] = arith.constant 96
// CHECK-NEXT:  %[[rounds:.*]] = arith.constant 16
// CHECK-NEXT:  %[[most:.*]] = scf.for %{{.*}} = %zero to %[[stop]] step %[[rounds]]
// CHECK-NEXT:    opnode.fused
// CHECK-NOT:     opnode.fused
// CHECK:         scf.yield
// CHECK:       opnode.fused
// CHECK-NEXT:    opnode.load %[[most]]
// CHECK-NEXT:    opnode.shift
