// RUN: gaia-opt %s -p 'tensorop-to-opnode,expand-classes,guard-float-range{target=sm_80}' | filecheck %s

func.func @main(%x: tensor<4x100xf32>, %y: tensor<4x100xf32>, %z: tensor<4x100xf16>) -> (tensor<4xf32>, tensor<4x100xf32>, tensor<4xf16>) {
  %total = tensorop.reduce sum %x axes = [1] : tensor<4xf32>
  %running = tensorop.scan prod %y axis = 1 : tensor<4x100xf32>
  %bounded = tensorop.reduce sum %z axes = [1] : tensor<4xf16>
  func.return %total, %running, %bounded : tensor<4xf32>, tensor<4x100xf32>, tensor<4xf16>
}

// CHECK:     opnode.load %x
// CHECK:     opnode.accumulate sum %{{[^ ,]+}}, %
// CHECK:     opnode.apply select
// CHECK:     opnode.load %y
// CHECK:     opnode.prefix normal_prod
// CHECK:     opnode.loop
// CHECK:     opnode.load %y
// CHECK:     opnode.load %z
// CHECK-NOT: opnode.apply select
