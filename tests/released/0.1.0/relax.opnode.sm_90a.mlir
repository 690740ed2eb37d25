builtin.module attributes {gaia.after = "skip-padding for sm_90a"} {
  func.func @relax(%0: tensor<16xf32>) -> tensor<16xf32> {
    %1 = arith.constant 0 : i64
    %2 = arith.constant 3 : i64
    %3 = arith.constant 1 : i64
    %4 = opnode.fused parallel = 1 members = "add div" : tensor<16xf32> (%5: !opnode.below<16>) {
      %6 = opnode.load %0[%5] : f32
      %7 = opnode.shift %6 offsets = [-1] : f32
      %8 = opnode.shift %6 offsets = [1] : f32
      %9 = opnode.holds [] if (%5 < 15) : i1
      %10 = opnode.literal 0.0 : f32
      %11 = opnode.apply select %9, %8, %10 : f32
      %12 = opnode.apply add %7, %11 : f32
      %13 = opnode.literal 2.0 : f32
      %14 = opnode.apply div %12, %13 : f32
      %15 = opnode.shift %14 offsets = [-1] : f32
      %16 = opnode.shift %14 offsets = [1] : f32
      %17 = opnode.apply select %9, %16, %10 : f32
      %18 = opnode.apply add %15, %17 : f32
      %19 = opnode.apply div %18, %13 : f32
      %20 = opnode.shift %19 offsets = [-1] : f32
      %21 = opnode.shift %19 offsets = [1] : f32
      %22 = opnode.apply select %9, %21, %10 : f32
      %23 = opnode.apply add %20, %22 : f32
      %24 = opnode.apply div %23, %13 : f32
      opnode.store %24[%5] output = 0
    }
    %25 = opnode.fused parallel = 0 members = "sum constant gt" : tensor<i1> (%26: !opnode.below<16>) {
      %27 = opnode.load %4[%26] : f32
      %28 = opnode.accumulate sum %27 : f32
      %29 = opnode.literal 0.0 : f32
      %30 = opnode.apply add %28, %29 : f32
      %31 = opnode.apply gt %30, %29 : i1
      opnode.store %31[] output = 0
    }
    %32 = tensorop.item %25 : i1
    %33 = scf.if %32 -> (tensor<16xf32>) {
      %34 = opnode.fused parallel = 1 members = sin : tensor<16xf32> (%35: !opnode.below<16>) {
        %36 = opnode.load %4[%35] : f32
        %37 = opnode.apply sin %36 : f32
        opnode.store %37[%35] output = 0
      }
      scf.yield %34 : tensor<16xf32>
    } else {
      %38 = opnode.fused parallel = 1 members = neg : tensor<16xf32> (%39: !opnode.below<16>) {
        %40 = opnode.load %4[%39] : f32
        %41 = opnode.apply neg %40 : f32
        opnode.store %41[%39] output = 0
      }
      scf.yield %38 : tensor<16xf32>
    }
    func.return %33 : tensor<16xf32>
  }
}
