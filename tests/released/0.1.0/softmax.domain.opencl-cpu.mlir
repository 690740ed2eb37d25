builtin.module {
  domain.func @max_reshape_sub_exp grid = [1] group = [1] outputs = 1 (%0: memref<6x40xf32>, %1: memref<6x40xf32>) {
    %2 = domain.shared : memref<48xf32>
    %3 = domain.iota : !domain.tile<16x!opnode.below<16>, "r16">
    domain.for [6] (%4: !opnode.below<6>) {
      %5 = domain.literal -inf : f32
      %6 = domain.broadcast %5 : !domain.tile<16xf32, "r16">
      %7 = domain.for %6[2] : !domain.tile<16xf32, "r16"> (%8: !opnode.below<2>, %9: !domain.tile<16xf32, "r16">) {
        %10 = domain.load %0[%4, %8 * 16 + %3] : !domain.tile<16xf32, "r16">
        %11 = domain.elementwise max %9, %10 : !domain.tile<16xf32, "r16">
        domain.yield %11
      }
      %12 = domain.load %0[%4, %3 + 32] if (%3 < 8) : !domain.tile<16xf32, "r16">
      %13 = domain.elementwise max %7, %12 : !domain.tile<16xf32, "r16">
      %14 = domain.holds [] if (%3 < 8) : !domain.tile<16xi1, "r16">
      %15 = domain.elementwise select %14, %13, %7 : !domain.tile<16xf32, "r16">
      %16 = domain.reduce max %15 axis = -1 : f32
      %17 = domain.literal -0.0 : f32
      %18 = domain.broadcast %17 : !domain.tile<16xf32, "r16">
      %19 = domain.for %18[2] : !domain.tile<16xf32, "r16"> (%20: !opnode.below<2>, %21: !domain.tile<16xf32, "r16">) {
        %22 = domain.load %0[%4, %20 * 16 + %3] : !domain.tile<16xf32, "r16">
        %23 = domain.elementwise sub %22, %16 : !domain.tile<16xf32, "r16">
        %24 = domain.elementwise exp %23 : !domain.tile<16xf32, "r16">
        %25 = domain.elementwise add %21, %24 : !domain.tile<16xf32, "r16">
        domain.store %24, %2[%20 * 16 + %3]
        domain.yield %25
      }
      %26 = domain.elementwise sub %12, %16 : !domain.tile<16xf32, "r16">
      %27 = domain.elementwise exp %26 : !domain.tile<16xf32, "r16">
      %28 = domain.elementwise add %19, %27 : !domain.tile<16xf32, "r16">
      %29 = domain.elementwise select %14, %28, %19 : !domain.tile<16xf32, "r16">
      domain.store %27, %2[%3 + 32]
      %30 = domain.reduce sum %29 axis = -1 : f32
      domain.for [2] (%31: !opnode.below<2>) {
        %32 = domain.load %2[%31 * 16 + %3] : !domain.tile<16xf32, "r16">
        %33 = domain.elementwise div %32, %30 : !domain.tile<16xf32, "r16">
        domain.store %33, %1[%4, %31 * 16 + %3]
        domain.yield
      }
      %34 = domain.load %2[%3 + 32] : !domain.tile<16xf32, "r16">
      %35 = domain.elementwise div %34, %30 : !domain.tile<16xf32, "r16">
      domain.store %35, %1[%4, %3 + 32] if (%3 < 8)
      domain.yield
    }
  }
  func.func @softmax(%0: tensor<6x40xf32>) -> tensor<6x40xf32> {
    %1 = domain.call @max_reshape_sub_exp %0 : tensor<6x40xf32>
    func.return %1 : tensor<6x40xf32>
  }
}
