builtin.module attributes {gaia.after = "skip-padding for opencl-gpu"} {
  func.func @tally(%0: tensor<5xi32>, %1: tensor<12xi32>, %2: tensor<10xf32>, %3: f32) -> (tensor<12xf32>, tensor<i64>, tensor<5xi32>) attributes {gaia.updates = array<i64: 0>} {
    %4 = opnode.fused %0 parallel = 1 initialized = [0] members = "constant mod scatter" : tensor<5xi32> (%5: !opnode.below<12>) {
      %6 = opnode.load %1[%5] : i32
      %7 = opnode.literal 5 : i32
      %8 = opnode.apply mod %6, %7 : i32
      %9 = opnode.position %8 : !opnode.below<5>
      opnode.store %6[%9] output = 0 combiner = sum
    }
    %10 = opnode.fused parallel = 0 members = "gather splat mul scan" : tensor<12xf32> (%11: !opnode.below<12>) {
      %12 = opnode.load %1[%11] : i32
      %13 = opnode.literal -10 : i32
      %14 = opnode.apply ge %12, %13 : i1
      %15 = opnode.literal 10 : i32
      %16 = opnode.apply lt %12, %15 : i1
      %17 = opnode.apply and %14, %16 : i1
      opnode.require %17[] message = "an index is out of bounds for an axis of size 10"
      %18 = opnode.position %12 wrap = true : !opnode.below<10>
      %19 = opnode.load %2[%18] : f32
      %20 = opnode.load %3[] : f32
      %21 = opnode.apply mul %19, %20 : f32
      %22 = opnode.prefix sum %21 : f32
      opnode.store %22[%11] output = 0
    }
    %23 = opnode.fused parallel = 0 members = argmax : tensor<i64> (%24: !opnode.below<10>) {
      %25 = opnode.load %2[%24] : f32
      %26 = opnode.index [%24] : i32
      %27, %28 = opnode.accumulate argmax %25, %26 : f32, i32
      %29 = opnode.apply cast %28 : i64
      opnode.store %29[] output = 0
    }
    func.return %10, %23, %4 : tensor<12xf32>, tensor<i64>, tensor<5xi32>
  }
}
