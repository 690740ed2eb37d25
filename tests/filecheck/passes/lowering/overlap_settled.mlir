// RUN: gaia-opt %s -p 'overlap-launches{target=sm_90a}' | filecheck %s

kernel.func @first grid = [1] group = [32] outputs = 1 (%w: memref<32xi32>, %y: memref<32xi32>) {
  %thread = kernel.id thread
  %weight = kernel.load %w, %thread : i32
  kernel.store %weight, %y, %thread
}
kernel.func @second grid = [1] group = [32] outputs = 1 (%x: memref<32xi32>, %w: memref<32xi32>, %y: memref<32xi32>) {
  %thread = kernel.id thread
  %input = kernel.load %x, %thread : i32
  %weight = kernel.load %w, %thread : i32
  %sum = kernel.apply add %input, %weight
  kernel.store %sum, %y, %thread
}
func.func @main(%w: memref<32xi32>, %x: memref<32xi32>, %y: memref<32xi32>) {
  domain.launch @first %w, %x
  domain.launch @second %x, %w, %y
  func.return
}

// Another program may still be writing the weights, so the first kernel waits before it lets the second start.
// CHECK:      kernel.func @first
// CHECK-NEXT:   kernel.id thread
// CHECK-NEXT:   kernel.overlap await_earlier
// CHECK-NEXT:   kernel.overlap allow_later

// CHECK:      kernel.func @second {{.*}}settled = [1]
// CHECK-NEXT:   kernel.overlap allow_later
// CHECK-NEXT:   kernel.id thread
// CHECK-NEXT:   %weight = kernel.load
// CHECK-NEXT:   kernel.overlap await_earlier
// CHECK-NEXT:   %input = kernel.load
