// RUN: gaia-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: 3 of 2 axes are parallel
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 3 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %v = opnode.load %x[%i, %j]
  }
  return
}

// -----

// CHECK: output 0 must have the type of its initial value; got output = {{.*}}, init = tensor<4x8xf32>
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused %x parallel = 1 initialized = [0] : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %v = opnode.load %x[%i, %j]
  }
  return
}

// -----

// CHECK: each output must be stored or initialized
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %v = opnode.load %x[%i, %j]
  }
  return
}

// -----

// CHECK: arith.constant cannot stand in a fused node
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %c = arith.constant 1 : i32
  }
  return
}

// -----

// CHECK: opnode.apply uses a value from outside the node
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %v = opnode.apply neg %a
  }
  return
}

// -----

// CHECK: expected 2 indices, not 1
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %v = opnode.load %x[%i]
  }
  return
}

// -----

// CHECK: a fused node holds no float16 values
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %v = opnode.load %x[%i, %j]
    %h = opnode.apply cast %v : f16
  }
  return
}

// -----

// CHECK: a scalar literal is one number
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %v = opnode.literal [1.0, 2.0] : f32
  }
  return
}

// -----

// CHECK: there is no output 1
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %v = opnode.load %x[%i, %j]
    opnode.store %v[%i] output = 1
  }
  return
}

// -----

// CHECK: the output takes float32, not int64
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %n = opnode.index [%i]
    opnode.store %n[%i] output = 0
  }
  return
}

// -----

// CHECK: xor is not defined on float32
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %v = opnode.load %x[%i, %j]
    opnode.store %v[%i] output = 0 combiner = xor
  }
  return
}

// -----

// CHECK: a combining store cannot vary along the reduction axes
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %v = opnode.load %x[%i, %j]
    opnode.store %v[%i] output = 0 combiner = sum
  }
  return
}

// -----

// CHECK: a combining store needs an initialized output
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %v = opnode.load %x[%i, %j]
    %s = opnode.accumulate sum %v
    opnode.store %s[%i] output = 0 combiner = sum
  }
  return
}

// -----

// CHECK: opnode.prefix: {{.*}}argmax
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %v = opnode.load %x[%i, %j]
    %s = opnode.prefix argmax %v
  }
  return
}

// -----

// CHECK: opnode.accumulate must stand directly in a fused node
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %v = opnode.load %x[%i, %j]
    %l = opnode.loop %v : f32 (%k: !opnode.below<2>, %s: f32) {
      %t = opnode.accumulate sum %s
      opnode.yield %t
    }
  }
  return
}

// -----

// CHECK: an index value must be an integer; got dtype = float32
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %n = opnode.index [%i] : f32
  }
  return
}

// -----

// CHECK: expected 0 indices, not 1
func.func @f(%x: tensor<4x8xf32>, %a: f32) {
  %y = opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %n = opnode.holds [%i] if (%j < 3)
  }
  return
}

// -----

// CHECK: opnode.load reaches index 8 on axis 1 of tensor<4x8xf32>
func.func @f(%x: tensor<4x8xf32>) {
  %y = opnode.fused parallel = 2 : tensor<4x8xf32> (%i: !opnode.below<4>, %j: !opnode.below<8>) {
    %v = opnode.load %x[%i, %j + 1]
    opnode.store %v[%i, %j] output = 0
  }
  return
}

// -----

// CHECK: opnode.store takes an axis or a position as a number: use opnode.index
func.func @main() -> tensor<4xi64> {
  %y = opnode.fused parallel = 1 : tensor<4xi64> (%i: !opnode.below<4>) {
    opnode.store %i[%i] output = 0
  }
  return %y : tensor<4xi64>
}

// -----

// CHECK: the state of a loop that settles must start with a bool
func.func @no_flag() -> tensor<f32> {
  %y = opnode.fused parallel = 0 : tensor<f32> {
    %zero = opnode.literal 0.0 : f32
    %last = opnode.loop %zero settles = true : f32 (%step: !opnode.below<4>, %x: f32) {
      opnode.yield %x
    }
    opnode.store %last [] output = 0
  }
  func.return %y : tensor<f32>
}
