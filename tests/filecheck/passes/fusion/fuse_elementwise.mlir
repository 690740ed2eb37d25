// RUN: gaia-opt %s --split-input-file -p fuse-elementwise | filecheck %s

// Connected ops are one node. A broadcast operand is a load, and a value that is read outside is another output.
func.func @group(%x: tensor<4x8xf32>, %y: tensor<8xf32>) -> (tensor<4x8xf32>, tensor<4x8xf32>) {
  %0 = opnode.elementwise add %x, %y : tensor<4x8xf32>
  %1 = opnode.elementwise relu %0 : tensor<4x8xf32>
  %2 = opnode.elementwise tanh %1 : tensor<4x8xf32>
  func.return %0, %2 : tensor<4x8xf32>, tensor<4x8xf32>
}
// CHECK-LABEL: @group
// CHECK-NEXT:  opnode.fused parallel = 2 members = "add relu tanh"
// CHECK-SAME:    (%[[i:.*]]: !opnode.below<4>, %[[j:.*]]: !opnode.below<8>)
// CHECK:         opnode.load %y[%[[j]]]
// CHECK-NEXT:    %[[sum:.*]] = opnode.apply add
// CHECK:         opnode.store %[[sum]][%[[i]], %[[j]]] output = 0
// CHECK-NEXT:    opnode.store {{.*}} output = 1

// -----

// A barrier stays, and the ops on either side of it stay apart, although one reads the other.
func.func @barrier(%x: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %0 = opnode.elementwise exp %x : tensor<8x8xf32>
  %1 = opnode.matmul %0, %x : tensor<8x8xf32>
  %2 = opnode.elementwise add %0, %1 : tensor<8x8xf32>
  func.return %2 : tensor<8x8xf32>
}
// CHECK-LABEL: @barrier
// CHECK-NEXT:  opnode.fused parallel = 2 members = exp
// CHECK:       opnode.matmul
// CHECK-NEXT:  opnode.fused parallel = 2 members = add

// -----

// An op joins its users across a barrier that does not depend on it. An op of another shape is a group of its own.
func.func @across(%x: tensor<8x8xf32>, %y: tensor<8xf32>) -> tensor<8x8xf32> {
  %0 = opnode.elementwise exp %x : tensor<8x8xf32>
  %1 = opnode.elementwise sigmoid %y : tensor<8xf32>
  %2 = opnode.matmul %x, %x : tensor<8x8xf32>
  %3 = opnode.elementwise add %0, %2 : tensor<8x8xf32>
  %4 = opnode.elementwise mul %3, %1 : tensor<8x8xf32>
  func.return %4 : tensor<8x8xf32>
}
// CHECK-LABEL: @across
// CHECK-NEXT:  opnode.fused parallel = 1 members = sigmoid
// CHECK:       opnode.matmul
// CHECK-NEXT:  opnode.fused parallel = 2 members = "exp add mul"
