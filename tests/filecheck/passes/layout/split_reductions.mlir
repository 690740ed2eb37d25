// RUN: gaia-opt %s --split-input-file -p 'tensorop-to-opnode,expand-classes,split-reductions{target=sm_90a}' | filecheck %s

// The parts of a row of 16-bit floats are summed in f32. The epilogue follows the sum of the parts.
func.func @mean(%x: tensor<1048576xf16>) -> tensor<f16> {
  %0 = opnode.reduce mean %x axis = 0 : tensor<f16>
  func.return %0 : tensor<f16>
}
// CHECK-LABEL: @mean
// CHECK-NEXT:  %[[parts:.*]] = opnode.fused parallel = 1 members = mean : tensor<128xf32>
// CHECK-NEXT:    opnode.load %x[%{{.*}} * 8192 + %{{.*}}] : f32
// CHECK:       opnode.fused parallel = 0 members = mean : tensor<f16>
// CHECK-NEXT:    opnode.load %[[parts]]
// CHECK-NEXT:    opnode.accumulate sum
// CHECK:         opnode.apply div

// -----

// Past the end of the row, the last part gives the identity.
func.func @ragged(%x: tensor<100003xf32>) -> tensor<f32> {
  %0 = opnode.reduce max %x axis = 0 : tensor<f32>
  func.return %0 : tensor<f32>
}
// CHECK-LABEL: @ragged
// CHECK:       %[[inside:.*]] = opnode.holds [] if ({{.*}} < 100003)
// CHECK-NEXT:  %[[element:.*]] = opnode.load %x[{{.*}}] if ({{.*}} < 100003)
// CHECK-NEXT:  %[[lowest:.*]] = opnode.literal -inf
// CHECK-NEXT:  opnode.apply select %[[inside]], %[[element]], %[[lowest]]

// -----

// A prefix down columns is the totals of its parts, their prefix, and a prefix of each part from its carry.
func.func @scan(%x: tensor<262144x4xi64>) -> tensor<262144x4xi64> {
  %0 = tensorop.scan sum %x axis = 0 : tensor<262144x4xi64>
  func.return %0 : tensor<262144x4xi64>
}
// CHECK-LABEL: @scan
// CHECK:         opnode.accumulate sum
// CHECK:       %[[carries:.*]] = opnode.fused parallel = 1
// CHECK:         opnode.prefix sum
// CHECK:       opnode.fused parallel = 2
// CHECK:         opnode.prefix sum
// CHECK-NEXT:    opnode.load %[[carries]][%[[part:.*]] - 1, %{{.*}}] if (%[[part]] >= 1)

// -----

// A small product over a long row becomes a batch of products.
func.func @product(%a: tensor<64x4096xbf16>, %b: tensor<4096x64xbf16>) -> tensor<64x64xbf16> {
  %0 = opnode.matmul %a, %b : tensor<64x64xbf16>
  func.return %0 : tensor<64x64xbf16>
}
// CHECK-LABEL: @product
// CHECK-NEXT:  opnode.fused parallel = 3 members = matmul : tensor<8x64x64xf32> {{.*}} !opnode.below<512>)
// CHECK:       opnode.fused parallel = 2 members = matmul : tensor<64x64xbf16>
// CHECK:         opnode.loop

// -----

// Rows that fill the device stay whole.
func.func @enough(%x: tensor<1024x131072xf32>) -> tensor<1024xf32> {
  %0 = opnode.reduce max %x axis = 1 : tensor<1024xf32>
  func.return %0 : tensor<1024xf32>
}
// CHECK-LABEL: @enough
// CHECK-NEXT:  opnode.fused parallel = 1 {{.*}} !opnode.below<131072>)
// CHECK-NOT:   opnode.fused
