builtin.module {
  func.func @layer(%0: tensor<128x64xf16>, %1: tensor<64x64xf16>, %2: tensor<64xf16>) -> tensor<128x64xf16> {
    %3 = tensorop.matmul %0, %1 : tensor<128x64xf16>
    %4 = tensorop.binary add %3, %2 : tensor<128x64xf16>
    %5 = tensorop.constant full 0.0 : tensor<f16>
    %6 = tensorop.binary max %4, %5 : tensor<128x64xf16>
    func.return %6 : tensor<128x64xf16>
  }
}
