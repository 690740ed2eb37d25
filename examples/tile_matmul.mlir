// A kernel written on tiles: relu(a @ b). Each of 4 groups computes 16 rows, with a column for each of its 32 threads.

domain.func @product grid = [4] group = [32] outputs = 1 (%a: memref<64x32xf32>, %b: memref<32x32xf32>, %out: memref<64x32xf32>) {
  %group = domain.group_id dimension = 0 : !opnode.below<4>
  %row = domain.iota : !domain.tile<16x1x!opnode.below<16>, "r16, 1">
  %depth = domain.iota : !domain.tile<32x1x!opnode.below<32>, "r32, 1">
  %column = domain.thread_id dimension = 0 : !domain.tile<32x!opnode.below<32>, "t32:1">
  %left = domain.load %a[%group * 16 + %row, %column]
  %right = domain.load %b[%depth, %column]
  %product = domain.matmul %left, %right : !domain.tile<16x32xf32, "r16, t32:1">
  %positive = domain.elementwise relu %product
  domain.store %positive, %out[%group * 16 + %row, %column]
}

func.func @main(%a: tensor<64x32xf32>, %b: tensor<32x32xf32>) -> tensor<64x32xf32> {
  %result = domain.call @product %a, %b : tensor<64x32xf32>
  func.return %result : tensor<64x32xf32>
}
