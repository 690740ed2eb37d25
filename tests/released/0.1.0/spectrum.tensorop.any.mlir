builtin.module {
  func.func @spectrum(%0: tensor<2x8xf32>) -> tensor<2x9xf32> {
    %1 = opnode.fft %0 real = 8 : tensor<2x5xcomplex<f32>>
    %2 = tensorop.unary abs %1 : tensor<2x5xf32>
    %3 = tensorop.constant dense [1.0, 2.0, 3.0, 4.0, 5.0] : tensor<5xf32>
    %4 = tensorop.binary mul %2, %3 : tensor<2x5xf32>
    %5 = tensorop.transpose %0 permutation = [1, 0] : tensor<8x2xf32>
    %6 = tensorop.slice %5 starts = [0, 0] stops = [7, 1] steps = [2, 1] : tensor<4x1xf32>
    %7 = tensorop.transpose %6 permutation = [1, 0] : tensor<1x4xf32>
    %8 = tensorop.reshape %7 : tensor<1x1x4xf32>
    %9 = tensorop.broadcast %8 : tensor<1x2x4xf32>
    %10 = tensorop.reshape %9 : tensor<2x4xf32>
    %11 = tensorop.concat %4, %10 axis = 1 : tensor<2x9xf32>
    %12 = tensorop.constant full 1.0 : tensor<f32>
    %13 = tensorop.binary gt %11, %12 : tensor<2x9xi1>
    %14 = tensorop.constant range [0.0, 1.0] : tensor<9xf32>
    %15 = tensorop.ternary select %13, %11, %14 : tensor<2x9xf32>
    %16 = tensorop.argsort %15 axis = 1 : tensor<2x9xi64>
    %17 = tensorop.constant range [0, 1] : tensor<2xi64>
    %18 = tensorop.reshape %17 : tensor<2x1xi64>
    %19 = tensorop.wrap_index %18 size = 2 : tensor<2x1xi64>
    %20 = tensorop.wrap_index %16 size = 9 : tensor<2x9xi64>
    %21 = tensorop.constant full 9 : tensor<i64>
    %22 = tensorop.binary mul %19, %21 : tensor<2x1xi64>
    %23 = tensorop.binary add %22, %20 : tensor<2x9xi64>
    %24 = tensorop.reshape %15 : tensor<18xf32>
    %25 = tensorop.gather %24, %23 axis = 0 : tensor<2x9xf32>
    func.return %25 : tensor<2x9xf32>
  }
}
