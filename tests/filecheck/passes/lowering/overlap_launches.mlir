// RUN: gaia-opt %s -p 'overlap-launches{target=sm_90a}' | filecheck %s
// RUN: gaia-opt %s -p 'overlap-launches{target=sm_80}' | filecheck %s --check-prefix=AMPERE

kernel.func @fill grid = [1] group = [32] outputs = 1 (%y: memref<32xi32>) {
  %thread = kernel.id thread
  kernel.store %thread, %y, %thread
}

// CHECK:      kernel.func @fill {{.*}}overlaps = true
// CHECK-NEXT:   kernel.overlap allow_later
// CHECK-NEXT:   kernel.id thread
// CHECK-NEXT:   kernel.overlap await_earlier
// CHECK-NEXT:   kernel.store

// AMPERE-NOT: overlap
