// One kernel, written as a fused node: each row, divided by its length. %i is parallel, and %j runs along the row.

func.func @main(%x: tensor<32x300xf32>) -> tensor<32x300xf32> {
  %result = opnode.fused parallel = 1 : tensor<32x300xf32> (%i: !opnode.below<32>, %j: !opnode.below<300>) {
    %element = opnode.load %x[%i, %j]
    %square = opnode.apply mul %element, %element
    %total = opnode.accumulate sum %square
    %factor = opnode.apply rsqrt %total
    %scaled = opnode.apply mul %element, %factor
    opnode.store %scaled[%i, %j] output = 0
  }
  func.return %result : tensor<32x300xf32>
}
