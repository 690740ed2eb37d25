// RUN: gaia-opt %s --verify-diagnostics | filecheck %s

kernel.func @early grid = [1] group = [32] outputs = 1 overlaps = true (%y: memref<32xi32>) {
  %thread = kernel.id thread
  kernel.store %thread, %y, %thread
  kernel.overlap await_earlier
}

// CHECK: a kernel that overlaps must run await_earlier before it accesses memory
