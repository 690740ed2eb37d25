// RUN: gaia-opt %s -p outline | gaia-opt -p outline | filecheck %s

// CHECK:      "gpu.module"() <{sym_name = "kernels"}>
// CHECK-NEXT:   "gpu.func"() <{function_type = (memref<64x64xf16>, !kernel.tensor_map) -> (), kernel}>
// CHECK-NOT:    kernel.describe
// CHECK:        sym_name = "gaia_double_trouble"
// CHECK-SAME:   gpu.known_block_size = array<i32: 128, 1, 1>, gpu.known_grid_size = array<i32: 4, 3, 1>
// CHECK-SAME:   gaia.occupancy = 2 : i64, gaia.shared = 65536 : i64, gaia.cluster = 2 : i64}
kernel.func @"double trouble!" grid = [4, 3] group = [128] outputs = 0 occupancy = 2 shared = 65536 cluster = 2
    (%tiles: memref<64x64xf16>) {
  %map = kernel.describe %tiles offset = 0 sizes = [64, 64] strides = [1, 64] box = [64, 8] swizzle = 128
}

// CHECK:      ^bb0(%in: memref<4xf32>, %apart: memref<4xf32>, %out: memref<4xf32>, %status: memref<1xi32>):
// CHECK-NEXT:   %[[CODE:.*]] = kernel.literal 1 : i32
// CHECK:        kernel.store %[[CODE]], %status
// CHECK:        gaia.aliased = array<i64: 0, 2>
kernel.func @checked grid = [1] group = [1] outputs = 1 (%in: memref<4xf32>, %apart: memref<4xf32>, %out: memref<4xf32>) {
  kernel.trap message = "index out of range" loc("model.py":12:0)
}

// CHECK:      func.func @main{{.*}}gaia.checks = ["model.py:12: index out of range"]
// CHECK-NEXT:   %status = memref.alloc() {gaia.status} : memref<1xi32>
// CHECK:        %[[MAP:.*]] = kernel.describe %tiles
// CHECK-NEXT:   "gpu.launch_func"(%c4, %c3, %c1, %c128, %c1, %c1, %c2, %c1, %c1, %c65536, %tiles, %[[MAP]])
// CHECK-NEXT:   "gpu.launch_func"({{.*}}, %x, %y, %x, %status) <{kernel = @kernels::@gaia_checked
func.func @main(%tiles: memref<64x64xf16>, %x: memref<4xf32>, %y: memref<4xf32>) {
  domain.launch @"double trouble!" %tiles
  domain.launch @checked %x, %y, %x
  func.return
}
