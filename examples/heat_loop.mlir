// Op classes in a rolled loop: 20 steps of the heat equation on a ring.

func.func @main(%start: tensor<512xf32>) -> tensor<512xf32> {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %steps = arith.constant 20 : index
  %end = scf.for %step = %zero to %steps step %one iter_args(%heat = %start) -> (tensor<512xf32>) {
    %curvature = opnode.stencil laplacian %heat axis = 0 boundary = wrap
    %next = opnode.elementwise axpy %curvature, %heat alpha = 0.25
    scf.yield %next : tensor<512xf32>
  }
  func.return %end : tensor<512xf32>
}
