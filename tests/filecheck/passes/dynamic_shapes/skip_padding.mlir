// RUN: gaia-opt %s -p skip-padding | filecheck %s
// RUN: gaia-opt %s -p 'skip-padding,schedule{target=sm_90a}' | filecheck %s --check-prefix TILES

// Only the first rows of the result are stored. The sum masks the end of each row, so the map before it needs neither.
func.func @main(%x: tensor<4096x256xf32>, %rows: !opnode.below<4096>, %columns: !opnode.below<256>) -> tensor<4096xf32>
    attributes {gaia.partial = array<i64: 3>} {
  // CHECK: %squares = opnode.fused
  // CHECK: opnode.within [] if (%{{.*}} - %i >= 0, %{{.*}} - %j >= 0)
  %squares = opnode.fused parallel = 2 : tensor<4096x256xf32> (%i: !opnode.below<4096>, %j: !opnode.below<256>) {
    %value = opnode.load %x[%i, %j]
    %square = opnode.apply mul %value, %value
    opnode.store %square[%i, %j] output = 0
  }
  // CHECK: %sums = opnode.fused
  // CHECK: opnode.within [] if (%{{.*}} - %i_1 >= 0, %{{.*}} - %j_1 >= 0)
  %sums = opnode.fused parallel = 1 : tensor<4096xf32> (%i: !opnode.below<4096>, %j: !opnode.below<256>) {
    %r = opnode.load %rows[]
    %last_row = opnode.position %r : !opnode.below<4096>
    %c = opnode.load %columns[]
    %last_column = opnode.position %c : !opnode.below<256>
    %value = opnode.load %squares[%i, %j] if (%j <= %last_column)
    %sum = opnode.accumulate sum %value
    opnode.store %sum[%i] if (%i <= %last_row) output = 0
  }
  // Every point checks its element, so none can be left out.
  // CHECK: %checked = opnode.fused
  // CHECK-NOT: opnode.within
  %checked = opnode.fused parallel = 1 : tensor<4096xf32> (%i: !opnode.below<4096>) {
    %r = opnode.load %rows[]
    %last_row = opnode.position %r : !opnode.below<4096>
    %sum = opnode.load %sums[%i] if (%i <= %last_row)
    %is_number = opnode.apply eq %sum, %sum
    opnode.require %is_number[] message = "a sum is NaN"
    opnode.store %sum[%i] if (%i <= %last_row) output = 0
  }
  return %checked : tensor<4096xf32>
}

// TILES: domain.func
// TILES: domain.when
// TILES: domain.elementwise mul
// TILES: domain.func
// TILES: domain.when
// TILES: domain.reduce sum
