builtin.module {
  domain.func @add_div grid = [2] group = [8] outputs = 1 occupancy = 128 (%0: memref<16xf32>, %1: memref<16xf32>) {
    %2 = domain.group_id dimension = 0 : !opnode.below<2>
    %3 = domain.iota : !domain.tile<16x!opnode.below<16>, "t8:1 r2">
    %4 = domain.load %0[((%2 * 8 + %3 + 12) mod 16)] : !domain.tile<16xf32, "t8:1 r2">
    %5 = domain.shift %4 axis = -1 distance = -1 : !domain.tile<16xf32, "t8:1 r2">
    %6 = domain.shift %4 axis = -1 distance = 1 : !domain.tile<16xf32, "t8:1 r2">
    %7 = domain.holds [] if (((%2 * 8 + %3 + 12) mod 16) < 15) : !domain.tile<16xi1, "t8:1 r2">
    %8 = domain.literal 0.0 : f32
    %9 = domain.elementwise select %7, %6, %8 : !domain.tile<16xf32, "t8:1 r2">
    %10 = domain.elementwise add %5, %9 : !domain.tile<16xf32, "t8:1 r2">
    %11 = domain.literal 2.0 : f32
    %12 = domain.elementwise div %10, %11 : !domain.tile<16xf32, "t8:1 r2">
    %13 = domain.shift %12 axis = -1 distance = -1 : !domain.tile<16xf32, "t8:1 r2">
    %14 = domain.shift %12 axis = -1 distance = 1 : !domain.tile<16xf32, "t8:1 r2">
    %15 = domain.elementwise select %7, %14, %8 : !domain.tile<16xf32, "t8:1 r2">
    %16 = domain.elementwise add %13, %15 : !domain.tile<16xf32, "t8:1 r2">
    %17 = domain.elementwise div %16, %11 : !domain.tile<16xf32, "t8:1 r2">
    %18 = domain.shift %17 axis = -1 distance = -1 : !domain.tile<16xf32, "t8:1 r2">
    %19 = domain.shift %17 axis = -1 distance = 1 : !domain.tile<16xf32, "t8:1 r2">
    %20 = domain.elementwise select %7, %19, %8 : !domain.tile<16xf32, "t8:1 r2">
    %21 = domain.elementwise add %18, %20 : !domain.tile<16xf32, "t8:1 r2">
    %22 = domain.elementwise div %21, %11 : !domain.tile<16xf32, "t8:1 r2">
    domain.store %22, %1[%2 * 8 + %3 - 4] if (%2 * 8 + %3 < 20, %3 < 12, %3 >= 4)
  }
  domain.func @sum_constant_gt grid = [1] group = [32] outputs = 1 (%0: memref<16xf32>, %1: memref<i1>) {
    %2 = domain.iota : !domain.tile<16x!opnode.below<16>, "t4:1 r4">
    %3 = domain.load %0[%2] : !domain.tile<16xf32, "t4:1 r4">
    %4 = domain.reduce sum %3 axis = -1 : f32
    %5 = domain.literal 0.0 : f32
    %6 = domain.elementwise add %4, %5 : f32
    %7 = domain.elementwise gt %6, %5 : i1
    domain.store %7, %1[]
  }
  domain.func @sin grid = [1] group = [32] outputs = 1 (%0: memref<16xf32>, %1: memref<16xf32>) {
    %2 = domain.iota : !domain.tile<128x!opnode.below<128>, "t32:1 r4">
    %3 = domain.load %0[%2] if (%2 < 16) : !domain.tile<128xf32, "t32:1 r4">
    %4 = domain.elementwise sin %3 : !domain.tile<128xf32, "t32:1 r4">
    domain.store %4, %1[%2] if (%2 < 16)
  }
  domain.func @neg grid = [1] group = [32] outputs = 1 (%0: memref<16xf32>, %1: memref<16xf32>) {
    %2 = domain.iota : !domain.tile<128x!opnode.below<128>, "t32:1 r4">
    %3 = domain.load %0[%2] if (%2 < 16) : !domain.tile<128xf32, "t32:1 r4">
    %4 = domain.elementwise neg %3 : !domain.tile<128xf32, "t32:1 r4">
    domain.store %4, %1[%2] if (%2 < 16)
  }
  func.func @relax(%0: tensor<16xf32>) -> tensor<16xf32> {
    %1 = arith.constant 0 : i64
    %2 = arith.constant 3 : i64
    %3 = arith.constant 1 : i64
    %4 = domain.call @add_div %0 : tensor<16xf32>
    %5 = domain.call @sum_constant_gt %4 : tensor<i1>
    %6 = tensorop.item %5 : i1
    %7 = scf.if %6 -> (tensor<16xf32>) {
      %8 = domain.call @sin %4 reuses = [0, 0] : tensor<16xf32>
      scf.yield %8 : tensor<16xf32>
    } else {
      %9 = domain.call @neg %4 reuses = [0, 0] : tensor<16xf32>
      scf.yield %9 : tensor<16xf32>
    }
    func.return %7 : tensor<16xf32>
  }
}
