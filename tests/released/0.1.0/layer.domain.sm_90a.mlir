builtin.module {
  domain.func @matmul_constant_add_max grid = [8] group = [128] outputs = 1 (%0: memref<128x64xf16>, %1: memref<64x64xf16>, %2: memref<64xf16>, %3: memref<128x64xf16>) {
    %4 = domain.shared swizzle = 128 : memref<3x64x64xf16>
    %5 = domain.shared swizzle = 32 : memref<3x64x16xf16>
    %6 = domain.group_id dimension = 0 : !opnode.below<8>
    %7 = domain.literal 0.0 : f32
    %8 = domain.broadcast %7 : !domain.tile<64x16xf32, "t4:32 r2 t8:4, r2 t4:1 r2">
    %9 = domain.pipeline %8[1] : !domain.tile<64x16xf32, "t4:32 r2 t8:4, r2 t4:1 r2"> (%10: !opnode.below<1>, %11: !opnode.below<3>) {
      domain.copy %0, %4[%11, (%6 mod 2) * 64, 0] offset = 0 sizes = [128, 64] strides = [64, 1] box = [64, 64]
      domain.copy %1, %5[%11, 0, (%6 floordiv 2) * 16] offset = 0 sizes = [64, 64] strides = [64, 1] box = [64, 16]
      domain.yield
    } (%12: !opnode.below<1>, %13: !opnode.below<3>, %14: !domain.tile<64x16xf32, "t4:32 r2 t8:4, r2 t4:1 r2">) {
      %15 = domain.mma %14, %4, %5[%13, %13] : !domain.tile<64x16xf32, "t4:32 r2 t8:4, r2 t4:1 r2">
      %16 = domain.mma_wait %15 pending = 1 : !domain.tile<64x16xf32, "t4:32 r2 t8:4, r2 t4:1 r2">
      domain.yield %16
    }
    %17 = domain.mma_wait %9 pending = 0 : !domain.tile<64x16xf32, "t4:32 r2 t8:4, r2 t4:1 r2">
    %18 = domain.iota : !domain.tile<64x1x!opnode.below<64>, "t4:32 r2 t8:4, 1">
    %19 = domain.iota : !domain.tile<16x!opnode.below<16>, "r2 t4:1 r2">
    %20 = domain.elementwise add %17, %7 : !domain.tile<64x16xf32, "t4:32 r2 t8:4, r2 t4:1 r2">
    %21 = domain.load %2[(%6 floordiv 2) * 16 + %19] : !domain.tile<16xf32, "r2 t4:1 r2">
    %22 = domain.elementwise add %20, %21 : !domain.tile<64x16xf32, "t4:32 r2 t8:4, r2 t4:1 r2">
    %23 = domain.elementwise max %22, %7 : !domain.tile<64x16xf32, "t4:32 r2 t8:4, r2 t4:1 r2">
    domain.store %23, %3[(%6 mod 2) * 64 + %18, (%6 floordiv 2) * 16 + %19]
  }
  func.func @layer(%0: tensor<128x64xf16>, %1: tensor<64x64xf16>, %2: tensor<64xf16>) -> tensor<128x64xf16> {
    %3 = domain.call @matmul_constant_add_max %0, %1, %2 : tensor<128x64xf16>
    func.return %3 : tensor<128x64xf16>
  }
}
