// RUN: gaia-opt %s -p 'gaia-pipeline{target=opencl-cpu until=opnode}' | filecheck %s --check-prefix=CPU
// RUN: gaia-opt %s -p 'gaia-pipeline{target=sm_90a until=opnode}' | filecheck %s --check-prefix=GPU

func.func @main(%rate: tensor<8xf32>, %first: tensor<8xf32>) -> tensor<8xf32> {
  %start = arith.constant 0 : i64
  %stop = arith.constant 1000 : i64
  %one = arith.constant 1 : i64
  %last = scf.for %step = %start to %stop step %one iter_args(%h = %first) -> (tensor<8xf32>) : i64 {
    %next = tensorop.binary mul %h, %rate
    scf.yield %next : tensor<8xf32>
  }
  func.return %last : tensor<8xf32>
}

// CPU-NOT: scf.for
// CPU:     opnode.loop {{.*}}!opnode.below<1000>
// CPU:       opnode.apply mul

// On a GPU, so few points make it a scan. The loop follows, for values that the scan cannot take.

// GPU-NOT: scf.for
// GPU:     opnode.prefix affine
// GPU:     opnode.loop
// GPU:     opnode.store {{.*}} if (%{{.*}} >= 1)
