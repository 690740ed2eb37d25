// RUN: gaia-opt %s --split-input-file -p 'tensorop-to-opnode,expand-classes,schedule-scatters{target=sm_90a}' | filecheck %s

// Wide rows go through buckets. The second kernel stores every row, so nothing fills the output with zeros first.
func.func @rows(%values: tensor<1048576x64xf32>, %at: tensor<1048576xi32>) -> tensor<65536x64xf32> {
  %0 = opnode.scatter_accum add %values, %at size = 65536
  func.return %0 : tensor<65536x64xf32>
}
// CHECK:       domain.require
// CHECK:       domain.ticket
// CHECK:       domain.func
// CHECK-NOT:     combiner
// CHECK:       domain.func
// CHECK:         domain.store {{.*}} combiner = sum
// CHECK-LABEL: func.func @rows
// CHECK-NEXT:  domain.call @zeros : tensor<65537xi32>
// CHECK-NEXT:  domain.call {{.*}} : tensor<65537xi32>, tensor<65536x32x1xui32>, tensor<1048576xi32>
// CHECK-NEXT:  %[[collected:.*]] = domain.call
// CHECK-NEXT:  domain.call {{.*}}, %[[collected]] initialized = [0]

// -----

// Narrow rows are merged in memory.
func.func @narrow(%values: tensor<4194304x4xf32>, %at: tensor<4194304xi32>) -> tensor<65536x4xf32> {
  %0 = opnode.scatter_accum add %values, %at size = 65536
  func.return %0 : tensor<65536x4xf32>
}
// CHECK-NOT:   domain.func
// CHECK-LABEL: func.func @narrow
// CHECK:         opnode.store {{.*}} combiner = sum
