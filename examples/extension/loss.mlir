// The Huber loss of a residual. After `pip install examples/extension`:
//
//   gaia-opt examples/extension/loss.mlir -p 'gaia-pipeline{target=sm_90a}' -t cuda

func.func @main(%predicted: tensor<20x50xf32>, %observed: tensor<20x50xf32>) -> tensor<20x50xf32> {
  %residual = tensorop.binary sub %predicted, %observed
  %magnitude = tensorop.unary abs %residual
  %loss = robust.huber %magnitude delta = 1.5
  func.return %loss : tensor<20x50xf32>
}
