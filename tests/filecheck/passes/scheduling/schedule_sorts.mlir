// RUN: gaia-opt %s --split-input-file -p 'schedule-sorts{target=opencl-cpu}' | filecheck %s
// RUN: gaia-opt %s --split-input-file -p 'expand-classes' | filecheck %s --check-prefix=DEFINED

// DEFINED-NOT: opnode.{{(arg)?}}sort

// A short line goes through all its digits in one kernel.

func.func @main(%x: tensor<8x100xi32>) -> tensor<8x100xi64> {
  %y = opnode.argsort %x axis = 1
  func.return %y : tensor<8x100xi64>
}

// CHECK:      %y = domain.call @argsort %x
// CHECK-NEXT: func.return %y

// -----

// A long one is counted and then moved, for each byte of its keys.

func.func @main(%x: tensor<100000xi16>) -> tensor<100000xi64> {
  %y = opnode.argsort %x axis = 0
  func.return %y : tensor<100000xi64>
}

// CHECK:      [[COUNTS:%.+]] = domain.call @argsort %x : tensor<1x8x256xui32>
// CHECK-NEXT: [[RECORDS:%.+]] = domain.call @{{.*}} %x, [[COUNTS]] : tensor<1x100000x2xui32>
// CHECK-NEXT: [[MORE:%.+]] = domain.call @{{.*}} [[RECORDS]] :
// CHECK-NEXT: %y = domain.call @{{.*}} [[RECORDS]], [[MORE]] : tensor<100000xi64>

// -----

// Keys alone are sorted in place. The kernels that merge across chunks take the span's size as a power of two.

func.func @main(%x: tensor<16384xi32>) -> tensor<16384xi32> {
  %y = opnode.sort %x axis = 0
  func.return %y : tensor<16384xi32>
}

// CHECK:      [[CHUNKS:%.+]] = domain.call @sort %x initialized = [0]
// CHECK-NEXT: [[BITS:%.+]] = arith.constant 14 : i32
// CHECK-NEXT: [[MIRRORED:%.+]] = domain.call @{{.*}} [[BITS]], [[CHUNKS]] initialized = [0]
// CHECK-NEXT: %y = domain.call @{{.*}} [[MIRRORED]] initialized = [0]
