// RUN: gaia-opt %s --split-input-file --verify-diagnostics | filecheck %s

func.func @f() {
  // CHECK: range has rank 1, not 2
  %r = tensorop.constant range [0, 1] : tensor<2x2xi32>
  func.return
}

// -----

func.func @f() {
  // CHECK: the literal of dense must be tensor<3xi32>, not tensor<2xi32>
  %r = tensorop.constant dense [1, 2] : tensor<3xi32>
  func.return
}

// -----

func.func @f() {
  // CHECK: ones takes no diagonal
  %r = tensorop.constant ones diagonal = 1 : tensor<3xi32>
  func.return
}

// -----

func.func @f(%v: tensor<3xf32>) {
  // CHECK: tensor<3xf32> is not a host scalar
  %r = tensorop.splat %v
  func.return
}

// -----

func.func @f(%v: tensor<3xf32>) {
  // CHECK: the input must have shape [], not [3]
  %r = tensorop.item %v
  func.return
}

// -----

func.func @f(%v: tensor<3xf32>) {
  // CHECK: add takes 2 operands, not 1
  %r = tensorop.unary add %v
  func.return
}

// -----

func.func @f(%v: tensor<3xf32>, %i: tensor<4xi32>) {
  // CHECK: shapes [3] and [4] do not broadcast
  %r = tensorop.binary add %v, %i
  func.return
}

// -----

func.func @f(%i: tensor<4xi32>, %s: tensor<f32>) {
  // CHECK: add needs operands of one type, not float32 and int32
  %r = tensorop.binary add %s, %i
  func.return
}

// -----

func.func @f(%v: tensor<3xf32>) {
  // CHECK: the condition of select must be bool, not float32
  %r = tensorop.ternary select %v, %v, %v
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // CHECK: the axes [1, 1] repeat
  %r = tensorop.reduce sum %x axes = [1, -1]
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // CHECK: xor is not defined on float32
  %r = tensorop.reduce_all xor %x
  func.return
}

// -----

func.func @f(%i: tensor<4xi32>) {
  // CHECK: the result must be tensor<i64>, not tensor<i32>
  %r = tensorop.reduce_all sum %i : tensor<i32>
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // CHECK: axis 2 is out of bounds for rank 2
  %r = tensorop.scan sum %x axis = 2
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // CHECK: cannot reshape [2, 3] to [5]
  %r = tensorop.reshape %x : tensor<5xf32>
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // CHECK: [0, 0] is not a permutation of 2 axes
  %r = tensorop.transpose %x permutation = [0, 0]
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // CHECK: cannot broadcast [2, 3] to [3]
  %r = tensorop.broadcast %x : tensor<3xf32>
  func.return
}

// -----

func.func @f(%v: tensor<3xf32>) {
  // CHECK: steps = [0] has a zero
  %r = tensorop.slice %v starts = [0] stops = [3] steps = [0]
  func.return
}

// -----

func.func @f(%v: tensor<3xf32>) {
  // CHECK: the value must have shape [2], not [3]
  %r = tensorop.update %v, %v starts = [1] stops = [3] steps = [1]
  func.return
}

// -----

func.func @f(%v: tensor<3xf32>) {
  // CHECK: the view reaches positions 1 to 3 of 3 elements
  %r = tensorop.strided %v offset = 1 strides = [2] : tensor<2xf32>
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %v: tensor<3xf32>) {
  // CHECK: strides = [0, 1] interleave or overlap for [2, 3]
  %r = tensorop.place %v, %x offset = 0 strides = [0, 1]
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %v: tensor<3xf32>) {
  // CHECK: cannot join [2, 3] and [3] along axis 0
  %r = tensorop.concat %x, %v axis = 0
  func.return
}

// -----

func.func @f(%v: tensor<3xf32>) {
  // CHECK: sizes = [4] do not add up to 3
  %r = tensorop.split %v axis = 0 sizes = [4]
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // CHECK: shifts = [1] must have 2 entries
  %r = tensorop.roll %x shifts = [1]
  func.return
}

// -----

func.func @f(%v: tensor<3xf32>, %s: tensor<f32>) {
  // CHECK: cannot pad by [-1] and [0]
  %r = tensorop.pad %v, %s before = [-1] after = [0]
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // CHECK: cannot multiply [2, 3] by [2, 3]: 3 is not 2
  %r = tensorop.matmul %x, %x
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %v: tensor<3xf32>) {
  // CHECK: expected stacks of matrices, not [2, 3] and [3]
  %r = tensorop.batch_matmul %x, %v
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %v: tensor<3xf32>) {
  // CHECK: expected vectors, not [2, 3] and [3]
  %r = tensorop.dot %x, %v
  func.return
}

// -----

func.func @f(%v: tensor<3xf32>, %i: tensor<4xi32>) {
  // CHECK: the operands must have one element type, not float32 and int32
  %r = tensorop.outer %v, %i
  func.return
}

// -----

func.func @f(%image: tensor<1x4x5xf32>) {
  // CHECK: the channels of input [1, 4, 5] and weight [1, 4, 5] do not make 2 groups
  %r = tensorop.conv %image, %image groups = 2
  func.return
}

// -----

func.func @f(%image: tensor<1x4x5xf32>) {
  // CHECK: a window of 9 does not fit the 5 elements of axis 2
  %r = tensorop.conv %image, %image dilations = [2]
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %v: tensor<3xf32>) {
  // CHECK: indices must be integers, not float32
  %r = tensorop.gather %x, %v axis = 0
  func.return
}

// -----

func.func @f(%v: tensor<3xf32>, %i: tensor<4xi32>) {
  // CHECK: the updates must have shape [4], not [3]
  %r = tensorop.scatter set %v, %i, %v axis = 0
  func.return
}

// -----

func.func @f(%i: tensor<4xi32>) {
  // CHECK: the size cannot be -1
  %r = tensorop.wrap_index %i size = -1
  func.return
}

// -----

func.func @f(%s: tensor<f32>) {
  // CHECK: axis 0 is out of bounds for rank 0
  %r = tensorop.argsort %s axis = 0
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %v: tensor<3xf32>) {
  // CHECK: cannot search a tensor of shape [2, 3]
  %r = tensorop.searchsorted left %x, %v
  func.return
}

// -----

func.func @f(%v: tensor<3xf32>) {
  // CHECK: the region must take (f32), not (i32)
  %r = tensorop.map %v (%a: i32) {
    tensorop.yield %a
  }
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %s: tensor<f32>) {
  // CHECK: the initial value must have shape [3], not []
  %r = tensorop.fold %s, %x (%a: f32, %b: f32) {
    tensorop.yield %a
  }
  func.return
}

// -----

// CHECK: tensorop.scalar: {{.*}}tensor<4xf32>
func.func @f(%x: tensor<4xf32>) {
  %y = tensorop.map %x (%v: f32) {
    %w = tensorop.scalar neg %x
    tensorop.yield %v
  }
  return
}

// -----

// CHECK: tensorop.yield: {{.*}}tensor<4xf32>
func.func @f(%x: tensor<4xf32>) {
  %y = tensorop.map %x (%v: f32) {
    tensorop.yield %x
  }
  return
}
