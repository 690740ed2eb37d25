// RUN: gaia-opt %s -t kernel-json | filecheck %s --check-prefix JSON
// RUN: gaia-opt %s -t kernel-json | gaia-opt | filecheck %s
// RUN: GAIA_ROUNDTRIP

// JSON: "format": "gaia-kernels", "version": 1
// JSON: {"kind": {"name": "kernel.literal", "result_types": ["f32"], "literal": true}, "operands": [0], "result": 2,
// JSON: {"kind": {"name": "kernel.store"}, "operands": [2, 0, 1],
// JSON: {"kind": {"name": "no_block"}}
// JSON: "literals": ["#tensorop.dense<-inf : tensor<f32>>"]

// CHECK: kernel.func @fill grid = [1] group = [4] outputs = 1
// CHECK-NEXT: kernel.id thread : i32
// CHECK-NEXT: kernel.literal -inf : f32
// CHECK: scf.if
// CHECK-NEXT: kernel.store
kernel.func @fill grid = [1] group = [4] outputs = 1 (%out: memref<4xf32>) {
  %thread = kernel.id thread
  %lowest = kernel.literal -inf : f32
  %always = kernel.apply eq %thread, %thread
  scf.if %always {
    kernel.store %lowest, %out, %thread
  }
}
