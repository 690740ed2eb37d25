builtin.module {
  domain.func @constant_mod_scatter grid = [1] group = [32] outputs = 1 (%0: memref<12xi32>, %1: memref<5xi32>) {
    %2 = domain.iota : !domain.tile<32x!opnode.below<32>, "t32:1">
    %3 = domain.load %0[%2] if (%2 < 12) : !domain.tile<32xi32, "t32:1">
    %4 = domain.literal 5 : i32
    %5 = domain.elementwise mod %3, %4 : !domain.tile<32xi32, "t32:1">
    %6 = domain.position %5 : !domain.tile<32x!opnode.below<5>, "t32:1">
    domain.store %3, %1[%6] if (%2 < 12) combiner = sum
  }
  domain.func @gather_splat_mul_scan grid = [1] group = [32] outputs = 1 (%0: memref<12xi32>, %1: memref<10xf32>, %2: f32, %3: memref<12xf32>) {
    %4 = domain.iota : !domain.tile<16x!opnode.below<16>, "t16:1">
    %5 = domain.load %0[%4] if (%4 < 12) : !domain.tile<16xi32, "t16:1">
    %6 = domain.literal -10 : i32
    %7 = domain.elementwise ge %5, %6 : !domain.tile<16xi1, "t16:1">
    %8 = domain.literal 10 : i32
    %9 = domain.elementwise lt %5, %8 : !domain.tile<16xi1, "t16:1">
    %10 = domain.elementwise and %7, %9 : !domain.tile<16xi1, "t16:1">
    domain.require %10[] if (%4 < 12) message = "an index is out of bounds for an axis of size 10"
    %11 = domain.position %5 wrap = true : !domain.tile<16x!opnode.below<10>, "t16:1">
    %12 = domain.load %1[%11] if (%4 < 12) : !domain.tile<16xf32, "t16:1">
    %13 = domain.load %2[] : f32
    %14 = domain.elementwise mul %12, %13 : !domain.tile<16xf32, "t16:1">
    %15 = domain.literal -0.0 : f32
    %16 = domain.holds [] if (%4 < 12) : !domain.tile<16xi1, "t16:1">
    %17 = domain.elementwise select %16, %14, %15 : !domain.tile<16xf32, "t16:1">
    %18, %19 = domain.scan sum %17 axis = -1 : !domain.tile<16xf32, "t16:1">, f32
    domain.store %18, %3[%4] if (%4 < 12)
  }
  domain.func @argmax grid = [1] group = [32] outputs = 1 (%0: memref<10xf32>, %1: memref<i64>) {
    %2 = domain.iota : !domain.tile<16x!opnode.below<16>, "t8:1 r2">
    %3 = domain.load %0[%2] if (%2 < 10) : !domain.tile<16xf32, "t8:1 r2">
    %4 = domain.index [%2] : !domain.tile<16xi32, "t8:1 r2">
    %5 = domain.literal -inf : f32
    %6 = domain.literal 2147483647 : i32
    %7 = domain.holds [] if (%2 < 10) : !domain.tile<16xi1, "t8:1 r2">
    %8 = domain.elementwise select %7, %3, %5 : !domain.tile<16xf32, "t8:1 r2">
    %9 = domain.elementwise select %7, %4, %6 : !domain.tile<16xi32, "t8:1 r2">
    %10, %11 = domain.reduce argmax %8, %9 axis = -1 : f32, i32
    %12 = domain.elementwise cast %11 : i64
    domain.store %12, %1[]
  }
  func.func @tally(%0: tensor<5xi32>, %1: tensor<12xi32>, %2: tensor<10xf32>, %3: f32) -> (tensor<12xf32>, tensor<i64>, tensor<5xi32>) attributes {gaia.updates = array<i64: 0>} {
    %4 = domain.call @constant_mod_scatter %1, %0 initialized = [0] : tensor<5xi32>
    %5 = domain.call @gather_splat_mul_scan %1, %2, %3 : tensor<12xf32>
    %6 = domain.call @argmax %2 : tensor<i64>
    func.return %5, %6, %4 : tensor<12xf32>, tensor<i64>, tensor<5xi32>
  }
}
