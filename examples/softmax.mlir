// Softmax as NumPy would spell it. The ops become one kernel.
//
//   gaia run examples/softmax.mlir --check
//   gaia-opt examples/softmax.mlir -p 'gaia-pipeline{target=sm_90a}' -t cuda

func.func @main(%x: tensor<64x1000xf32>) -> tensor<64x1000xf32> {
  %peaks = tensorop.reduce max %x axes = [1]
  %peak_column = tensorop.reshape %peaks : tensor<64x1xf32>
  %shifted = tensorop.binary sub %x, %peak_column
  %weights = tensorop.unary exp %shifted
  %totals = tensorop.reduce sum %weights axes = [1]
  %total_column = tensorop.reshape %totals : tensor<64x1xf32>
  %result = tensorop.binary div %weights, %total_column
  func.return %result : tensor<64x1000xf32>
}
