// RUN: gaia-opt %s --split-input-file -p 'domain-to-kernel{target=sm_90a}' | filecheck %s --check-prefixes=CHECK,HOPPER
// RUN: gaia-opt %s --split-input-file -p 'domain-to-kernel{target=opencl-gpu}' | filecheck %s --check-prefixes=CHECK,PLAIN

// Adjacent registers become one vector where the address is aligned. Loads of one buffer share their vectors.

domain.func @shifted grid = [1] group = [32] outputs = 1 (%x: memref<132xf32>, %y: memref<128xf32>) {
  %i = domain.iota : !domain.tile<128x!opnode.below<128>, "t32:1 r4">
  %here = domain.load %x[%i]
  %next = domain.load %x[%i + 1]
  %sum = domain.elementwise add %here, %next
  domain.store %sum, %y[%i]
}

// CHECK-LABEL: kernel.func @shifted
// CHECK:         kernel.load %{{.*}} : vector<4xf32>
// CHECK-NEXT:    kernel.load %{{.*}} displacement = 4 : f32
// CHECK-NOT:     kernel.load
// CHECK:         kernel.apply add {{.*}} : vector<4xf32>
// CHECK-NEXT:    kernel.store

// -----

// Offsets are 64 bits wide only where 32 might not do.

domain.func @far grid = [65536] group = [32] outputs = 1 (%y: memref<65536x65536xui8>) {
  %row = domain.group_id dimension = 0 : !opnode.below<65536>
  %one = domain.literal 1 : ui8
  domain.store %one, %y[%row, 0]
}

// CHECK-LABEL: kernel.func @far
// CHECK:         kernel.apply times {{.*}} : i64

// -----

// A reduction goes by shuffles as far as the target has them, and then through shared memory. One thread stores it.

domain.func @total grid = [1] group = [64] outputs = 1 (%x: memref<64xf32>, %y: memref<f32>) {
  %i = domain.iota : !domain.tile<64x!opnode.below<64>, "t64:1">
  %each = domain.load %x[%i]
  %all = domain.reduce sum %each axis = -1
  domain.store %all, %y[]
}

// CHECK-LABEL:    kernel.func @total
// HOPPER-COUNT-5:   kernel.shuffle xor
// PLAIN-NOT:        kernel.shuffle
// CHECK:            kernel.barrier
// PLAIN:            kernel.barrier
// CHECK:            %[[FIRST:.*]] = kernel.apply le
// CHECK:            kernel.store %{{.*}}, %[[FIRST]]

// -----

// A pipeline has a loader warp and tensor cores on Hopper, and is loads, barriers and fma elsewhere.

domain.func @product grid = [1] group = [128] outputs = 1 (%a: memref<64x256xbf16>, %c: memref<64x64xf32>) {
  %slots = domain.shared swizzle = 128 : memref<2x64x64xbf16>
  %zero = domain.literal 0.0 : f32
  %start = domain.broadcast %zero : !domain.tile<64x64xf32, "t4:32 r2 t8:4, r8 t4:1 r2">
  %sum = domain.pipeline %start[4] (%step: !opnode.below<4>, %slot: !opnode.below<2>) {
    domain.copy %a, %slots[%slot, 0, %step * 64] offset = 0 sizes = [64, 256] strides = [256, 1] box = [64, 64]
    domain.yield
  } (%step: !opnode.below<4>, %slot: !opnode.below<2>, %before: !domain.tile<64x64xf32, "t4:32 r2 t8:4, r8 t4:1 r2">) {
    %issued = domain.mma %before, %slots, %slots[%slot, %slot] transpose_right = true
    %after = domain.mma_wait %issued pending = 0
    domain.yield %after
  }
  %i = domain.iota : !domain.tile<64x1x!opnode.below<64>, "t4:32 r2 t8:4, 1">
  %j = domain.iota : !domain.tile<64x!opnode.below<64>, "r8 t4:1 r2">
  domain.store %sum, %c[%i, %j]
}

// HOPPER-LABEL:   kernel.func @product grid = [1] group = [256, 1, 1]
// HOPPER:           kernel.signal_init
// HOPPER:           kernel.signal_wait
// HOPPER:           kernel.signal_arrive {{.*}} bytes = 8192
// HOPPER:           kernel.bulk_copy
// HOPPER:         } else {
// HOPPER:           kernel.signal_wait
// HOPPER-COUNT-4:   kernel.group_mma bf16
// HOPPER:           kernel.mma_wait
// HOPPER:           kernel.signal_arrive
// PLAIN-LABEL:    kernel.func @product grid = [1] group = [128]
// PLAIN:            kernel.barrier
// PLAIN:            kernel.load {{.*}} : vector<8xf32>
// PLAIN:            kernel.barrier
// PLAIN:            kernel.apply fma
