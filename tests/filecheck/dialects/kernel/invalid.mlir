// RUN: gaia-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: a thread cannot hold f16
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %x = kernel.literal 1.0 : f16
}

// -----

// CHECK: vectors of 2 and 4 lanes do not mix
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %one = kernel.literal 1.0 : f32
  %pair = kernel.pack %one, %one
  %four = kernel.pack %pair, %pair
  %x = kernel.apply add %pair, %four
}

// -----

// CHECK: sigmoid must be expanded at this tier
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %one = kernel.literal 1.0 : f32
  %x = kernel.apply sigmoid %one
}

// -----

// CHECK: the parts of a vector must have one element type
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %one = kernel.literal 1.0 : f32
  %zero = kernel.literal 0 : i32
  %x = kernel.pack %one, %zero
}

// -----

// CHECK: cannot pick [2] from 2 lanes
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %one = kernel.literal 1.0 : f32
  %pair = kernel.pack %one, %one
  %x = kernel.pick %pair lanes = [2]
}

// -----

// CHECK: there is no dimension 1
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %x = kernel.id lane dimension = 1
}

// -----

// CHECK: a shuffle moves 32 or 64 bits, not bool
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %flag = kernel.literal true : i1
  %zero = kernel.literal 0 : i32
  %x = kernel.shuffle xor %flag, %zero
}

// -----

// CHECK: cannot reduce f32: use shuffles
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %one = kernel.literal 1.0 : f32
  %x = kernel.subgroup_reduce sum %one
}

// -----

// CHECK: the buffer must not be empty
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %x = kernel.private : memref<0xf32>
}

// -----

// CHECK: the offset must be a multiple of 16
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %x = kernel.shared offset = 4 : memref<4xf32>
}

// -----

// CHECK: only shared buffers have peers
kernel.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %zero = kernel.literal 0 : i32
  %x = kernel.peer %in, %zero
}

// -----

// CHECK: the literal must fill the table
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %x = kernel.constant dense [1.0] : memref<2xf32>
}

// -----

// CHECK: an offset is i32 or i64, not f32
kernel.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %one = kernel.literal 1.0 : f32
  %x = kernel.load %in, %one
}

// -----

// CHECK: the buffer's elements are float32, not int32
kernel.func @k grid = [2] group = [4] outputs = 1 (%out: memref<64xf32>) {
  %zero = kernel.literal 0 : i32
  kernel.store %zero, %out, %zero
}

// -----

// CHECK: memory moves [1, 2, 4, 8, 16] lanes, not 3
kernel.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %zero = kernel.literal 0 : i32
  %x = kernel.load %in, %zero : vector<3xf32>
}

// -----

// CHECK: constant memory cannot be written
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %one = kernel.literal 1.0 : f32
  %table = kernel.constant dense [1.0] : memref<1xf32>
  %zero = kernel.literal 0 : i32
  kernel.store %one, %table, %zero
}

// -----

// CHECK: an atomic works on 32 or 64 bits, not on int8
kernel.func @k grid = [2] group = [4] outputs = 1 (%bytes: memref<64xi8>) {
  %byte = kernel.literal 0 : i8
  %zero = kernel.literal 0 : i32
  kernel.atomic sum %byte, %bytes, %zero
}

// -----

// CHECK: no atomic max on float32
kernel.func @k grid = [2] group = [4] outputs = 1 (%out: memref<64xf32>) {
  %one = kernel.literal 1.0 : f32
  %zero = kernel.literal 0 : i32
  kernel.atomic max %one, %out, %zero
}

// -----

// CHECK: no atomic on vector<8xf32>
kernel.func @k grid = [2] group = [4] outputs = 1 (%out: memref<64xf32>) {
  %one = kernel.literal 1.0 : f32
  %pair = kernel.pack %one, %one
  %four = kernel.pack %pair, %pair
  %zero = kernel.literal 0 : i32
  %eight = kernel.pack %four, %four
  kernel.atomic sum %eight, %out, %zero
}

// -----

// CHECK: an atomic works on 32 or 64 bits
kernel.func @k grid = [2] group = [4] outputs = 1 (%bytes: memref<64xi8>) {
  %zero = kernel.literal 0 : i32
  %word = kernel.literal 0 : ui32
  %x = kernel.compare_exchange %bytes, %zero, %word, %word
}

// -----

// CHECK: the expected and desired bits must be ui32
kernel.func @k grid = [2] group = [4] outputs = 1 (%out: memref<64xf32>) {
  %zero = kernel.literal 0 : i32
  %one = kernel.literal 1.0 : f32
  %x = kernel.compare_exchange %out, %zero, %one, %one
}

// -----

// CHECK: threads must be a multiple of 32; got threads = {{[0-9]+}}
kernel.func @k grid = [2] group = [4] outputs = 0 {
  kernel.barrier threads = 5
}

// -----

// CHECK: a group has barriers 0 to 15
kernel.func @k grid = [2] group = [4] outputs = 0 {
  kernel.barrier number = 16
}

// -----

// CHECK: a cluster's barrier takes all threads
kernel.func @k grid = [2] group = [4] outputs = 0 {
  kernel.barrier threads = 32 cluster = true
}

// -----

// CHECK: an async copy goes to shared memory
kernel.func @k grid = [2] group = [4] outputs = 1 (%in: memref<64xf32>, %out: memref<64xf32>) {
  %zero = kernel.literal 0 : i32
  kernel.async_copy %in, %zero, %out, %zero elements = 4
}

// -----

// CHECK: an async copy cannot convert
kernel.func @k grid = [2] group = [4] outputs = 0 (%half: memref<64xf16>) {
  %zero = kernel.literal 0 : i32
  %shared = kernel.shared offset = 0 : memref<64xf32>
  kernel.async_copy %half, %zero, %shared, %zero elements = 4
}

// -----

// CHECK: an async copy moves 4, 8 or 16 bytes, not 12
kernel.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %zero = kernel.literal 0 : i32
  %shared = kernel.shared offset = 0 : memref<64xf32>
  kernel.async_copy %in, %zero, %shared, %zero elements = 3
}

// -----

// CHECK: the count of pending batches cannot be negative
kernel.func @k grid = [2] group = [4] outputs = 0 {
  kernel.async_wait pending = -1
}

// -----

// CHECK: expected an even number of f32 lanes
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %one = kernel.literal 1.0 : f32
  %x = kernel.pair f16 %one
}

// -----

// CHECK: the buffer must be in shared memory
kernel.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %x = kernel.shared_address %in
}

// -----

// CHECK: a fragment has 16-bit elements
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %shared = kernel.shared offset = 0 : memref<64xf32>
  %zero = kernel.literal 0 : i32
  %x = kernel.load_matrix %shared, %zero
}

// -----

// CHECK: expected 4 accumulators, not 1
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %word = kernel.literal 0 : ui32
  %words = kernel.pack %word, %word
  %fragment = kernel.pack %words, %words
  %one = kernel.literal 1.0 : f32
  %x = kernel.mma f16 %fragment, %words, %one
}

// -----

// CHECK: the accumulators are 4 to 128 f32 lanes in steps of 4
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %one = kernel.literal 1.0 : f32
  %pair = kernel.pack %one, %one
  %descriptor = kernel.literal 0 : ui64
  %x = kernel.group_mma f16 %pair, %descriptor, %descriptor
}

// -----

// CHECK: the left operand is a descriptor or a fragment
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %one = kernel.literal 1.0 : f32
  %pair = kernel.pack %one, %one
  %four = kernel.pack %pair, %pair
  %word = kernel.literal 0 : ui32
  %words = kernel.pack %word, %word
  %descriptor = kernel.literal 0 : ui64
  %x = kernel.group_mma f16 %four, %words, %descriptor
}

// -----

// CHECK: expected accumulators and fragments
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %zero = kernel.literal 0 : i32
  %x = kernel.mma_begin %zero
}

// -----

// CHECK: from 0 to 7 batches can be pending
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %one = kernel.literal 1.0 : f32
  %pair = kernel.pack %one, %one
  %four = kernel.pack %pair, %pair
  %x = kernel.mma_wait %four pending = 8
}

// -----

// CHECK: accumulators are f32
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %zero = kernel.literal 0 : i32
  %x = kernel.mma_wait %zero pending = 0
}

// -----

// CHECK: a thread has 24 to 256 registers, in steps of 8
kernel.func @k grid = [2] group = [4] outputs = 0 {
  kernel.registers inc count = 100
}

// -----

// CHECK: mbarriers are u64
kernel.func @k grid = [2] group = [4] outputs = 0 {
  %shared = kernel.shared offset = 0 : memref<64xf32>
  %zero = kernel.literal 0 : i32
  kernel.signal_arrive %shared, %zero
}

// -----

// CHECK: a box has 1 to 5 coordinates
kernel.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %signals = kernel.shared offset = 0 : memref<2xui64>
  %zero = kernel.literal 0 : i32
  %map = kernel.describe %in offset = 0 sizes = [64] strides = [1] box = [4] swizzle = 0
  %shared = kernel.shared offset = 0 : memref<64xf32>
  kernel.bulk_copy %signals, %zero, %map, %shared, %zero
}

// -----

// CHECK: each axis has a step, and the first is 1
kernel.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %x = kernel.describe %in offset = 0 sizes = [8, 8] strides = [1, 8] box = [4, 4] steps = [2, 1] swizzle = 0
}

// -----

// CHECK: a step is from 1 to 8
kernel.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %x = kernel.describe %in offset = 0 sizes = [8, 8] strides = [1, 8] box = [4, 4] steps = [1, 9] swizzle = 0
}

// -----

// CHECK: sizes, strides and box have one rank, from 1 to 5
kernel.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %x = kernel.describe %in offset = 0 sizes = [8] strides = [1, 8] box = [4, 4] swizzle = 0
}

// -----

// CHECK: sizes and strides are positive, and the first stride is 1
kernel.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %x = kernel.describe %in offset = 0 sizes = [8, 8] strides = [2, 8] box = [4, 4] swizzle = 0
}

// -----

// CHECK: must be multiples of 16 bytes
kernel.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %x = kernel.describe %in offset = 1 sizes = [8, 8] strides = [1, 8] box = [4, 4] swizzle = 0
}

// -----

// CHECK: a box of [4, 300] is past 256 a side
kernel.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %x = kernel.describe %in offset = 0 sizes = [8, 8] strides = [1, 8] box = [4, 300] swizzle = 0
}

// -----

// CHECK: the swizzle is 0, 32, 64 or 128 bytes
kernel.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %x = kernel.describe %in offset = 0 sizes = [8, 8] strides = [1, 8] box = [4, 4] swizzle = 16
}

// -----

// CHECK: the map reaches outside its buffer
kernel.func @k grid = [2] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %x = kernel.describe %in offset = 4 sizes = [8, 8] strides = [1, 8] box = [4, 4] swizzle = 0
}

// -----

// CHECK: a kernel that overlaps must run await_earlier before it accesses memory
kernel.func @k overlaps = true grid = [1] group = [4] outputs = 0 (%in: memref<64xf32>) {
  %zero = kernel.literal 0 : i32
  %x = kernel.load %in, %zero
  kernel.overlap await_earlier
}

// -----

// CHECK: threads must be a multiple of 32, from 32 to 1024
kernel.func @k grid = [2] group = [4] outputs = 1 (%out: memref<4xf32>) {
  %zero = kernel.literal 0 : i32
  kernel.meet %zero threads = 5
}

// -----

// CHECK: the counter must be i32; got buffer = memref<{{.*}}f32>
kernel.func @k grid = [2] group = [4] outputs = 1 (%out: memref<4xf32>) {
  %zero = kernel.literal 0 : i32
  %x = kernel.ticket %out, %zero
}

// -----

// CHECK: only u64 elements can be polled
kernel.func @k grid = [2] group = [4] outputs = 1 (%out: memref<4xf32>) {
  %zero = kernel.literal 0 : i32
  %x = kernel.poll %out, %zero
}

// -----

// CHECK: an offset is i32 or i64, not f32
kernel.func @k grid = [2] group = [4] outputs = 1 (%out: memref<4xf32>) {
  %one = kernel.literal 1.0 : f32
  kernel.prefetch %out, %one
}
