// RUN: gaia-opt %s --split-input-file -p 'gaia-pipeline{target=opencl-cpu until=domain}' | filecheck %s
// RUN: gaia-opt %s --split-input-file -p 'gaia-pipeline{target=opencl-cpu}' -t opencl | filecheck %s --check-prefix=C

// A small map is one group. Its whole vectors have no guard, and its tail has one that is known at compile time.

func.func @main(%x: tensor<1003xf32>) -> tensor<1003xf32> {
  %y = tensorop.unary neg %x
  func.return %y : tensor<1003xf32>
}

// CHECK:      domain.func @neg grid = [1] group = [1]
// CHECK:        domain.for [62]
// CHECK-NEXT:     domain.load %0[{{.*}}] : !domain.tile<16xf32, "r16">
// CHECK:        domain.load %0[{{.*}} + 992] if ({{.*}} < 11)
// CHECK:      domain.call @neg %x reuses = [0, 0]

// C:      void gaia_neg(
// C:        for (
// C:          const float16 [[X:v[0-9]+]] = LOAD(__global, float, 16, p0
// C-NEXT:     const float16 {{v[0-9]+}} = -[[X]];

// -----

// A transpose is a tile of 16 x 16, which shuffles turn.

func.func @main(%x: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %y = tensorop.transpose %x permutation = [1, 0]
  func.return %y : tensor<512x512xf32>
}

// CHECK:      domain.func @transpose
// CHECK:        domain.load {{.*}} : !domain.tile<16x16xf32, "r16, r16">
// CHECK-NEXT:   domain.store

// C:          void gaia_transpose(
// C-COUNT-64:   PICK(float16
// C-NOT:        PICK(
// C:          void gaia_softmax(

// -----

// A long row is walked three times, and its exponentials are kept for the last.

func.func @main(%x: tensor<512x4096xf32>) -> tensor<512x4096xf32> {
  %y = opnode.softmax %x axis = 1
  func.return %y : tensor<512x4096xf32>
}

// CHECK:      domain.func @softmax
// CHECK-NEXT:   [[KEPT:%.*]] = domain.shared : memref<4096xf32>
// CHECK:        domain.prefetch %0
// CHECK:        domain.reduce max
// CHECK:        domain.elementwise exp
// CHECK:        domain.store {{.*}}, [[KEPT]]
// CHECK:        domain.reduce sum
// CHECK-NOT:    domain.elementwise exp
// CHECK:        domain.load [[KEPT]]
// CHECK:      domain.call

// -----

// Columns go in strips, whose running states are in memory.

func.func @main(%x: tensor<512x4096xf32>) -> tensor<512x4096xf32> {
  %y = opnode.softmax %x axis = 0
  func.return %y : tensor<512x4096xf32>
}

// CHECK:      domain.func @softmax grid = [8]
// CHECK:        domain.shared : memref<512xf32>
// CHECK:        domain.load %0{{.*}} : !domain.tile<64x1xf32, "r64, 1">
// CHECK-NOT:    domain.reduce
// CHECK:      domain.call

// -----

// A product packs panels of its right operand, reads the left in place, and keeps 6 x 64 sums in registers.

func.func @main(%a: tensor<768x512xf32>, %b: tensor<512x1024xf32>) -> tensor<768x1024xf32> {
  %c = opnode.matmul %a, %b
  func.return %c : tensor<768x1024xf32>
}

// CHECK:         domain.func @matmul
// CHECK:           [[PANELS:%.*]] = domain.shared : memref<4x256x64xf32>
// CHECK:           domain.store {{.*}}, [[PANELS]]
// CHECK-COUNT-6:   domain.load %0[{{.*}}] : f32
// CHECK-NEXT:      domain.load [[PANELS]]{{.*}} : !domain.tile<64xf32, "r64">
// CHECK-COUNT-6:   domain.elementwise fma
// CHECK-NEXT:      domain.yield

// -----

// Groups divide the columns of scattered rows, so that no merge needs to be indivisible.

func.func @main(%values: tensor<65536x128xf32>, %at: tensor<65536xi32>) -> tensor<65536x128xf32> {
  %0 = opnode.scatter_accum add %values, %at size = 65536
  func.return %0 : tensor<65536x128xf32>
}

// CHECK:      domain.func @scatter{{.*}} grid = [2]
// CHECK-NOT:    combiner
// CHECK:      func.func @main

// -----

// Few bins are private to each group, and merged at its end.

func.func @main(%values: tensor<1048576xf32>, %at: tensor<1048576xi32>) -> tensor<100xf32> {
  %0 = opnode.scatter_accum add %values, %at size = 100
  func.return %0 : tensor<100xf32>
}

// CHECK:      [[BINS:%.*]] = domain.shared : memref<100x1xf32>
// CHECK:      domain.store {{.*}}, [[BINS]]{{.*}} combiner = sum
// CHECK:      domain.store {{.*}} combiner = sum
