// One step of iterative shrinkage. After `pip install examples/extension`:
//
//   gaia-opt examples/extension/shrink.mlir -p 'expand-robust,gaia-pipeline{target=sm_90a}' -t cuda

func.func @main(%weights: tensor<1024xf32>, %step: tensor<1024xf32>) -> tensor<1024xf32> {
  %moved = tensorop.binary sub %weights, %step
  %shrunk = robust.soft_threshold %moved amount = 0.5
  func.return %shrunk : tensor<1024xf32>
}
