// RUN: gaia-opt %s --split-input-file -p 'gaia-pipeline{target=sm_90a until=opnode},schedule{target=sm_90a}' | filecheck %s

// A map takes whole vectors, and may write over its input. The odd elements at the end are the first group's.

func.func @main(%x: tensor<1000003xf32>) -> tensor<1000003xf32> {
  %y = tensorop.unary neg %x
  func.return %y : tensor<1000003xf32>
}

// CHECK:      domain.func @neg
// CHECK:        domain.iota : !domain.tile<{{.*}}t128:1 r4">
// CHECK:        domain.store {{.*}} < 1000000)
// CHECK:        domain.when
// CHECK:          domain.store {{.*}} + 1000000] if
// CHECK:      domain.call @neg %x reuses = [0, 0]

// -----

// A transposed input is read along its own rows, and then turned.

func.func @main(%x: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %y = tensorop.transpose %x permutation = [1, 0]
  func.return %y : tensor<512x512xf32>
}

// CHECK:      domain.load {{.*}} : !domain.tile<64x64xf32, "t16:1 r4, r4 t16:16">
// CHECK-NEXT: domain.relayout {{.*}} : !domain.tile<64x64xf32, "r4 t16:16, t16:1 r4">
// CHECK-NEXT: domain.store

// -----

// A row that fits in registers is read once.

func.func @main(%x: tensor<4096x4096xbf16>) -> tensor<4096x4096xbf16> {
  %y = opnode.softmax %x axis = 1
  func.return %y : tensor<4096x4096xbf16>
}

// CHECK:      domain.func @softmax grid = [4096] group = [128]
// CHECK:        domain.load {{.*}} : !domain.tile<4096xf32, "r4 t128:1 r8">
// CHECK-NOT:    domain.load
// CHECK:        domain.reduce max
// CHECK-NOT:    domain.load
// CHECK:        domain.reduce sum
// CHECK-NOT:    domain.load
// CHECK:        domain.store

// -----

// A longer one takes the registers of a cluster.

func.func @main(%x: tensor<256x65536xf32>) -> tensor<256x65536xf32> {
  %y = opnode.softmax %x axis = 1
  func.return %y : tensor<256x65536xf32>
}

// CHECK:      domain.func @softmax grid = [256] group = [2048] {{.*}} cluster = 8
// CHECK-NOT:    domain.for
// CHECK:      func.func @main

// -----

// Threads run across the columns that they reduce.

func.func @main(%x: tensor<2048x65536xf32>) -> tensor<65536xf32> {
  %y = tensorop.reduce max %x axes = [0]
  func.return %y : tensor<65536xf32>
}

// CHECK:      domain.for
// CHECK:        domain.load {{.*}} : !domain.tile<128x{{[0-9]+}}xf32, "t32:1 r4, t{{[0-9]+}}:32 r4">
// CHECK:      domain.reduce max

// -----

// A long scan is one pass: each group publishes its total, and awaits those before it.

func.func @main(%x: tensor<1048576xf32>) -> tensor<1048576xf32> {
  %y = tensorop.scan sum %x axis = 0
  func.return %y : tensor<1048576xf32>
}

// CHECK:      domain.scan sum
// CHECK:      domain.store {{.*}} combiner = or
// CHECK:      domain.await
// CHECK:      func.func @main
// CHECK-NEXT:   domain.call @flag
// CHECK-NEXT:   domain.call @zeros
// CHECK-NEXT:   domain.call @scan {{.*}} initialized = [1, 2]

// -----

// A product of plain matrices is a pipeline of copies, with the epilogue on the accumulators.

func.func @main(%a: tensor<4096x4096xbf16>, %b: tensor<4096x4096xbf16>) -> tensor<4096x4096xbf16> {
  %c = tensorop.matmul %a, %b
  %y = tensorop.unary relu %c
  func.return %y : tensor<4096x4096xbf16>
}

// CHECK:      domain.shared swizzle = 128 : memref<4x128x64xbf16>
// CHECK:      domain.shared swizzle = 128 : memref<4x64x256xbf16>
// CHECK:      domain.pipeline
// CHECK:        domain.copy {{.*}} box = [128, 64]
// CHECK:        domain.copy {{.*}} box = [64, 256]
// CHECK:        domain.mma
// CHECK-NEXT:   domain.mma_wait {{.*}} pending = 1
// CHECK:      domain.elementwise {{relu|max}}
// CHECK:      domain.store

// -----

// Equal nodes share a kernel.

func.func @main(%x: tensor<64x64xf32>, %y: tensor<64x64xf32>) -> (tensor<64x64xf32>, tensor<64x64xf32>) {
  %a = tensorop.matmul %x, %y
  %b = tensorop.matmul %a, %y
  func.return %a, %b : tensor<64x64xf32>, tensor<64x64xf32>
}

// CHECK:      domain.func @matmul
// CHECK-NOT:  domain.func
// CHECK:      domain.call @matmul %x, %y
// CHECK-NEXT: domain.call @matmul
