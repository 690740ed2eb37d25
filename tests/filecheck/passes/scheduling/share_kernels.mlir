// RUN: gaia-opt %s -p share-kernels | filecheck %s

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %a = opnode.fused parallel = 1 : tensor<8xf32> (%i: !opnode.below<8>) {
    %value = opnode.load %x[7 - %i]
    %same = opnode.literal 2.0 : f32
    %own = opnode.literal 1.0 : f32
    %result = opnode.apply fma %value, %same, %own
    opnode.store %result[%i] output = 0
  }
  %b = opnode.fused parallel = 1 : tensor<8xf32> (%i: !opnode.below<8>) {
    %value = opnode.load %a[7 - %i]
    %same = opnode.literal 2.0 : f32
    %own = opnode.literal -0.0 : f32
    %result = opnode.apply fma %value, %same, %own
    opnode.store %result[%i] output = 0
  }
  %c = opnode.fused parallel = 1 : tensor<8xf32> (%i: !opnode.below<8>) {
    %value = opnode.load %b[7 - %i]
    %same = opnode.literal 2.0 : f32
    %own = opnode.literal 3.0 : f32
    %result = opnode.apply fma %value, %same, %own
    opnode.store %result[%i] output = 0
  }
  %d = opnode.fused parallel = 1 : tensor<8xf32> (%i: !opnode.below<8>) {
    %value = opnode.load %c[7 - %i]
    %same = opnode.literal 2.0 : f32
    %own = opnode.literal 4.0 : f32
    %result = opnode.apply fma %value, %same, %own
    opnode.store %result[%i] output = 0
  }
  func.return %d : tensor<8xf32>
}

// The literal that differs comes from the host, as its bits. The other stays.

// CHECK:      %[[ONE:.*]] = arith.constant 1065353216 : i64
// CHECK:        opnode.literal 2.0
// CHECK-NEXT:   opnode.load %[[ONE]][]
// CHECK:        opnode.apply bitcast {{.*}} : f32
// CHECK:      arith.constant 2147483648 : i64
