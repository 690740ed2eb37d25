// Ops with regions: a moving average, which forgets a tenth at each step, of x^2 - y. One traversal computes it.

func.func @main(%x: tensor<100x256xf32>, %y: tensor<256xf32>) -> tensor<256xf32> {
  %squares = tensorop.map %x (%element: f32) {
    %square = tensorop.scalar mul %element, %element
    tensorop.yield %square
  }
  %errors = tensorop.zip_with %squares, %y (%left: f32, %right: f32) {
    %difference = tensorop.scalar sub %left, %right
    tensorop.yield %difference
  }
  %start = tensorop.constant zeros : tensor<256xf32>
  %average = tensorop.fold %start, %errors (%so_far: f32, %next: f32) {
    %tenth = tensorop.literal 0.1 : f32
    %change = tensorop.scalar sub %next, %so_far
    %moved = tensorop.scalar fma %tenth, %change, %so_far
    tensorop.yield %moved
  }
  func.return %average : tensor<256xf32>
}
