// RUN: gaia-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: domain.barrier stands under a domain.when that differs between threads
domain.func @k grid = [2] group = [4] outputs = 0 {
  %lane = domain.iota : !domain.tile<4x!opnode.below<4>, "t4:1">
  domain.when [] if (%lane < 2) {
    domain.barrier
    domain.yield
  }
}

// -----

// CHECK: domain.reduce stands under a domain.for that differs between threads
domain.func @k grid = [2] group = [4] outputs = 0 {
  %lane = domain.iota : !domain.tile<4x!opnode.below<4>, "t4:1">
  %one = domain.literal 1.0 : f32
  %spread = domain.broadcast %one : !domain.tile<4xf32, "t4:1">
  domain.for [%lane] (%step: !opnode.below<4>) {
    %total = domain.reduce sum %spread axis = -1
    domain.yield
  }
}

// -----

// CHECK: layouts <t4:1> and <r4> differ: relayout one
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %spread = domain.broadcast %one : !domain.tile<4xf32, "t4:1">
  %packed = domain.broadcast %one : !domain.tile<4xf32, "r4">
  %sum = domain.elementwise add %spread, %packed
}

// -----

// CHECK: <t8:1> does not fit a group of 4 threads
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %x = domain.broadcast %one : !domain.tile<8xf32, "t8:1">
}

// -----

// CHECK: the threads of t2:1 and t2:1 overlap
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %x = domain.broadcast %one : !domain.tile<2x2xf32, "t2:1, t2:1">
}

// -----

// CHECK: a tile has at most 1024 elements in a thread
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %x = domain.broadcast %one : !domain.tile<2048xf32, "r2048">
}

// -----

// CHECK: 'w4' is not a digit such as r4 or t32:1
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %x = domain.broadcast %one : !domain.tile<4xf32, "w4">
}

// -----

// CHECK: the layout is of [4], not of [8]
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %x = domain.broadcast %one : !domain.tile<8xf32, "r4">
}

// -----

// CHECK: a tile of one element is written as a scalar
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %x = domain.broadcast %one : !domain.tile<1xf32, "1">
}

// -----

// CHECK: a tile holds no float16 values
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %x = domain.elementwise cast %one : f16
}

// -----

// CHECK: unknown operator 'frobnicate'
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %x = domain.elementwise frobnicate %one
}

// -----

// CHECK: an iota varies along its first axis only
domain.func @k grid = [2] group = [4] outputs = 0 {
  %x = domain.iota : !domain.tile<2x2x!opnode.below<2>, "r2, r2">
}

// -----

// CHECK: cannot lay [4] out as [8]
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %spread = domain.broadcast %one : !domain.tile<4xf32, "t4:1">
  %x = domain.relayout %spread : !domain.tile<8xf32, "r8">
}

// -----

// CHECK: a state has one layout
domain.func @k grid = [2] group = [4] outputs = 0 {
  %slot = domain.iota : !domain.tile<4x!opnode.below<4>, "r4">
  %one = domain.literal 1.0 : f32
  %spread = domain.broadcast %one : !domain.tile<4xf32, "t4:1">
  %ranks = domain.index [%slot]
  %x, %y = domain.reduce argmax %spread, %ranks axis = -1
}

// -----

// CHECK: there is no axis 0 from the end
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %spread = domain.broadcast %one : !domain.tile<4xf32, "t4:1">
  %x, %y = domain.scan sum %spread axis = 0
}

// -----

// CHECK: the dimension is 0, 1 or 2, not 3
domain.func @k grid = [2] group = [4] outputs = 0 {
  %x = domain.group_size dimension = 3 : i64
}

// -----

// CHECK: the result must be !opnode.below<2>, not !opnode.below<3>
domain.func @k grid = [2] group = [4] outputs = 0 {
  %x = domain.group_id dimension = 0 : !opnode.below<3>
}

// -----

// CHECK: a position comes from an integer, not float32
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %x = domain.position %one : !opnode.below<3>
}

// -----

// CHECK: the condition must be bool, not int32
domain.func @k grid = [2] group = [4] outputs = 0 {
  %count = domain.literal 1 : i32
  domain.require %count[] message = "never"
}

// -----

// CHECK: expected 1 indices, not 2
domain.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %lane = domain.iota : !domain.tile<4x!opnode.below<4>, "t4:1">
  %x = domain.load %in[0, %lane]
}

// -----

// CHECK: the buffer takes float32, not int32
domain.func @k grid = [2] group = [4] outputs = 1 (%out: memref<64xf32>) {
  %count = domain.literal 1 : i32
  domain.store %count, %out[0]
}

// -----

// CHECK: only outputs and shared buffers can be written
domain.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %one = domain.literal 1.0 : f32
  domain.store %one, %in[0]
}

// -----

// CHECK: a combining store needs elements of 32 or 64 bits
domain.func @k grid = [2] group = [4] outputs = 1 (%bytes: memref<64xi8>) {
  %byte = domain.literal 1 : i8
  domain.store %byte, %bytes[0] combiner = sum
}

// -----

// CHECK: a shared buffer must not be empty
domain.func @k grid = [2] group = [4] outputs = 0 {
  %x = domain.shared : memref<0xf32>
}

// -----

// CHECK: the swizzle is 32, 64 or 128 bytes
domain.func @k grid = [2] group = [4] outputs = 0 {
  %x = domain.shared swizzle = 16 : memref<8x8xf32>
}

// -----

// CHECK: is not whole blocks of 8 rows by 64 bytes
domain.func @k grid = [2] group = [4] outputs = 0 {
  %x = domain.shared swizzle = 64 : memref<8x8xf32>
}

// -----

// CHECK: sizes, strides and box must have one rank
domain.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %matrix = domain.shared : memref<1x4x4xf32>
  domain.copy %in, %matrix[0, 0, 0] offset = 0 sizes = [8, 8] strides = [1] box = [4, 4]
}

// -----

// CHECK: each axis has a positive step
domain.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %matrix = domain.shared : memref<1x4x4xf32>
  domain.copy %in, %matrix[0, 0, 0] offset = 0 sizes = [8, 8] strides = [8, 1] box = [4, 4] steps = [0, 1]
}

// -----

// CHECK: the origin of a copy must be uniform and unguarded
domain.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %matrix = domain.shared : memref<1x4x4xf32>
  %lane = domain.iota : !domain.tile<4x!opnode.below<4>, "t4:1">
  domain.copy %in, %matrix[0, %lane, 0] offset = 0 sizes = [8, 8] strides = [8, 1] box = [4, 4]
}

// -----

// CHECK: a copy goes to a shared [stages, rows, columns]
domain.func @k grid = [2] group = [4] outputs = 1 (%in: memref<64xf32>, %out: memref<64xf32>) {
  domain.copy %in, %out[0, 0, 0] offset = 0 sizes = [8, 8] strides = [8, 1] box = [4, 4]
}

// -----

// CHECK: a copy cannot convert
domain.func @k grid = [2] group = [4] outputs = 0 (%half: memref<64xf16>) {
  %matrix = domain.shared : memref<1x4x4xf32>
  domain.copy %half, %matrix[0, 0, 0] offset = 0 sizes = [8, 8] strides = [8, 1] box = [4, 4]
}

// -----

// CHECK: a box of [2, 4] does not fill a slot of [4, 4]
domain.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %matrix = domain.shared : memref<1x4x4xf32>
  domain.copy %in, %matrix[0, 0, 0] offset = 0 sizes = [8, 8] strides = [8, 1] box = [2, 4]
}

// -----

// CHECK: the view reaches outside its buffer
domain.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %matrix = domain.shared : memref<1x4x4xf32>
  domain.copy %in, %matrix[0, 0, 0] offset = 1 sizes = [8, 8] strides = [8, 1] box = [4, 4]
}

// -----

// CHECK: an operand is a shared [stages, rows, columns]
domain.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %one = domain.literal 1.0 : f32
  %square = domain.broadcast %one : !domain.tile<4x4xf32, "r4, t4:1">
  %matrix = domain.shared : memref<1x4x4xf32>
  %x = domain.mma %square, %in, %matrix[0, 0]
}

// -----

// CHECK: stage indices must be uniform and unguarded
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %square = domain.broadcast %one : !domain.tile<4x4xf32, "r4, t4:1">
  %matrix = domain.shared : memref<1x4x4xf32>
  %lane = domain.iota : !domain.tile<4x!opnode.below<4>, "t4:1">
  %x = domain.mma %square, %matrix, %matrix[%lane, 0]
}

// -----

// CHECK: cannot add [4, 4] x [4, 8] to [4, 4]
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %square = domain.broadcast %one : !domain.tile<4x4xf32, "r4, t4:1">
  %matrix = domain.shared : memref<1x4x4xf32>
  %wide = domain.shared : memref<1x4x8xf32>
  %x = domain.mma %square, %matrix, %wide[0, 0]
}

// -----

// CHECK: a tile operand cannot be transposed
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %square = domain.broadcast %one : !domain.tile<4x4xf32, "r4, t4:1">
  %matrix = domain.shared : memref<1x4x4xf32>
  %x = domain.mma %square, %square, %matrix[0, 0] transpose_left = true
}

// -----

// CHECK: the operands' types differ
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %square = domain.broadcast %one : !domain.tile<4x4xf32, "r4, t4:1">
  %matrix = domain.shared : memref<1x4x4xf32>
  %halves = domain.shared : memref<1x4x4xf16>
  %x = domain.mma %square, %matrix, %halves[0, 0]
}

// -----

// CHECK: products of float32 add up in float32
domain.func @k grid = [2] group = [4] outputs = 0 {
  %count = domain.literal 1 : i32
  %matrix = domain.shared : memref<1x4x4xf32>
  %counts = domain.broadcast %count : !domain.tile<4x4xi32, "r4, t4:1">
  %x = domain.mma %counts, %matrix, %matrix[0, 0]
}

// -----

// CHECK: from 0 to 7 products can be pending
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %square = domain.broadcast %one : !domain.tile<4x4xf32, "r4, t4:1">
  %x = domain.mma_wait %square pending = 8
}

// -----

// CHECK: control flow needs one value in each thread
domain.func @k grid = [2] group = [4] outputs = 0 {
  %slot = domain.iota : !domain.tile<4x!opnode.below<4>, "r4">
  domain.when [] if (%slot < 2) {
    domain.yield
  }
}

// -----

// CHECK: the region must take 1 counters
domain.func @k grid = [2] group = [4] outputs = 0 {
  domain.for [3] {
    domain.yield
  }
}

// -----

// CHECK: a count has no guards
domain.func @k grid = [2] group = [4] outputs = 0 {
  %group = domain.group_id dimension = 0 : !opnode.below<2>
  domain.for [3] if (%group < 1) (%step: !opnode.below<3>) {
    domain.yield
  }
}

// -----

// CHECK: the counter must be able to take 5 values
domain.func @k grid = [2] group = [4] outputs = 0 {
  domain.for [5] (%step: !opnode.below<3>) {
    domain.yield
  }
}

// -----

// CHECK: the unroll factor must be positive
domain.func @k grid = [2] group = [4] outputs = 0 {
  domain.for [3] unroll = 0 (%step: !opnode.below<3>) {
    domain.yield
  }
}

// -----

// CHECK: the region must yield (f32), not ()
domain.func @k grid = [2] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %x = domain.for %one[3] : f32 (%step: !opnode.below<3>, %state: f32) {
    domain.yield
  }
}

// -----

// CHECK: a pipeline has the same count in every thread
domain.func @k grid = [2] group = [4] outputs = 0 {
  %lane = domain.iota : !domain.tile<4x!opnode.below<4>, "t4:1">
  domain.pipeline [%lane] (%i: !opnode.below<3>, %j: !opnode.below<2>) {
    domain.yield
  } (%k: !opnode.below<3>, %l: !opnode.below<2>) {
    domain.yield
  }
}

// -----

// CHECK: a grid is one to three positive sizes, not [0]
domain.func @k grid = [0] group = [4] outputs = 0 {
}

// -----

// CHECK: a grid of [1, 70000, 1] is past the limit
domain.func @k grid = [1, 70000] group = [4] outputs = 0 {
}

// -----

// CHECK: a group of 20000 threads is past the limit
domain.func @k grid = [1] group = [20000] outputs = 0 {
}

// -----

// CHECK: there are more outputs than parameters
domain.func @k grid = [1] group = [4] outputs = 1 {
}

// -----

// CHECK: each output must be a buffer
domain.func @k grid = [1] group = [4] outputs = 1 (%x: f32) {
}

// -----

// CHECK: cannot be spread over a cluster of 3
domain.func @k grid = [1] group = [4] outputs = 0 cluster = 3 {
}

// -----

// CHECK: only reductions and scans reach across a cluster
domain.func @k grid = [1] group = [64] outputs = 0 cluster = 2 {
  %x = domain.shared : memref<4xf32>
}

// -----

// CHECK: domain.barrier must stand in a domain.func
domain.barrier

// -----

// CHECK: each initialized output needs an operand
func.func @main(%x: tensor<4xf32>) {
  %y = domain.call @k %x initialized = [0, 0] : tensor<5xf32>
  func.return
}

// -----

// CHECK: there is no output 1
func.func @main(%x: tensor<4xf32>) {
  %y = domain.call @k %x initialized = [1] : tensor<5xf32>
  func.return
}

// -----

// CHECK: output 0 must have the type of its initial value; got output = {{.*}}, init = tensor<4xf32>
func.func @main(%x: tensor<4xf32>) {
  %y = domain.call @k %x initialized = [0] : tensor<5xf32>
  func.return
}

// -----

// CHECK: `reuses` lists pairs
func.func @main(%x: tensor<4xf32>) {
  %y = domain.call @k %x reuses = [0] : tensor<5xf32>
  func.return
}

// -----

// CHECK: cannot pair 1 and 0
func.func @main(%x: tensor<4xf32>) {
  %y = domain.call @k %x reuses = [1, 0] : tensor<5xf32>
  func.return
}

// -----

// CHECK: output 0 cannot reuse input 0
func.func @main(%x: tensor<4xf32>) {
  %y = domain.call @k %x reuses = [0, 0] : tensor<5xf32>
  func.return
}

// -----

// CHECK: domain.prefetch: expected 1 indices, not 2
domain.func @k grid = [2] group = [4] outputs = 1 (%out: memref<4xf32>) {
  %lane = domain.iota : !domain.tile<4x!opnode.below<4>, "t4:1">
  domain.prefetch %out[%lane, 0]
}

// -----

// CHECK: only u64 elements can be awaited
domain.func @k grid = [2] group = [4] outputs = 1 (%out: memref<4xf32>) {
  %lane = domain.iota : !domain.tile<4x!opnode.below<4>, "t4:1">
  %x = domain.await %out[%lane]
}

// -----

// CHECK: the counter must be i32; got buffer = memref<{{.*}}f32>
domain.func @k grid = [2] group = [4] outputs = 1 (%out: memref<4xf32>) {
  %lane = domain.iota : !domain.tile<4x!opnode.below<4>, "t4:1">
  %x = domain.ticket %out[%lane] : !domain.tile<4xi32, "t4:1">
}

// -----

// CHECK: a thread must hold adjacent elements of a shifted axis
domain.func @k grid = [1] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %spread = domain.broadcast %one : !domain.tile<8xf32, "r2 t4:1">
  %moved = domain.shift %spread axis = -1 distance = 1
}

// -----

// CHECK: only 2 of 4 threads hold distinct elements
domain.func @k grid = [1] group = [4] outputs = 1 (%counts: memref<1xi32>) {
  %taken = domain.ticket %counts[0] : !domain.tile<2xi32, "t2:1">
}

// -----

// CHECK: the counter must be in an output
domain.func @k grid = [1] group = [4] outputs = 0 (%counts: memref<1xi32>) {
  %taken = domain.ticket %counts[0] : !domain.tile<4xi32, "t4:1">
}

// -----

// CHECK: expected six u32 fragments and four f32 accumulators
domain.func @multiply grid = [1] group = [32] outputs = 1 (%y: memref<4xf32>) {
  %zero = domain.literal 0.0 : f32
  %sum = domain.fragment_mma %zero : f32
}
