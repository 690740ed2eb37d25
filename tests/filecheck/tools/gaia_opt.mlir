// RUN: gaia-opt %s -p 'gaia-pipeline{target=sm_90a}' -t cuda | filecheck %s --check-prefix CUDA
// RUN: gaia-opt -p 'gaia-pipeline{target=opencl-cpu until=domain}' < %s \
// RUN:   | gaia-opt -p 'gaia-pipeline{target=opencl-cpu}' -t opencl | filecheck %s --check-prefix OPENCL
// RUN: gaia-opt %s -p 'gaia-pipeline{target=opencl-gpu}' --print-between-passes | filecheck %s --check-prefix STEPS
// RUN: gaia-opt %s -p 'gaia-pipeline{target=opencl-gpu}' --print-debuginfo | filecheck %s --check-prefix LINES
// RUN: xdsl-opt %s -p 'gaia-pipeline{target=sm_80 until=opnode}' | filecheck %s --check-prefix STOCK
// RUN: not gaia-opt %s -p fuse-everything 2>&1 | filecheck %s --check-prefix PASS
// RUN: not gaia-opt %s -p gaia-pipeline 2>&1 | filecheck %s --check-prefix OPTION
// RUN: not gaia-opt %s -t cuda 2>&1 | filecheck %s --check-prefix EARLY

func.func @main(%x: tensor<1024xf32>) -> tensor<1024xf32> {
  %y = tensorop.unary exp %x
  func.return %y : tensor<1024xf32>
}

// CUDA:   extern "C" __global__
// OPENCL: kernel {{.*}}reqd_work_group_size
// STEPS:  // IR after fuse-barriers:
// STEPS:  // IR after schedule:
// LINES:  gpu.launch_func{{.*}}gaia_opt.mlir":12:3)
// STOCK:  opnode.fused
// PASS:   gaia-opt: error: unknown pass 'fuse-everything': choose from gaia-canonicalize
// OPTION: gaia-opt: error: in --passes: {{.*}}target
// EARLY:  gaia-opt: error: {{.*}}gaia_opt.mlir:12: tensorop.unary is not lowered yet
