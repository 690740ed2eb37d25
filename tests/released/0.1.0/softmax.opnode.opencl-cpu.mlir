builtin.module attributes {gaia.after = "skip-padding for opencl-cpu"} {
  func.func @softmax(%0: tensor<6x40xf32>) -> tensor<6x40xf32> {
    %1 = opnode.fused parallel = 1 members = "max reshape sub exp sum reshape div" : tensor<6x40xf32> (%2: !opnode.below<6>, %3: !opnode.below<40>) {
      %4 = opnode.load %0[%2, %3] : f32
      %5 = opnode.accumulate max %4 : f32
      %6 = opnode.apply sub %4, %5 : f32
      %7 = opnode.apply exp %6 : f32
      %8 = opnode.accumulate sum %7 : f32
      %9 = opnode.apply div %7, %8 : f32
      opnode.store %9[%2, %3] output = 0
    }
    func.return %1 : tensor<6x40xf32>
  }
}
