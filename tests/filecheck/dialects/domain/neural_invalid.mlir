// RUN: gaia-opt %s --split-input-file --verify-diagnostics | filecheck %s

domain.func @layer grid = [1] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %a = domain.broadcast %one : !domain.tile<2x4xf32, "r2, t4:1">
  // CHECK: cannot multiply 4 columns by 2 rows
  %r = domain.matmul %a, %a : !domain.tile<2x4xf32, "r2, t4:1">
}

// -----

domain.func @layer grid = [1] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %a = domain.broadcast %one : !domain.tile<2x4xf32, "r2, t4:1">
  // CHECK: the result must have shape [2, 2], not [2, 4]
  %r = domain.matmul %a, %a transpose_b = true : !domain.tile<2x4xf32, "r2, t4:1">
}

// -----

domain.func @layer grid = [1] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %a = domain.broadcast %one : !domain.tile<2x4xf32, "r2, t4:1">
  // CHECK: the channels of [1, 1, 2, 4] and [1, 1, 2, 4] do not make 2 groups
  %r = domain.conv2d %a, %a groups = 2 : f32
}

// -----

domain.func @layer grid = [1] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %a = domain.broadcast %one : !domain.tile<2x4xf32, "r2, t4:1">
  // CHECK: depths of 4 and 4 do not make 3 heads
  %r = domain.neural multi_head_attention %a, %a, %a heads = 3 : !domain.tile<2x4xf32, "r2, t4:1">
}

// -----

domain.func @layer grid = [1] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %a = domain.broadcast %one : !domain.tile<2x4xf32, "r2, t4:1">
  // CHECK: shapes [1, 2, 2] and [1, 2, 4] do not broadcast
  %r = domain.neural flash_attention %a, %a, %a, %a : !domain.tile<2x4xf32, "r2, t4:1">
}

// -----

domain.func @layer grid = [1] group = [4] outputs = 0 {
  %one = domain.literal 1.0 : f32
  %a = domain.broadcast %one : !domain.tile<2x4xf32, "r2, t4:1">
  // CHECK: batch_matmul takes no scale
  %r = domain.neural batch_matmul %a, %a scale = 2.0 : !domain.tile<2x4xf32, "r2, t4:1">
}
