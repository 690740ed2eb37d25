// RUN: gaia-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: a shift has one offset for each axis
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = opnode.fused parallel = 1 : tensor<8xf32> (%i: !opnode.below<8>) {
    %here = opnode.load %x[%i] : f32
    %next = opnode.shift %here offsets = [0, 1]
    opnode.store %next[%i] output = 0
  }
  func.return %0 : tensor<8xf32>
}

// -----

// CHECK: a shift must be directly inside a fused node with no reduction axes
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = opnode.fused parallel = 0 : tensor<8xf32> (%i: !opnode.below<8>) {
    %here = opnode.load %x[%i] : f32
    %next = opnode.shift %here offsets = [1]
    opnode.store %next[%i] output = 0
  }
  func.return %0 : tensor<8xf32>
}

// -----

// CHECK: this opnode.store cannot stand in a node with shifts
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = opnode.fused %x parallel = 1 initialized = [0] : tensor<8xf32> (%i: !opnode.below<8>) {
    %here = opnode.load %x[%i] : f32
    %next = opnode.shift %here offsets = [1]
    opnode.store %next[%i] output = 0 combiner = sum
  }
  func.return %0 : tensor<8xf32>
}
