builtin.module {
  domain.func @matmul_constant_add_max grid = [1] group = [1] outputs = 1 (%0: memref<128x64xf16>, %1: memref<64x64xf16>, %2: memref<64xf16>, %3: memref<128x64xf16>) {
    %4 = domain.shared : memref<128x80xf32>
    %5 = domain.shared : memref<1x64x64xf32>
    %6 = domain.shared : memref<128x80xf32>
    %7 = domain.iota : !domain.tile<64x!opnode.below<64>, "r64">
    %8 = domain.iota : !domain.tile<16x!opnode.below<16>, "r16">
    domain.for [128] (%9: !opnode.below<128>) {
      domain.for [4] (%10: !opnode.below<4>) {
        %11 = domain.load %0[%9, %10 * 16 + %8] : !domain.tile<16xf32, "r16">
        domain.store %11, %4[%9, %10 * 16 + %8]
        domain.yield
      }
      domain.yield
    }
    domain.for [64] (%12: !opnode.below<64>) {
      domain.for [4] (%13: !opnode.below<4>) {
        %14 = domain.load %1[%12, %13 * 16 + %8] : !domain.tile<16xf32, "r16">
        domain.store %14, %5[0, %12, %13 * 16 + %8]
        domain.yield
      }
      domain.yield
    }
    domain.for [21] (%15: !opnode.below<21>) {
      %16 = domain.literal 0.0 : f32
      %17 = domain.broadcast %16 : !domain.tile<64xf32, "r64">
      %18, %19, %20, %21, %22, %23 = domain.for %17, %17, %17, %17, %17, %17[64] unroll = 2 : !domain.tile<64xf32, "r64">, !domain.tile<64xf32, "r64">, !domain.tile<64xf32, "r64">, !domain.tile<64xf32, "r64">, !domain.tile<64xf32, "r64">, !domain.tile<64xf32, "r64"> (%24: !opnode.below<64>, %25: !domain.tile<64xf32, "r64">, %26: !domain.tile<64xf32, "r64">, %27: !domain.tile<64xf32, "r64">, %28: !domain.tile<64xf32, "r64">, %29: !domain.tile<64xf32, "r64">, %30: !domain.tile<64xf32, "r64">) {
        %31 = domain.load %4[%15 * 6, %24] : f32
        %32 = domain.load %4[%15 * 6 + 1, %24] : f32
        %33 = domain.load %4[%15 * 6 + 2, %24] : f32
        %34 = domain.load %4[%15 * 6 + 3, %24] : f32
        %35 = domain.load %4[%15 * 6 + 4, %24] : f32
        %36 = domain.load %4[%15 * 6 + 5, %24] : f32
        %37 = domain.load %5[0, %24, %7] : !domain.tile<64xf32, "r64">
        %38 = domain.elementwise fma %31, %37, %25 : !domain.tile<64xf32, "r64">
        %39 = domain.elementwise fma %32, %37, %26 : !domain.tile<64xf32, "r64">
        %40 = domain.elementwise fma %33, %37, %27 : !domain.tile<64xf32, "r64">
        %41 = domain.elementwise fma %34, %37, %28 : !domain.tile<64xf32, "r64">
        %42 = domain.elementwise fma %35, %37, %29 : !domain.tile<64xf32, "r64">
        %43 = domain.elementwise fma %36, %37, %30 : !domain.tile<64xf32, "r64">
        domain.yield %38, %39, %40, %41, %42, %43
      }
      domain.store %18, %6[%15 * 6, %7]
      domain.store %19, %6[%15 * 6 + 1, %7]
      domain.store %20, %6[%15 * 6 + 2, %7]
      domain.store %21, %6[%15 * 6 + 3, %7]
      domain.store %22, %6[%15 * 6 + 4, %7]
      domain.store %23, %6[%15 * 6 + 5, %7]
      domain.yield
    }
    %44 = domain.literal 0.0 : f32
    %45 = domain.broadcast %44 : !domain.tile<64xf32, "r64">
    %46, %47 = domain.for %45, %45[64] unroll = 2 : !domain.tile<64xf32, "r64">, !domain.tile<64xf32, "r64"> (%48: !opnode.below<64>, %49: !domain.tile<64xf32, "r64">, %50: !domain.tile<64xf32, "r64">) {
      %51 = domain.load %4[126, %48] : f32
      %52 = domain.load %4[127, %48] : f32
      %53 = domain.load %5[0, %48, %7] : !domain.tile<64xf32, "r64">
      %54 = domain.elementwise fma %51, %53, %49 : !domain.tile<64xf32, "r64">
      %55 = domain.elementwise fma %52, %53, %50 : !domain.tile<64xf32, "r64">
      domain.yield %54, %55
    }
    domain.store %46, %6[126, %7]
    domain.store %47, %6[127, %7]
    domain.for [128] (%56: !opnode.below<128>) {
      domain.for [4] (%57: !opnode.below<4>) {
        %58 = domain.load %6[%56, %57 * 16 + %8] : !domain.tile<16xf32, "r16">
        %59 = domain.elementwise add %58, %44 : !domain.tile<16xf32, "r16">
        %60 = domain.load %2[%57 * 16 + %8] : !domain.tile<16xf32, "r16">
        %61 = domain.elementwise add %59, %60 : !domain.tile<16xf32, "r16">
        %62 = domain.elementwise max %61, %44 : !domain.tile<16xf32, "r16">
        domain.store %62, %3[%56, %57 * 16 + %8]
        domain.yield
      }
      domain.yield
    }
  }
  func.func @layer(%0: tensor<128x64xf16>, %1: tensor<64x64xf16>, %2: tensor<64xf16>) -> tensor<128x64xf16> {
    %3 = domain.call @matmul_constant_add_max %0, %1, %2 : tensor<128x64xf16>
    func.return %3 : tensor<128x64xf16>
  }
}
