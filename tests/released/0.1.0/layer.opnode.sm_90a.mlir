builtin.module attributes {gaia.after = "skip-padding for sm_90a"} {
  func.func @layer(%0: tensor<128x64xf16>, %1: tensor<64x64xf16>, %2: tensor<64xf16>) -> tensor<128x64xf16> {
    %3 = opnode.fused parallel = 2 members = "matmul constant add max" : tensor<128x64xf16> (%4: !opnode.below<128>, %5: !opnode.below<64>, %6: !opnode.below<64>) {
      %7 = opnode.load %0[%4, %6] : f32
      %8 = opnode.load %1[%6, %5] : f32
      %9 = opnode.apply mul %7, %8 : f32
      %10 = opnode.accumulate sum %9 : f32
      %11 = opnode.literal 0.0 : f32
      %12 = opnode.apply add %10, %11 : f32
      %13 = opnode.load %2[%5] : f32
      %14 = opnode.apply add %12, %13 : f32
      %15 = opnode.apply max %14, %11 : f32
      opnode.store %15[%4, %5] output = 0
    }
    func.return %3 : tensor<128x64xf16>
  }
}
