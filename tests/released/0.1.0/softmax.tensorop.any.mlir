builtin.module {
  func.func @softmax(%0: tensor<6x40xf32>) -> tensor<6x40xf32> {
    %1 = tensorop.reduce max %0 axes = [1] : tensor<6xf32>
    %2 = tensorop.reshape %1 : tensor<6x1xf32>
    %3 = tensorop.binary sub %0, %2 : tensor<6x40xf32>
    %4 = tensorop.unary exp %3 : tensor<6x40xf32>
    %5 = tensorop.reduce sum %4 axes = [1] : tensor<6xf32>
    %6 = tensorop.reshape %5 : tensor<6x1xf32>
    %7 = tensorop.binary div %4, %6 : tensor<6x40xf32>
    func.return %7 : tensor<6x40xf32>
  }
}
