builtin.module {
  func.func @relax(%0: tensor<16xf32>) -> tensor<16xf32> {
    %1 = arith.constant 0 : i64
    %2 = arith.constant 3 : i64
    %3 = arith.constant 1 : i64
    %4 = scf.for %5 = %1 to %2 step %3 iter_args(%6 = %0) -> (tensor<16xf32>) : i64 {
      %7 = tensorop.roll %6 shifts = [1] : tensor<16xf32>
      %8 = tensorop.constant full 0.0 : tensor<f32>
      %9 = tensorop.pad %6, %8 before = [1] after = [1] : tensor<18xf32>
      %10 = tensorop.slice %9 starts = [2] stops = [18] steps = [1] : tensor<16xf32>
      %11 = tensorop.binary add %7, %10 : tensor<16xf32>
      %12 = tensorop.constant full 2.0 : tensor<f32>
      %13 = tensorop.binary div %11, %12 : tensor<16xf32>
      scf.yield %13 : tensor<16xf32>
    }
    %14 = tensorop.reduce_all sum %4 : tensor<f32>
    %15 = tensorop.constant full 0.0 : tensor<f32>
    %16 = tensorop.binary gt %14, %15 : tensor<i1>
    %17 = tensorop.item %16 : i1
    %18 = scf.if %17 -> (tensor<16xf32>) {
      %19 = tensorop.unary sin %4 : tensor<16xf32>
      scf.yield %19 : tensor<16xf32>
    } else {
      %20 = tensorop.unary neg %4 : tensor<16xf32>
      scf.yield %20 : tensor<16xf32>
    }
    func.return %18 : tensor<16xf32>
  }
}
