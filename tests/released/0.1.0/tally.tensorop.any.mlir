builtin.module {
  func.func @tally(%0: tensor<5xi32>, %1: tensor<12xi32>, %2: tensor<10xf32>, %3: f32) -> (tensor<12xf32>, tensor<i64>, tensor<5xi32>) attributes {gaia.updates = array<i64: 0>} {
    %4 = tensorop.constant full 5 : tensor<i32>
    %5 = tensorop.binary mod %1, %4 : tensor<12xi32>
    %6 = tensorop.scatter add %0, %5, %1 axis = 0 : tensor<5xi32>
    %7 = tensorop.gather %2, %1 axis = 0 : tensor<12xf32>
    %8 = tensorop.splat %3 : tensor<f32>
    %9 = tensorop.binary mul %7, %8 : tensor<12xf32>
    %10 = tensorop.scan sum %9 axis = 0 : tensor<12xf32>
    %11 = tensorop.reduce_all argmax %2 : tensor<i64>
    func.return %10, %11, %6 : tensor<12xf32>, tensor<i64>, tensor<5xi32>
  }
}
