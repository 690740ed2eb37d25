builtin.module attributes {gaia.target = "opencl-cpu", gpu.container_module} {
  "gpu.module"() <{sym_name = "kernels"}> ({
    "gpu.func"() <{function_type = (memref<16xf32>, memref<16xf32>) -> (), kernel}> ({
    ^bb0(%0: memref<16xf32>, %1: memref<16xf32>):
      %2 = kernel.literal 0 : i32
      %3 = kernel.literal true : i1
      %4 = kernel.load %0, %2 : vector<16xf32>
      %5 = kernel.literal 0.0 : f32
      %6 = kernel.load %0, %2 : vector<16xf32>
      %7 = kernel.pick %6 lanes = [12, 13, 14, 15] : vector<4xf32>
      %8 = kernel.pick %6 lanes = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11] : vector<12xf32>
      %9 = kernel.pack %7, %4, %8 : vector<32xf32>
      %10 = kernel.pick %9 lanes = [31, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30] : vector<32xf32>
      %11 = kernel.pick %9 lanes = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 0] : vector<32xf32>
      %12 = kernel.literal false : i1
      %13 = kernel.pack %3, %3, %3, %12, %3, %3, %3, %3, %3, %3, %3, %3, %3, %3, %3, %3, %3, %3, %3, %12, %3, %3, %3, %3, %3, %3, %3, %3, %3, %3, %3, %3 : vector<32xi1>
      %14 = kernel.apply select %13, %11, %5 : vector<32xf32>
      %15 = kernel.apply add %10, %14 : vector<32xf32>
      %16 = kernel.literal 2.0 : f32
      %17 = kernel.apply div %15, %16 : vector<32xf32>
      %18 = kernel.pick %17 lanes = [31, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30] : vector<32xf32>
      %19 = kernel.pick %17 lanes = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 0] : vector<32xf32>
      %20 = kernel.apply select %13, %19, %5 : vector<32xf32>
      %21 = kernel.apply add %18, %20 : vector<32xf32>
      %22 = kernel.apply div %21, %16 : vector<32xf32>
      %23 = kernel.pick %22 lanes = [31, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30] : vector<32xf32>
      %24 = kernel.pick %22 lanes = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 0] : vector<32xf32>
      %25 = kernel.apply select %13, %24, %5 : vector<32xf32>
      %26 = kernel.apply add %23, %25 : vector<32xf32>
      %27 = kernel.apply div %26, %16 : vector<32xf32>
      %28 = kernel.pick %27 lanes = [4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19] : vector<16xf32>
      kernel.store %28, %1, %2
      "gpu.return"() : () -> ()
    }) {sym_name = "gaia_add_div", gpu.known_block_size = array<i32: 1, 1, 1>, gpu.known_grid_size = array<i32: 1, 1, 1>} : () -> ()
    "gpu.func"() <{function_type = (memref<16xf32>, memref<i1>) -> (), kernel}> ({
    ^bb0(%0: memref<16xf32>, %1: memref<i1>):
      %2 = kernel.literal 0 : i32
      %3 = kernel.load %0, %2 : vector<16xf32>
      %4 = kernel.literal 0.0 : f32
      %5 = kernel.pick %3 lanes = [0, 1, 2, 3, 4, 5, 6, 7] : vector<8xf32>
      %6 = kernel.pick %3 lanes = [8, 9, 10, 11, 12, 13, 14, 15] : vector<8xf32>
      %7 = kernel.apply add %5, %6 : vector<8xf32>
      %8 = kernel.pick %7 lanes = [0, 1, 2, 3] : vector<4xf32>
      %9 = kernel.pick %7 lanes = [4, 5, 6, 7] : vector<4xf32>
      %10 = kernel.apply add %8, %9 : vector<4xf32>
      %11 = kernel.pick %10 lanes = [0, 1] : vector<2xf32>
      %12 = kernel.pick %10 lanes = [2, 3] : vector<2xf32>
      %13 = kernel.apply add %11, %12 : vector<2xf32>
      %14 = kernel.pick %13 lanes = [0] : f32
      %15 = kernel.pick %13 lanes = [1] : f32
      %16 = kernel.apply add %14, %15 : f32
      %17 = kernel.apply add %16, %4 : f32
      %18 = kernel.apply gt %17, %4 : i1
      kernel.store %18, %1, %2
      "gpu.return"() : () -> ()
    }) {sym_name = "gaia_sum_constant_gt", gpu.known_block_size = array<i32: 1, 1, 1>, gpu.known_grid_size = array<i32: 1, 1, 1>} : () -> ()
    "gpu.func"() <{function_type = (memref<16xf32>, memref<16xf32>) -> (), kernel}> ({
    ^bb0(%0: memref<16xf32>, %1: memref<16xf32>):
      %2 = kernel.literal 0 : i32
      %3 = kernel.load %0, %2 : vector<16xf32>
      %4 = kernel.apply sin %3 : vector<16xf32>
      kernel.store %4, %1, %2
      "gpu.return"() : () -> ()
    }) {sym_name = "gaia_sin", gpu.known_block_size = array<i32: 1, 1, 1>, gpu.known_grid_size = array<i32: 1, 1, 1>} : () -> ()
    "gpu.func"() <{function_type = (memref<16xf32>, memref<16xf32>) -> (), kernel}> ({
    ^bb0(%0: memref<16xf32>, %1: memref<16xf32>):
      %2 = kernel.literal 0 : i32
      %3 = kernel.load %0, %2 : vector<16xf32>
      %4 = kernel.apply neg %3 : vector<16xf32>
      kernel.store %4, %1, %2
      "gpu.return"() : () -> ()
    }) {sym_name = "gaia_neg", gpu.known_block_size = array<i32: 1, 1, 1>, gpu.known_grid_size = array<i32: 1, 1, 1>} : () -> ()
  }) : () -> ()
  func.func @relax(%0: memref<16xf32>) -> memref<16xf32> {
    %c1 = arith.constant 1 : index
    %1 = memref.alloc() : memref<16xf32>
    %arena = memref.alloc() : memref<1024xi8>
    %2 = arith.constant 0 : index
    %3 = arith.constant 512 : index
    %4 = memref.view %arena[%2][] : memref<1024xi8> to memref<16xf32>
    %5 = memref.view %arena[%3][] : memref<1024xi8> to memref<i1>
    %6 = arith.constant 0 : i64
    %7 = arith.constant 3 : i64
    %8 = arith.constant 1 : i64
    "gpu.launch_func"(%c1, %c1, %c1, %c1, %c1, %c1, %0, %4) <{kernel = @kernels::@gaia_add_div, operandSegmentSizes = array<i32: 0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 2, 0>}> : (index, index, index, index, index, index, memref<16xf32>, memref<16xf32>) -> ()
    "gpu.launch_func"(%c1, %c1, %c1, %c1, %c1, %c1, %4, %5) <{kernel = @kernels::@gaia_sum_constant_gt, operandSegmentSizes = array<i32: 0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 2, 0>}> : (index, index, index, index, index, index, memref<16xf32>, memref<i1>) -> ()
    %9 = memref.load %5[] : memref<i1>
    scf.if %9 {
      "gpu.launch_func"(%c1, %c1, %c1, %c1, %c1, %c1, %4, %1) <{kernel = @kernels::@gaia_sin, operandSegmentSizes = array<i32: 0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 2, 0>}> : (index, index, index, index, index, index, memref<16xf32>, memref<16xf32>) -> ()
    } else {
      "gpu.launch_func"(%c1, %c1, %c1, %c1, %c1, %c1, %4, %1) <{kernel = @kernels::@gaia_neg, operandSegmentSizes = array<i32: 0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 2, 0>}> : (index, index, index, index, index, index, memref<16xf32>, memref<16xf32>) -> ()
    }
    func.return %1 : memref<16xf32>
  }
}
