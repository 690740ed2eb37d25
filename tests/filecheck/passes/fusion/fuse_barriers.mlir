// RUN: gaia-opt %s --split-input-file -p 'tensorop-to-opnode,fuse-elementwise,expand-classes,fuse-barriers{target=sm_90a}' | filecheck %s

// Axes that every access uses together become one.
func.func @merged(%x: tensor<4x8x16xf32>, %y: tensor<16xf32>) -> tensor<4x8x16xf32> {
  %0 = opnode.elementwise add %x, %y : tensor<4x8x16xf32>
  func.return %0 : tensor<4x8x16xf32>
}
// CHECK-LABEL: @merged
// CHECK-NEXT:  opnode.fused parallel = 2 {{.*}} (%{{.*}}: !opnode.below<32>, %{{.*}}: !opnode.below<16>)

// -----

// Views only change the indices of a load, and an axis that they divide is split.
func.func @views(%x: tensor<6x20xf32>) -> tensor<120xf32> {
  %0 = opnode.transpose %x permutation = [1, 0] : tensor<20x6xf32>
  %1 = tensorop.reshape %0 : tensor<120xf32>
  %2 = opnode.elementwise exp %1 : tensor<120xf32>
  func.return %2 : tensor<120xf32>
}
// CHECK-LABEL: @views
// CHECK-NEXT:  members = "transpose reshape exp" {{.*}} (%[[i:.*]]: !opnode.below<20>, %[[j:.*]]: !opnode.below<6>)
// CHECK-NEXT:    opnode.load %x[%[[j]], %[[i]]]
// CHECK-NEXT:    opnode.apply exp
// CHECK-NEXT:    opnode.store %{{.*}}[%[[i]] * 6 + %[[j]]]

// -----

// Reductions over one row and the maps between them are one node, which loads its input once.
func.func @softmax(%x: tensor<512x256xf32>) -> tensor<512x256xf32> {
  %0 = opnode.reduce max %x axis = 1 : tensor<512xf32>
  %1 = tensorop.reshape %0 : tensor<512x1xf32>
  %2 = opnode.elementwise sub %x, %1 : tensor<512x256xf32>
  %3 = opnode.elementwise exp %2 : tensor<512x256xf32>
  %4 = opnode.reduce sum %3 axis = 1 : tensor<512xf32>
  %5 = tensorop.reshape %4 : tensor<512x1xf32>
  %6 = opnode.elementwise div %3, %5 : tensor<512x256xf32>
  func.return %6 : tensor<512x256xf32>
}
// CHECK-LABEL: @softmax
// CHECK-NEXT:  opnode.fused parallel = 1 members = "max reshape sub exp sum reshape div" : tensor<512x256xf32> (
// CHECK-NEXT:    opnode.load %x
// CHECK-NEXT:    opnode.accumulate max
// CHECK-NEXT:    opnode.apply sub
// CHECK-NEXT:    %[[weight:.*]] = opnode.apply exp
// CHECK-NEXT:    opnode.accumulate sum %[[weight]]
// CHECK-NOT:     opnode.load
// CHECK:         opnode.apply div %[[weight]]

// -----

// A contraction takes an epilogue, but the arithmetic that feeds it is stored. It keeps its mark.
func.func @contraction(%a: tensor<64x32xf32>, %b: tensor<32x48xf32>) -> tensor<64x48xf32> {
  %0 = opnode.elementwise exp %a : tensor<64x32xf32>
  %1 = opnode.matmul %0, %b tc = false : tensor<64x48xf32>
  %2 = opnode.elementwise relu %1 : tensor<64x48xf32>
  func.return %2 : tensor<64x48xf32>
}
// CHECK-LABEL: @contraction
// CHECK-NEXT:  opnode.fused parallel = 1 members = exp
// CHECK:       opnode.fused parallel = 2 members = "matmul relu" attributes {gaia.no_tensor_cores}

// -----

// A gather that is read only in part is stored, since every one of its indices must be checked.
func.func @checked(%x: tensor<100xf32>, %indices: tensor<8xi64>) -> tensor<4xf32> {
  %0 = tensorop.gather %x, %indices axis = 0 : tensor<8xf32>
  %1 = opnode.slice %0 offset = 0 len = 4 : tensor<4xf32>
  func.return %1 : tensor<4xf32>
}
// CHECK-LABEL: @checked
// CHECK-NEXT:  members = gather {{.*}} !opnode.below<8>)
// CHECK:         opnode.require
// CHECK:       members = slice

// -----

// A node cannot join its producer when another kernel must run between them.
func.func @cycle(%a: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %0 = opnode.matmul %a, %a : tensor<64x64xf32>
  %1 = opnode.matmul %0, %a : tensor<64x64xf32>
  %2 = opnode.elementwise add %0, %1 : tensor<64x64xf32>
  func.return %2 : tensor<64x64xf32>
}
// CHECK-LABEL: @cycle
// CHECK-NEXT:  members = matmul
// CHECK:       members = "matmul add"

// -----

// The body of a loop is fused like any block.
func.func @loop(%x: tensor<64x64xf32>, %start: index, %stop: index, %step: index) -> tensor<64x64xf32> {
  %0 = scf.for %i = %start to %stop step %step iter_args(%u = %x) -> (tensor<64x64xf32>) {
    %1 = opnode.transpose %u permutation = [1, 0] : tensor<64x64xf32>
    %2 = opnode.elementwise add %1, %x : tensor<64x64xf32>
    scf.yield %2 : tensor<64x64xf32>
  }
  func.return %0 : tensor<64x64xf32>
}
// CHECK-LABEL: @loop
// CHECK-NEXT:  scf.for
// CHECK-NEXT:    %[[next:.*]] = opnode.fused parallel = 2 members = "transpose add"
// CHECK:         scf.yield %[[next]]

// -----

// A row of one element does not become the row of the node that it joins.
func.func @short_row(%x: tensor<8x64xf32>) -> tensor<8xf32> {
  %0 = opnode.reduce max %x axis = 1 : tensor<8xf32>
  %1 = opnode.fused parallel = 1 : tensor<8xf32> (%i: !opnode.below<8>, %r: !opnode.below<1>) {
    %2 = opnode.load %0[%i] : f32
    %3 = opnode.accumulate sum %2 : f32
    opnode.store %3[%i] output = 0
  }
  func.return %1 : tensor<8xf32>
}
// CHECK-LABEL: @short_row
// CHECK:       %[[largest:.*]] = opnode.accumulate max
// CHECK-NEXT:  opnode.store %[[largest]]
