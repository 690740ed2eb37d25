// RUN: gaia-opt %s -p 'expand-classes,online-softmax{target=sm_80}' | filecheck %s

func.func @main(%long: tensor<4x100000xf32>, %short: tensor<4x1000xf32>) -> (tensor<4x100000xf32>, tensor<4x1000xf32>) {
  %a = opnode.softmax %long axis = 1
  %b = opnode.softmax %short axis = 1
  func.return %a, %b : tensor<4x100000xf32>, tensor<4x1000xf32>
}

// CHECK:     opnode.load %long
// CHECK-NOT: opnode.accumulate max
// CHECK:     opnode.accumulate softmax
// CHECK-NOT: opnode.accumulate
// CHECK:     opnode.load %short
// CHECK:     opnode.accumulate max
// CHECK:     opnode.accumulate sum
