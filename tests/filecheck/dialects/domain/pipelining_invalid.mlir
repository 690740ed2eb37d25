// RUN: gaia-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: a pipeline buffer is a shared [stages, rows, columns]
domain.func @k grid = [1] group = [128] outputs = 0 (%x: memref<2x8x8xf32>) {
  domain.release %x
}

// -----

// CHECK: the region must take (!opnode.below<2>), not (!opnode.below<3>)
domain.func @k grid = [1] group = [128] outputs = 0 {
  %ring = domain.shared : memref<2x8x8xf32>
  %slot = domain.fill %ring (%into: !opnode.below<3>) {
    domain.yield
  }
}

// -----

// CHECK: a turn begins and ends in one block
domain.func @k grid = [1] group = [256] outputs = 0 {
  domain.turn begin
}

// -----

// CHECK: domain.barrier cannot stand in a turn
domain.func @k grid = [1] group = [256] outputs = 0 {
  domain.turn begin
  domain.barrier
  domain.turn end
}

// -----

// CHECK: expected a tile of f32 whose threads hold pairs of adjacent columns
domain.func @k grid = [1] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %spread = domain.broadcast %one : !domain.tile<8xf32, "r2 t4:1">
  %pairs = domain.pair f16 %spread
}

// -----

// CHECK: a relay has no state and no guards
domain.func @k grid = [1] group = [128] outputs = 0 (%x: f32) {
  %y = domain.when %x [] relay = true (%z: f32) {
    domain.yield %z
  }
}
